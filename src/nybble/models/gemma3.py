"""Gemma 3: a norm after each layer too, and five sliding layers to each full one."""

from collections.abc import Iterator
from functools import cached_property
from math import sqrt

from nybble.backends.records import Norm
from nybble.layers import Layer, PostNorm, Rope
from nybble.models.decoder import Decoder
from nybble.models.rope import plain_rope

_LAYERS_OF_27B = 62


class Gemma3(Decoder):
    """The norms of its checkpoints multiply by 1 + weight; a GGUF file holds that sum."""

    activation = "gelu"
    has_head_norms = True
    sliding_period = 6

    def block(self, index: int) -> Iterator[Layer]:
        at = f"blk.{index}"
        yield PostNorm(self.attention(index), self.post_norm(f"{at}.post_attention_norm"))
        yield PostNorm(self.token_layer(index), self.post_norm(f"{at}.post_ffw_norm"))

    def token_layer(self, index: int) -> Layer:
        return self.feed_forward(index, self.input_norm(f"blk.{index}.ffn_norm"))

    def post_norm(self, name: str) -> Norm:
        """One whose output joins the residual stream."""
        return self.norm(name, self.width)

    def embedding_scale(self) -> float:
        return sqrt(self.width)

    def attention_scale(self, heads: int, size: int) -> float:
        return 1 / sqrt(self.width / heads if self.depth == _LAYERS_OF_27B else size)  # published files do not say

    def slides(self, index: int) -> bool:
        return super().slides(index) and bool(self.settings.value("attention.sliding_window", 0))

    def rope(self, index: int) -> Rope | None:
        full, sliding = self.common_rope, self.sliding_rope  # files have the keys of both, even if they use one
        return sliding if self.slides(index) else full

    @cached_property
    def sliding_rope(self) -> Rope:
        size = self.rotated_size("rope.dimension_count_swa", self.sliding_head_size())
        return plain_rope(self.settings, self.weights, size, "rope.freq_base_swa")

    def head_size(self, index: int) -> int:
        return self.sliding_head_size() if self.slides(index) else super().head_size(index)

    def sliding_head_size(self) -> int:
        return self.key_length("_swa", super().head_size(0))
