"""Picks a token from each row of logits, with fixed shapes and no wait for the host."""

import torch
from torch import Tensor

from nybble.backends.records import FULL_WEIGHT, Picking


def pick(logits: Tensor, draws: Tensor, picking: Picking) -> tuple[Tensor, Tensor]:
    peaks, likeliest = logits.max(-1)
    if picking == "greedy":
        return peaks, likeliest
    coldness, top_k, top_p, min_p, uniform = draws[:, :, None].unbind(1)
    weights = ((logits - peaks[:, None]) * coldness).exp() * FULL_WEIGHT
    if picking != "weighted":
        ranked = weights.sort(descending=True).values
        ranked = ranked.where(ranked >= ranked.gather(1, (top_k.long() - 1) % logits.shape[1]), 0)
        last = _reaching(ranked, top_p)
        weights = weights.where(weights >= ranked.gather(1, last), 0)
    drawn = _reaching(weights.where(weights >= min_p * FULL_WEIGHT, 0), uniform, beyond=True)
    return peaks, torch.where(coldness[:, 0] > 0, drawn[:, 0], likeliest)


def _reaching(weights: Tensor, fraction: Tensor, beyond: bool = False) -> Tensor:
    """Where each row's running sum reaches that fraction of its total."""
    totals, parts = weights.long().cumsum(-1), (fraction * 2**24).long()
    goal = (totals[:, -1:] >> 24) * parts + ((totals[:, -1:] & 2**24 - 1) * parts >> 24)  # without overflow
    return torch.searchsorted(totals, goal, right=beyond).clamp_(max=weights.shape[1] - 1)
