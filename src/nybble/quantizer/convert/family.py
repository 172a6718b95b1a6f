"""What the checkpoints of all families share: config.json as GGUF keys, and tensors under GGUF's names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from nybble.errors import FormatError, UnsupportedError
from nybble.models.decoder import MAX_HEAD_SIZE
from nybble.models.settings import MAX_LAYERS, MAX_POSITIONS, Settings
from nybble.quantizer.convert.rope import rope_parts
from nybble.quantizer.convert.sources import Source

Named = Iterator[tuple[str, Source]]

_PREFIX = re.compile(r"(?:model\.|language_model\.)*")
_NOT_TEXT = re.compile(r"vis(ion|ual)|audio|embed_(vision|audio)|multi_modal|mtp\.|.*\.(inv_freq|activation_scale)$")
_IN_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})\.(.*)")


class Reordering(NamedTuple):
    """Where a checkpoint sees an axis as [..., a, b, c], a GGUF file has a and b swapped."""

    axis: int
    grid: tuple[int, int, int]
    only_at_end: bool = False  # what comes before the last a * b * c stays

    def order(self, size: int) -> Tensor:
        """For each of the file's indices, the checkpoint's."""
        indices, start = torch.arange(size, device="cpu"), size - prod(self.grid) if self.only_at_end else 0
        return torch.cat([indices[:start], indices[start:].view(-1, *self.grid).transpose(1, 2).flatten()])

    def apply(self, values: Tensor) -> Tensor:
        return values.index_select(self.axis, self.order(values.shape[self.axis]))


class Family:
    # Each name is without its layer and its .weight or .bias. An X_up tensor is split into X and up.
    names: ClassVar[Mapping[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
        **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "qkv")},
        **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in ("q", "k")},
        **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
        **{f"mlp.experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "gate_up", "down")},
        "mlp.gate": "ffn_gate_inp",
    }
    defaults: ClassVar[Mapping[str, Any]] = {}  # for what a config.json leaves out
    fixed: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish")}  # no other value is implemented

    def __init__(self, architecture: str, config: Mapping[str, Any]) -> None:
        self.architecture = architecture
        self.config = Settings({**self.defaults, **config})
        for key, allowed in {"is_causal": (True,), **self.fixed}.items():
            if self.config.value(key, allowed[0]) not in allowed:
                raise self.config.unsupported(key)
        self.depth = self.config.integer("num_hidden_layers", most=MAX_LAYERS)
        self.width = self.config.integer("hidden_size")
        self.heads = self.config.integer("num_attention_heads")
        self.kv_heads = self.config.integer("num_key_value_heads", self.heads)
        self.context = self.config.integer("max_position_embeddings", most=MAX_POSITIONS)

    # Keys, without the architecture's prefix

    def settings(self) -> dict[str, Any]:
        config = self.config
        settings: dict[str, Any] = {
            "block_count": self.depth,
            "context_length": self.context,
            "embedding_length": self.width,
            "vocab_size": config.integer("vocab_size", most=MAX_POSITIONS),
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size(),
            "attention.value_length": self.head_size(),
            "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
            **rope_parts(self.rope(), self.head_size(), self.context)[0],
        }
        if "intermediate_size" in config:
            settings["feed_forward_length"] = config.integer("intermediate_size")
        if experts := self.expert_count():
            settings["expert_count"] = experts
            settings["expert_used_count"] = config.integer("num_experts_per_tok", config.value("top_k_experts", 0))
            inner = config.integer("moe_intermediate_size", settings.get("feed_forward_length"))
            settings["expert_feed_forward_length"] = inner
        if window := self.window():
            settings["attention.sliding_window"] = window
            settings["attention.sliding_window_pattern"] = self.sliding_layers()
        return settings

    def head_size(self) -> int:
        return self.config.integer("head_dim", self.width // self.heads, most=MAX_HEAD_SIZE)

    def expert_count(self) -> int:
        return self.config.integer("num_local_experts", self.config.value("num_experts", 0), least=0)

    def window(self) -> int:
        return self.config.integer("sliding_window", 0, least=0, most=MAX_POSITIONS)

    def sliding_layers(self) -> list[bool]:
        return self.layers_of("sliding_attention", 0)

    def layers_of(self, kind: str, period: int) -> list[bool]:
        """Which layers are of `kind` and not full attention. Unless listed, that is all but each `period`th."""
        usual = ["full_attention" if period and (index + 1) % period == 0 else kind for index in range(self.depth)]
        kinds = [self.config.value("layer_types", usual, index) for index in range(self.depth)]
        if any(other not in (kind, "full_attention") for other in kinds):
            raise self.config.unsupported("layer_types")
        return [other == kind for other in kinds]

    def rope(self) -> dict[str, Any]:
        """In the form of transformers 5; before it, some parameters stood at the top level."""
        outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        found = {key: self.config.value(key) for key in outer if key in self.config}
        return found | (self.config.table("rope_scaling") or self.config.table("rope_parameters"))

    # Tensors

    def tensors(self, sources: Mapping[str, Source]) -> dict[str, Source]:
        text = {inner: source for name, source in sources.items() if (inner := self.text_name(name))}
        tensors = dict(part for item in self.joined(text) for part in self.converted(self.renamed(item[0]), item[1]))
        if "output.weight" not in tensors and not self.config.flag("tie_word_embeddings", True):
            raise FormatError("tensor 'lm_head.weight' is missing, and config.json does not tie it to the embedding")
        return tensors | rope_parts(self.rope(), self.head_size(), self.context)[1]

    def text_name(self, name: str) -> str | None:
        """A tensor's name within the text model, if it belongs there."""
        inner = _PREFIX.sub("", name, count=1)
        return None if _NOT_TEXT.match(inner) else inner

    def joined(self, sources: dict[str, Source]) -> Named:
        """Experts that are stored one by one become a stack."""
        stacks: dict[str, dict[int, Source]] = defaultdict(dict)
        for name, source in sources.items():
            if source.type not in ("F32", "F16", "BF16", "MXFP4"):
                raise UnsupportedError(f"tensor {name!r:.100} has the type {source.type}, and not a float type")
            if match := _EXPERT.fullmatch(name):
                stacks[f"{match[1]}.{match[3]}"][int(match[2])] = source
            else:
                yield name, source
        for name, stack in stacks.items():
            if max(stack) >= len(stack) or len({(part.shape, part.type) for part in stack.values()}) > 1:
                raise FormatError(f"of the tensors {name!r:.100}, one is missing or unlike the others")
            yield name, Source.stacked([stack[index] for index in range(len(stack))])

    def renamed(self, name: str) -> str:
        match = _IN_LAYER.fullmatch(name)
        block, rest = (f"blk.{match[1]}.", match[2]) if match else ("", name)
        stem, suffix = (
            (rest[:-5], ".bias") if rest.endswith((".bias", "_bias")) else (rest.removesuffix(".weight"), ".weight")
        )
        if stem not in self.names:
            raise UnsupportedError(f"tensor {name!r:.100} has no place in the {self.architecture} architecture")
        new = self.names[stem]
        return block + (new if new.endswith((".scale", "ssm_a")) else new + suffix)

    def converted(self, name: str, source: Source) -> Named:
        """What the GGUF file holds for a tensor, which has its GGUF name by now."""
        if "ffn_gate_up" in name and len(source.shape) > 1:
            axis = 1 if "_exps" in name else 0
            for half, part in zip(("gate", "up"), self.gate_and_up(source.shape[axis]), strict=True):
                yield name.replace("gate_up", half), source.rows(axis, part)
        else:
            reordering = self.reordering(name)
            yield name, source.map(reordering.apply) if reordering else source

    def reordering(self, name: str) -> Reordering | None:
        return None

    def restored(self, name: str, values: Tensor) -> Tensor:
        """Undoes the arithmetic of `converted`."""
        return values

    def gate_and_up(self, rows: int) -> tuple[slice, slice]:
        return slice(rows // 2), slice(rows // 2, None)
