"""Granite, dense or with experts: llama with multipliers."""

from nybble.backends.records import Norm
from nybble.layers import Layer, Parallel, Rope
from nybble.models.llama import Llama


class Granite(Llama):
    def embedding_scale(self) -> float:
        return self.settings.factor("embedding_scale")

    def residual_scale(self) -> float:
        return self.settings.factor("residual_scale")

    def logit_scale(self) -> float:
        return 1 / self.settings.factor("logit_scale")

    def rope(self, index: int) -> Rope | None:
        rope = super().rope(index)
        return rope if self.settings.flag("rope.scaling.finetuned", True) else None  # here the key means "has RoPE"

    def experts(self, index: int, norm: Norm) -> Layer:
        routed = super().experts(index, norm)
        shared = self.settings.integer("expert_shared_feed_forward_length", 0, least=0)
        return Parallel(self.glu(index, norm, "_shexp", shared), routed) if shared else routed
