"""Ministral 3 and its kin: llama whose queries grow with each multiple of the original context."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nybble.layers import SelfAttention, Step
from nybble.models.llama import Llama
from nybble.models.rope import original_context

if TYPE_CHECKING:
    from torch import Tensor


class Mistral3(Llama):
    def attention(self, index: int) -> SelfAttention:
        layer = super().attention(index)
        slope, span = self.settings.factor("attention.temperature_scale", 0), original_context(self.settings)
        return replace(layer, temperature=Temperature(slope, span)) if slope and self.context > span else layer


@dataclass(frozen=True)
class Temperature:
    slope: float
    span: int

    def __call__(self, step: Step) -> Tensor:
        return step.backend.apply(self._at, step.batch.positions[:, None])

    def _at(self, positions: Tensor) -> Tensor:
        return 1 + self.slope * (positions // self.span).float().log1p()
