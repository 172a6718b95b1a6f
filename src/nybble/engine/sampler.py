"""Picks tokens on the host: every token on a CPU, and elsewhere those of requests that edit or report logits."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from nybble.backends.records import Draw, Picking
from nybble.engine.options import Sampling
from nybble.errors import Error, InputError

if TYPE_CHECKING:
    from nybble.engine.grammar import Constraint

Logits = NDArray[np.float32]

BLOCK = 256  # a draw finds its block and then its token, which spares a running sum over the vocabulary
_MASK = 2**64 - 1
GREEDY = Draw()


class Sampler:
    """One request's choices. Each draw depends only on the seed and the position, so no schedule can change it."""

    def __init__(self, options: Sampling, constraint: "Constraint | None" = None, banned: Sequence[int] = ()) -> None:
        self.options = options
        self._constraint = constraint
        self._seed = _mix(secrets.randbits(64) if options.seed is None else int(options.seed))
        self._counts: Counter[int] = Counter()
        biases = {**options.logit_bias, **dict.fromkeys(banned, -math.inf)}
        self._biased, self._biases = np.fromiter(biases, np.intp), np.fromiter(biases.values(), np.float32)
        self._edits = options.edits_logits or bool(banned)

    def uniform(self, position: int) -> float:
        """In [0, 1), and exact in float32."""
        return (_mix(self._seed + position * 0x9E3779B97F4A7C15) >> 40) / 2**24

    def draw_at(self, position: int, vocabulary: int) -> Draw:
        """For a device to pick the token there."""
        options = self.options
        if options.is_greedy:
            return GREEDY
        top_k = options.top_k if options.top_k < vocabulary else 0
        return Draw(1 / options.temperature, top_k, options.top_p, options.min_p, self.uniform(position))

    def pick(self, logits: Logits, tokens: list[int]) -> int:
        """The token that follows `tokens`."""
        best = int(logits.argmax())
        check_peak(logits[best])
        if self._edits:
            logits = self._edited(logits.copy(), tokens)
            best = int(logits.argmax())
            if logits[best] == -np.inf:
                raise InputError("logit_bias and the constraint leave no token to pick")
        token = best if self.options.is_greedy else draw(logits, logits[best], self.options, self.uniform(len(tokens)))
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)
        return token

    def _edited(self, logits: Logits, tokens: list[int]) -> Logits:
        options = self.options
        logits[self._biased] += self._biases
        if options.repeat_penalty != 1 and options.repeat_last_n:
            recent = np.array(tokens[-options.repeat_last_n :])
            logits[recent] *= np.where(logits[recent] > 0, 1 / options.repeat_penalty, options.repeat_penalty)
        if options.presence_penalty or options.frequency_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.intp)] -= options.presence_penalty + options.frequency_penalty * counts
        if self._constraint:
            self._constraint.mask(logits)
        return logits


def picking_for(draws: Sequence[Draw]) -> Picking:
    """The least that serves every row."""
    if any(draw.top_p < 1 and not draw.top_k for draw in draws):
        return "nucleus"
    if any(draw.top_k for draw in draws):
        return "ranked"
    return "weighted" if any(draw.coldness for draw in draws) else "greedy"


def check_peak(peak: float) -> None:
    """The largest of a row of logits is NaN if any of them is."""
    if not math.isfinite(peak):
        raise Error("the model produced logits that are NaN or infinite")


def draw(logits: Logits, peak: float, options: Sampling, uniform: float) -> int:
    """Inverts the distribution in the vocabulary's order. A filter keeps whatever ties with its last token."""
    ids = _largest(logits, options.top_k) if 0 < options.top_k < len(logits) else None
    weights = (logits if ids is None else logits[ids]) - peak
    weights *= np.float32(math.log2(math.e) / options.temperature)
    torch.from_numpy(weights).exp2_()  # twice as fast as either library's exp
    if options.top_p < 1 or options.min_p:
        kept = _likeliest(weights, options.top_p, options.min_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    block, within = _locate(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), uniform)
    index = block * BLOCK + _locate(weights[block * BLOCK : (block + 1) * BLOCK], within)[0]
    return index if ids is None else int(ids[index])


def _likeliest(weights: Logits, top_p: float, min_p: float) -> NDArray[np.intp]:
    """The rising indices that pass both filters. The largest weight is 1."""
    total = float(weights.sum())
    # The tokens below this weight hold less than 1 - top_p between them, so they need no sorting.
    light = min((1 - top_p) * total / len(weights), 1)
    kept = np.flatnonzero(weights >= max(min_p, light))
    if top_p == 1:
        return kept
    weights = weights[kept]
    ranked = np.sort(weights)[::-1]
    last = int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return kept.compress(weights >= ranked[min(last, len(ranked) - 1)])


def log_probabilities(logits: Logits, token: int, alternatives: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """Of the token and of the likeliest ones, under the model's own distribution."""
    scores = torch.from_numpy(logits).log_softmax(0).numpy()
    ids = _largest(logits, min(max(alternatives, 1), len(logits)))
    ranked = ids[np.argsort(-logits[ids], kind="stable")[:alternatives]]
    return float(scores[token]), tuple(zip(ranked.tolist(), scores[ranked].tolist(), strict=True))


def _largest(logits: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest and their ties, rising."""
    # The maxima of disjoint groups give a bound that few logits reach, in one quick pass.
    groups = min(len(logits), max(1024, 4 * count))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(0)
    ids = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    candidates = logits[ids]
    return ids.compress(candidates >= np.partition(candidates, -count)[-count])


def _locate(weights: Logits, fraction: float) -> tuple[int, float]:
    """The item at that fraction of the total weight, and how far into the item it lies."""
    totals = weights.cumsum(dtype=np.float64)
    target = min(fraction, 1 - 1e-12) * totals[-1]
    index = int(totals.searchsorted(target, side="right"))
    return index, (target - (totals[index - 1] if index else 0)) / weights[index]


def _mix(value: int) -> int:
    """SplitMix64's output function."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
