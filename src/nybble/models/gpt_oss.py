"""gpt-oss: attention sinks, every other layer sliding, and experts with a clamped activation."""

from dataclasses import replace

from nybble.layers import SelfAttention
from nybble.models.decoder import Decoder


class GptOss(Decoder):
    activation = "clamped"
    feed_forward_norm = "post_attention_norm"
    sliding_period = 2
    yarn_truncates = False  # as it was trained; llama.cpp rounds

    def attention(self, index: int) -> SelfAttention:
        layer = super().attention(index)
        sinks = self.weights.vector(f"blk.{index}.attn_sinks.weight", layer.heads)
        return replace(layer, spec=replace(layer.spec, sinks=sinks))
