"""Picks tokens on the device, with fixed shapes and no wait for the host, so that it can be part of a recorded step.

It draws as `sampler.draw` does, but from integer weights. Their sums are exact, so a row's token does not depend on
how PyTorch splits a reduction, and hence not on the other rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble.backends import Backend
from nybble.engine.sampler import BLOCK, Sampler

_UNIT = 2.0**32  # the likeliest token's weight; a vocabulary's sum is still exact in float64
_FEW = 64


class Settings(NamedTuple):
    """One row's."""

    coldness: float = 0  # 1 / temperature
    ranks: float = 0  # how many of the likeliest tokens top-k and top-p look at; 0 if both are off
    top_p: float = 0
    least_weight: float = 0
    uniform: float = 0


GREEDY = Settings()


def settings_for(sampler: Sampler, vocabulary: int, position: int) -> Settings:
    options = sampler.options
    if options.is_greedy:
        return GREEDY
    ranks = options.top_k if 0 < options.top_k < vocabulary else vocabulary if options.top_p < 1 else 0
    return Settings(1 / options.temperature, ranks, options.top_p, options.min_p * _UNIT, sampler.uniform(position))


def ranks_to_sort(rows: Sequence[Settings], vocabulary: int) -> int | None:
    """At least what each row needs, and one of only a few values. None if all rows are greedy."""
    most = max((row.ranks for row in rows if row.coldness), default=None)
    if most is None:
        return None
    return 0 if not most else min(_FEW, vocabulary) if most <= _FEW else vocabulary


def pick(
    backend: Backend, logits: Tensor, settings: Tensor, peaks: Tensor, tokens: Tensor, ranks: int | None, banned: Tensor
) -> Tensor:
    """[R, V] and [R, 5] -> each row's largest logit in `peaks` [R], and its pick in int64 `tokens` [R].

    `ranks` comes from `ranks_to_sort`. A row with NaN gets a NaN peak, and still some valid token.
    """
    if len(banned):
        logits = logits.index_fill(1, banned, -torch.inf)
    backend.argmax(logits, peaks, tokens)
    if ranks is None:
        return tokens
    coldness, row_ranks, top_p, cutoff, uniform = settings[:, :, None].unbind(1)
    weights = (logits - peaks[:, None]).mul_(coldness).exp_().mul_(_UNIT)
    if ranks:
        ranked = weights.topk(ranks).values if ranks <= _FEW else weights.sort(descending=True).values
        totals = ranked.long().cumsum(-1)
        total = totals.gather(-1, (row_ranks.long() - 1).clamp_(0, ranks - 1))
        last = torch.searchsorted(totals, (total.double() * top_p).ceil_().long()).clamp_(max=ranks - 1)
        cutoff = torch.where(row_ranks > 0, ranked.gather(-1, last).maximum(cutoff), cutoff)
    kept = weights.masked_fill_(weights < cutoff, 0)
    blocks = pad(kept, (0, -kept.shape[1] % BLOCK)).long().view(len(kept), -1, BLOCK)
    totals = blocks.sum(-1).cumsum(-1)
    target = (totals[:, -1:].double() * uniform).long()
    block = torch.searchsorted(totals, target, right=True).clamp_(max=totals.shape[1] - 1)
    within = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0].cumsum(-1)
    offset = torch.searchsorted(within, target - totals.gather(-1, block) + within[:, -1:], right=True)
    drawn = offset.add_(block, alpha=BLOCK).clamp_(max=logits.shape[1] - 1)
    return tokens.copy_(torch.where(coldness[:, 0] > 0, drawn[:, 0], tokens))
