"""What the encoders' kernels know of a format: the codes that a weight may be rounded to.

The kernels take G groups of n weights, `x` [G, n], and their importance `w` [P, n], of which group g uses row g % P.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble.formats import Format, Grid, Integer, Plain
from nybble.formats.bits import Gather
from nybble.formats.codec import has_parity

LEAST_SCALE = 1e-30  # smaller ones count as 0, so that no inverse overflows
LEAST_SPREAD = 1e-4  # codes that vary less than this are the same but for rounding, and cannot tell scale from offset


@dataclass(frozen=True)
class Codebook:
    format: Format

    @cached_property
    def numbers(self) -> dict[float, int]:
        """The codes in rising order, each with its stored number. For a grid, its levels under a clear sign bit."""
        code = self.format.code
        assert not isinstance(code, Plain)
        if isinstance(code, Integer):
            # Ternary formats have room for a 2, and ggml's kernels negate 8-bit codes, which -128 does not survive.
            count = 3 if self.format.name.startswith("TQ") else 1 << self.format.fields["q"].shape[1]
            return {number - code.zero: number for number in range(count) if number - code.zero > -128}
        values = code.values[: code.levels.max() + 1] if isinstance(code, Grid) else code.values
        return {value: values.index(value) for value in sorted(values)}

    @cached_property
    def low(self) -> float:
        return min(self.numbers)

    @cached_property
    def high(self) -> float:
        return max(self.numbers)

    @cached_property
    def vectors(self) -> npt.NDArray[np.int8]:
        """A grid's codes, [count, 4 or 8]."""
        assert isinstance(self.format.code, Grid)
        return np.array(self.format.code.values, np.int8)[self.format.code.levels]

    @property
    def shift(self) -> int:
        """What a grid's sign bit adds to all the codes of a span. If 0, each weight has a bit that negates it."""
        assert isinstance(self.format.code, Grid)
        clear, set_ = self.format.code.values[::8]
        return 0 if set_ == -clear else set_ - clear

    @property
    def span(self) -> int:
        """How many of a grid's weights have signs that depend on each other."""
        return self.format.block_size // len(self.format.fields["sign"]) if self.shift else 8

    @property
    def parity(self) -> bool:
        """Whether a span must have an even number of negative weights."""
        return has_parity(self.format)


@cache
def packing_moves(format: Format, field: str) -> Tensor:
    """int32 rows (index, byte, shift, mask), for `block[byte] |= (values[index] & mask) << shift >> 16`.

    They are the moves that unpack the field, run backwards.
    """
    moves = Gather.of(format.fields[field])
    used = moves.mask.nonzero()
    columns = used[1], moves.byte[used], moves.shift[used], moves.mask[used]
    return torch.from_numpy(np.stack(columns, 1).astype(np.int32))


class Sums(NamedTuple):
    """Importance-weighted sums over a group, of products of its codes c and its errors r = x - (scale * c + offset)."""

    rr: Tensor
    rc: Tensor
    cc: Tensor
    r: Tensor
    c: Tensor
    one: Tensor

    def step(self, affine: bool) -> tuple[Tensor, Tensor]:
        """The changes of scale and, if `affine`, of offset that leave the least error with the same codes."""
        if not affine:
            return (self.rc / self.cc).nan_to_num_(0, 0, 0), self.r.new_zeros(())
        mean = (self.c / self.one).nan_to_num_(0, 0, 0)
        spread = self.cc - mean * self.c
        scale = ((self.rc - mean * self.r) / spread).where(spread > LEAST_SPREAD * self.cc, 0)
        return scale, (self.r / self.one - mean * scale).nan_to_num_(0, 0, 0)
