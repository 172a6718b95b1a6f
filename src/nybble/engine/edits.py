"""Biases, penalties and constraints as data, which a few tensor operations apply to a whole batch on any device."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Send = Callable[[NDArray[Any]], Tensor]  # to the device that has the logits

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


def apply(edits: Mapping[int, Edits], logits: Tensor, send: Send = torch.from_numpy) -> None:
    """Edits those rows in place."""
    biases, repeats, penalties, allowed = (
        {row: part for row, part in zip(edits, parts, strict=True) if part is not None}
        for parts in zip(*edits.values(), strict=True)
    )
    for amounts, combine in ((biases, torch.add), (repeats, _discouraged), (penalties, torch.sub)):
        if amounts:
            tokens, values = zip(*amounts.values(), strict=True)
            rows = np.repeat(list(amounts), [len(each) for each in tokens])
            places = tuple(send(np.stack([rows, np.concatenate(tokens)])))
            logits[places] = combine(logits[places], send(np.concatenate(values)))
    if allowed:
        masked = send(np.array(list(allowed)))
        forbidden = send(np.stack(list(allowed.values())))[:, :, None] & send(_BITS) == 0
        logits[masked] = logits[masked].masked_fill_(forbidden.flatten(1)[:, : logits.shape[1]], -torch.inf)


def _discouraged(logits: Tensor, penalties: Tensor) -> Tensor:
    return torch.where(logits > 0, logits / penalties, logits * penalties)
