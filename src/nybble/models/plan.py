"""A plan is a `Model` whose matrices are still in the file. It can be measured and divided before anything is read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.backends import Backend
from nybble.backends.records import Matrix

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Excerpt(Matrix):
    """Some experts, rows and columns of the matrix that the tensors `names` make, when their rows are joined."""

    names: tuple[str, ...]
    kept: tuple[Indices, ...]  # for each axis, in rising order; columns come in whole blocks

    @property
    def nbytes(self) -> int:
        return prod(self.shape[:-1]) * self.format.row_bytes(self.columns)

    def narrowed(self, axis: int, mask: Mask) -> Excerpt:
        kept = list(self.kept)
        kept[axis] = kept[axis][mask]
        return replace(self, shape=tuple(map(len, kept)), kept=tuple(kept))


@lru_cache(64)
def all_of(size: int) -> Indices:
    """The excerpts of every layer share these."""
    return np.arange(size)


def excerpts(tree: object) -> list[Excerpt]:
    """Each once, in the order of the layers."""
    leaves: list[object] = []
    mapped(tree, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, Excerpt)]


def planned_bytes(tree: object) -> int:
    return sum(excerpt.nbytes for excerpt in excerpts(tree))


def mapped[Tree](tree: Tree, change: Callable[[Any], Any], done: dict[int, Any] | None = None) -> Tree:
    """A copy of nested dataclasses and tuples, with each leaf changed. What was shared stays shared.

    `done` holds the copies by the ids of their originals, which have to outlive it.
    """
    if tree is None or isinstance(tree, int | float | str | Backend):
        return tree
    done = {} if done is None else done
    if id(tree) not in done:
        if isinstance(tree, tuple):
            done[id(tree)] = getattr(tree, "_make", tuple)(mapped(item, change, done) for item in tree)
        elif is_dataclass(tree) and not isinstance(tree, Matrix | type):
            parts = {name: mapped(getattr(tree, name), change, done) for name in tree.__dataclass_fields__}
            done[id(tree)] = replace(tree, **parts)
        else:
            done[id(tree)] = change(tree)
    copy: Tree = done[id(tree)]
    return copy
