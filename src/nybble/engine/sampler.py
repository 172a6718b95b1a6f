"""One request's choices: what a device needs to know of them, and how a CPU makes them."""

import math
import secrets
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nybble.backends.records import Draw, Picking
from nybble.engine.edits import Amounts, Edits, apply
from nybble.engine.options import Sampling
from nybble.errors import Error, InputError

if TYPE_CHECKING:
    from nybble.engine.grammar import Constraint

Logits = NDArray[np.float32]

BLOCK = 256  # a draw finds its block and then its token, which spares a running sum over the vocabulary
_MASK = 2**64 - 1
GREEDY = Draw()


class Scores(NamedTuple):
    """Log-probabilities under the model's own distribution."""

    logprob: float  # of the token that was picked
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, and theirs


class Sampler:
    """Each draw depends only on the seed and the position, so no schedule can change it."""

    def __init__(self, options: Sampling, constraint: "Constraint | None" = None, banned: Sequence[int] = ()) -> None:
        self.options = options
        self.constraint = constraint
        self._seed = _mix(secrets.randbits(64) if options.seed is None else int(options.seed))
        biases = {**options.logit_bias, **dict.fromkeys(banned, -math.inf)}
        amounts = Amounts(np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32))
        self._biases = amounts if biases else None
        self.edits_logits = options.edits_logits
        # If they are penalised: the distinct tokens so far, where each is among them, and how often it has come.
        self._seen, self._places, self._counts = array("q"), dict[int, int](), array("f")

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

    def edits(self, tokens: list[int]) -> Edits:
        """For the logits that follow `tokens`."""
        options, repeats, penalties = self.options, None, None
        if options.repeat_penalty != 1 and options.repeat_last_n:
            recent = np.array(tokens[-options.repeat_last_n :], np.int64)
            repeats = Amounts(recent, np.full(len(recent), options.repeat_penalty, np.float32))
        if self._seen:
            amounts = options.presence_penalty + options.frequency_penalty * np.array(self._counts)
            penalties = Amounts(np.array(self._seen), amounts.astype(np.float32))
        return Edits(self._biases, repeats, penalties, self.constraint.allowed() if self.constraint else None)

    def pick(self, logits: Logits, tokens: list[int]) -> int:
        """The token that follows `tokens`."""
        if self.edits_logits or self._biases:
            logits = logits.copy()
            apply({0: self.edits(tokens)}, logits[None])
        peak = logits[token := int(logits.argmax())]
        if math.isfinite(peak) and not self.options.is_greedy:
            token = draw(logits, peak, self.options, self.uniform(len(tokens)))
        self.accept(token, peak)
        return token

    def accept(self, token: int, peak: float) -> None:
        """Takes note of a pick, or refuses it. `peak` is the largest logit after the edits."""
        if peak == -math.inf and self.edits_logits:
            raise InputError("logit_bias and the constraint leave no token to pick")
        check_peak(peak)
        if self.options.presence_penalty or self.options.frequency_penalty:
            if self._places.setdefault(token, len(self._seen)) == len(self._seen):
                self._seen.append(token)
                self._counts.append(0)
            self._counts[self._places[token]] += 1
        if self.constraint:
            self.constraint.accept(token)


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


def log_probabilities(logits: Logits, token: int, alternatives: int) -> Scores:
    scores = torch.from_numpy(logits).log_softmax(0).numpy()
    ids = _largest(logits, min(max(alternatives, 1), len(logits)))
    ranked = ids[np.argsort(-logits[ids], kind="stable")[:alternatives]]
    return Scores(float(scores[token]), tuple(zip(ranked.tolist(), scores[ranked].tolist(), strict=True)))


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
