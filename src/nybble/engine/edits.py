"""Biases, penalties and constraints as data, which a few array operations apply to a whole batch on any device."""

from collections.abc import Callable, Mapping
from operator import add, sub
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = Any  # of NumPy, which is quicker for one row on the host, or of PyTorch

_BITS = (1 << np.arange(32)).astype(np.int32)


class Amounts(NamedTuple):
    tokens: NDArray[np.int64]
    values: NDArray[np.float32]  # one for each


class Edits(NamedTuple):
    """For one row of logits, in the order in which they apply."""

    biases: Amounts | None
    repeats: Amounts | None  # divide positive logits, and multiply the others
    penalties: Amounts | None
    allowed: NDArray[np.int32] | None  # a bit for each token


def apply(edits: Mapping[int, Edits], logits: Array, send: Callable[[NDArray[Any]], Array] = np.asarray) -> None:
    """Edits those rows in place. `send` brings an array to where the logits are."""
    biases, repeats, penalties, allowed = (
        {row: part for row, part in zip(edits, parts, strict=True) if part is not None}
        for parts in zip(*edits.values(), strict=True)
    )
    for amounts, combine in ((biases, add), (repeats, _discouraged), (penalties, sub)):
        if amounts:
            tokens, values = zip(*amounts.values(), strict=True)
            rows = np.repeat(list(amounts), [len(each) for each in tokens])
            places = tuple(send(np.stack([rows, np.concatenate(tokens)])))
            logits[places] = combine(logits[places], send(np.concatenate(values)))
    if allowed:
        forbidden = send(np.stack(list(allowed.values())))[:, :, None] & send(_BITS) == 0
        bans = forbidden * send(np.zeros(1, np.float32))  # to be added, so that a NaN stays to be noticed
        bans[forbidden] = -np.inf
        logits[send(np.array(list(allowed)))] += bans.reshape(len(allowed), -1)[:, : logits.shape[1]]


def _discouraged(logits: Array, penalties: Array) -> Array:
    return logits * ((logits > 0) / penalties + (logits <= 0) * penalties)
