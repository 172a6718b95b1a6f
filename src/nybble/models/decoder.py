"""How a file becomes the plan of a `Model`. Each architecture overrides what it does differently."""

from collections.abc import Iterator
from functools import cached_property
from typing import cast

from nybble.backends import Backend
from nybble.backends.records import Activation, Attention, Norm, Projection
from nybble.errors import FormatError, UnsupportedError
from nybble.layers import FeedForward, Layer, Mixture, Rope, SelfAttention
from nybble.models.model import CacheShape, Model
from nybble.models.rope import scaled_rope
from nybble.models.settings import MAX_LAYERS, MAX_POSITIONS, Settings
from nybble.models.weights import Weights

MAX_HEAD_SIZE = 1024
MAX_EXPERTS = 4096


class Decoder:
    activation: Activation = "silu"
    rotate_halves = True  # see `Attention`
    has_head_norms = False  # on queries and keys
    has_attention_gate = False
    feed_forward_norm = "ffn_norm"
    sliding_period = 0  # every so many layers, one has no window; 0 for never
    yarn_truncates = True  # the ends of YaRN's ramp are rounded to whole pairs

    def __init__(self, settings: Settings, weights: Weights, vocabulary: int, context: int | None) -> None:
        self.settings, self.weights, self.vocabulary = settings, weights, vocabulary
        self.width = settings.integer("embedding_length")
        self.eps = settings.number("attention.layer_norm_rms_epsilon")
        self.context_length = settings.integer("context_length", most=MAX_POSITIONS)
        self.context = context or self.context_length
        self.expert_count = settings.integer("expert_count", 0, least=0, most=MAX_EXPERTS)
        self.caches: list[CacheShape] = []
        self.slots: list[tuple[tuple[int, ...], ...]] = []

        blocks = settings.integer("block_count", most=MAX_LAYERS)
        self.depth = blocks - settings.integer("nextn_predict_layers", 0, least=0, most=blocks - 1)
        weights.skip(*(f"blk.{index}." for index in range(self.depth, blocks)))  # these draft further tokens

    def build(self) -> Model:
        weights, shape = self.weights, (self.vocabulary, self.width)
        embedding = weights.matrix("token_embd.weight", *shape)
        output = weights.matrix("output.weight", *shape) if weights.has("output.weight") else embedding
        layers = tuple(layer for index in range(self.depth) for layer in self.block(index))
        if not self.caches:
            raise UnsupportedError("the model has no attention layer")
        return Model(
            backend=cast(Backend, None),  # until the plan is read
            embedding=embedding,
            embedding_scale=self.embedding_scale(),
            layers=layers,
            late_layers=(),
            output_norm=self.input_norm("output_norm"),
            output=weights.completed("output", output, self.logit_scale()),
            logit_cap=self.settings.factor("final_logit_softcapping", 0),
            context_length=self.context_length,
            caches=tuple(self.caches),
            slots=tuple(self.slots),
            sources={},
        )

    def block(self, index: int) -> Iterator[Layer]:
        yield self.mixer(index)
        norm = self.input_norm(f"blk.{index}.{self.feed_forward_norm}")
        yield self.experts(index, norm) if self.expert_count else self.feed_forward(index, norm)

    # Multipliers and norms

    def embedding_scale(self) -> float:
        return 1.0

    def residual_scale(self) -> float:
        return 1.0

    def logit_scale(self) -> float:
        return 1.0

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.weights.vector(f"{name}.weight", size), self.eps)

    def input_norm(self, name: str) -> Norm:
        """One that reads the residual stream."""
        return self.norm(name, self.width)

    # Attention

    def mixer(self, index: int) -> Layer:
        return self.attention(index)

    def attention(self, index: int) -> SelfAttention:
        at, window = f"blk.{index}.attn", self.window(index)
        heads = self.settings.integer("attention.head_count", layer=index)
        kv_heads = self.settings.integer("attention.head_count_kv", heads, index)
        if heads % kv_heads:
            raise self.settings.invalid("attention.head_count_kv", kv_heads, f"a divisor of the {heads} heads")
        size = self.head_size(index)
        cache, is_borrowed = self.cache(index, CacheShape(window, kv_heads, size))
        queries = heads * size * (2 if self.has_attention_gate else 1)
        return SelfAttention(
            norm=self.input_norm(f"{at}_norm"),
            qkv=self.qkv(index, queries, kv_heads * size),
            output=self.weights.projection(f"{at}_output", self.width, heads * size, factor=self.residual_scale()),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            spec=Attention(
                scale=self.settings.factor("attention.scale", self.attention_scale(heads, size)),
                rotate_halves=self.rotate_halves,
                window=window,
                q_norm=self.norm(f"{at}_q_norm", size) if self.has_head_norms else None,
                k_norm=self.norm(f"{at}_k_norm", size) if self.has_head_norms and not is_borrowed else None,
            ),
            rope=self.rope(index),
            cache=cache,
            borrows_cache=is_borrowed,
            gated=self.has_attention_gate,
        )

    def qkv(self, index: int, queries: int, keys: int) -> tuple[Projection, ...]:
        fused = self.weights.has(f"blk.{index}.attn_qkv.weight")
        return self.attention_inputs(
            index, {"qkv": queries + 2 * keys} if fused else {"q": queries, "k": keys, "v": keys}
        )

    def attention_inputs(self, index: int, rows: dict[str, int]) -> tuple[Projection, ...]:
        return self.weights.side_by_side({f"blk.{index}.attn_{name}": (rows[name], self.width) for name in rows})

    def cache(self, index: int, shape: CacheShape) -> tuple[int, bool]:
        """The layer's cache, and whether it is an earlier layer's."""
        self.caches.append(shape)
        return len(self.caches) - 1, False

    def attention_scale(self, heads: int, size: int) -> float:
        return float(size**-0.5)

    def head_size(self, index: int) -> int:
        return self.key_length("", self.width // self.settings.integer("attention.head_count", layer=index))

    def key_length(self, suffix: str, default: int | None) -> int:
        size = self.settings.integer(f"attention.key_length{suffix}", default, most=MAX_HEAD_SIZE)
        if self.settings.integer(f"attention.value_length{suffix}", size) != size:
            raise self.settings.unsupported(f"attention.value_length{suffix}")
        return size

    def window(self, index: int) -> int | None:
        size = self.settings.integer("attention.sliding_window", 0, least=0, most=MAX_POSITIONS)
        return size if self.slides(index) and 0 < size < self.context else None

    def slides(self, index: int) -> bool:
        key = "attention.sliding_window_pattern"
        if isinstance(self.settings.value(key, 0), list):
            return self.settings.flag(key, layer=index)
        period = self.settings.integer(key, self.sliding_period, least=0)
        return not period or (index + 1) % period != 0

    def rope(self, index: int) -> Rope | None:
        if 2 * len(self.common_rope.frequencies) > self.head_size(index):
            raise FormatError(f"layer {index} has heads of {self.head_size(index)}, and RoPE needs larger ones")
        return self.common_rope

    @cached_property
    def common_rope(self) -> Rope:
        size = self.rotated_size("rope.dimension_count", Decoder.head_size(self, 0))
        return scaled_rope(self.settings, self.weights, size, self.context, self.yarn_truncates)

    def rotated_size(self, key: str, head_size: int) -> int:
        if (size := self.settings.integer(key, head_size, most=head_size)) % 2:
            raise self.settings.invalid(key, size, "even")
        return size

    # Feed-forward

    def feed_forward(self, index: int, norm: Norm) -> FeedForward:
        return self.glu(index, norm, "", self.settings.integer("feed_forward_length", layer=index))

    def experts(self, index: int, norm: Norm) -> Layer:
        router = self.weights.projection(f"blk.{index}.ffn_gate_inp", self.expert_count, self.width)
        return Mixture(norm, (router,), self.experts_used(index), self.expert_stack(index, norm))

    def experts_used(self, index: int) -> int:
        return self.settings.integer("expert_used_count", layer=index, most=self.expert_count)

    def expert_stack(self, index: int, norm: Norm) -> FeedForward:
        inner = self.settings.integer("expert_feed_forward_length", 0, index, least=0)
        inner = inner or self.settings.integer("feed_forward_length", layer=index)
        return self.glu(index, norm, "_exps", inner, (self.expert_count,))

    def glu(self, index: int, norm: Norm, suffix: str, inner: int, stack: tuple[int, ...] = ()) -> FeedForward:
        at, weights = f"blk.{index}.ffn", self.weights
        if fused := self.fused_gate_and_up(index, suffix):
            gate, up = weights.halves(fused, *stack, 2 * inner, self.width)
        else:
            gate, up = (
                weights.projection(f"{at}_{name}{suffix}", *stack, inner, self.width) for name in ("gate", "up")
            )
        down = weights.projection(f"{at}_down{suffix}", *stack, self.width, inner, factor=self.residual_scale())
        return FeedForward(norm, gate, up, down, self.activation)

    def fused_gate_and_up(self, index: int, suffix: str) -> str | None:
        name = f"blk.{index}.ffn_gate_up{suffix}"
        return name if self.weights.has(f"{name}.weight") else None
