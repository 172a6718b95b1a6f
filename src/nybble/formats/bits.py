"""Bit maps, which say where the values of a field lie in a block, and the gathers that follow from them.

A bit map is an integer array [values, width]: entry [i, j] is the position in the block of bit j of value i.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

BitMap = npt.NDArray[np.int64]
Array = Any  # a NumPy array or a PyTorch tensor: code that takes one uses operators and indexing alone
Constant = Callable[[npt.NDArray[Any]], Array]  # brings a table to the library and device of an Array

ABSENT = -1  # in a bit map: a bit that is stored nowhere, and reads as zero


def strided(at: int, count: int, width: int, *, stride: int, shift: int = 0) -> BitMap:
    """`count` values that lie `stride` bits apart, the first at bit `shift` of byte `at`."""
    return at * 8 + shift + np.arange(count)[:, None] * stride + np.arange(width)


def packed(at: int, count: int, width: int, *, span: int = 1) -> BitMap:
    """`count` values from byte `at` on. They fill the lowest bits of `span` bytes, then the next bits of those."""
    in_order = strided(at, count, width, stride=width)
    return in_order.reshape(-1, span, max(8 // width, 1), width).swapaxes(1, 2).reshape(count, width)


def half(at: int) -> BitMap:
    return packed(at, 1, 16)


def join(*low_to_high: BitMap) -> BitMap:
    """The same values, with their bits in several places."""
    return np.hstack(low_to_high)


def chain(*parts: BitMap) -> BitMap:
    """The values of each part in turn."""
    return np.vstack(parts)


def within(record_bytes: int, records: int, first: BitMap) -> BitMap:
    """`first`, and the same again in each following record."""
    return chain(*(first + record * record_bytes * 8 for record in range(records)))


def inverted(bit_map: BitMap, block_bytes: int) -> BitMap:
    """The map [block_bytes, 8] that rebuilds a block from the bytes [n, 8] that `bit_map` took out of it."""
    sources = bit_map.ravel()
    inverse = np.full(block_bytes * 8, ABSENT)
    inverse[sources[sources != ABSENT]] = np.flatnonzero(sources != ABSENT)
    return inverse.reshape(-1, 8)


@dataclass(frozen=True, eq=False)
class Gather:
    """A bit map as a few moves a value: value i is the OR over m of `block[byte[m, i]] << 16 >> shift & mask`."""

    byte: npt.NDArray[np.int32]  # each [moves, values]
    shift: npt.NDArray[np.int32]
    mask: npt.NDArray[np.int32]

    @classmethod
    def of(cls, bit_map: BitMap) -> Self:
        values: list[dict[tuple[int, int], int]] = [{} for _ in bit_map]
        for moves, positions in zip(values, bit_map.tolist(), strict=True):
            for bit, position in enumerate(positions):
                if position != ABSENT:
                    move = (position // 8, 16 + position % 8 - bit)
                    moves[move] = moves.get(move, 0) | 1 << bit
        table = np.zeros((3, max(map(len, values)), len(values)), np.int32)
        for value, moves in enumerate(values):
            for index, (move, mask) in enumerate(moves.items()):
                table[:, index, value] = (*move, mask)
        return cls(*table)

    def __call__(self, blocks: Array, constant: Constant = np.asarray) -> Array:
        """uint8 [n, block_bytes] -> int32 [n, values]"""
        values, to_high_half = 0, constant(np.full(1, 1 << 16, np.int32))
        for byte, shift, mask in zip(*map(constant, (self.byte, self.shift, self.mask)), strict=True):
            values = values | blocks[:, byte] * to_high_half >> shift & mask
        return values
