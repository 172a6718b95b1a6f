"""What the encoders know of a format: the codes that a weight may be rounded to, and where their numbers are stored.

On a grid, a weight's number is twice the index of its vector, plus its sign bit.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np
import numpy.typing as npt

from nybble.formats import Format, Grid, Integer, Plain
from nybble.formats.bits import ABSENT, BitMap, Gather
from nybble.formats.codec import has_parity

LEAST_SCALE = 1e-30  # smaller ones count as 0, so that no inverse overflows
NEIGHBOURS = 32  # twice as many lower the error by under 0.2%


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

    @cached_property
    def neighbours(self) -> npt.NDArray[np.int16]:
        """[cells, NEIGHBOURS]: for each combination of levels, the first most significant, the nearest vectors."""
        vectors, count = self.vectors.astype(np.int32), len(self.vectors)
        cells = np.array([*product(self.numbers, repeat=vectors.shape[1])], np.int32)
        # With the index in its lowest digits, a distance has no ties.
        lengths = (vectors**2).sum(1) * count + np.arange(count)
        ranked = (lengths - 2 * count * (part @ vectors.T) for part in np.array_split(cells, 32))
        nearest = np.vstack([np.partition(part, NEIGHBOURS)[:, :NEIGHBOURS].copy() for part in ranked])
        return np.asarray(np.sort(nearest) % count, np.int16)

    @cached_property
    def moves(self) -> dict[str, npt.NDArray[np.int32]]:
        """For each field, rows (index, byte, shift, mask) for `block[byte] |= (values[index] & mask) << shift >> 16`.

        They are the moves that unpack it, run backwards. The values of "q" are the numbers of all the weights.
        """
        fields, moves = dict(self.format.fields), {}
        if "sign" in fields:
            fields["q"] = self._grid_numbers(fields["q"], fields.pop("sign"))
        for name, bit_map in fields.items():
            gather = Gather.of(bit_map)
            used = gather.mask.nonzero()
            moves[name] = np.stack([used[1], gather.byte[used], gather.shift[used], gather.mask[used]], 1, dtype="i4")
        return moves

    def _grid_numbers(self, indices: BitMap, signs: BitMap) -> BitMap:
        numbers = np.full((self.format.block_size, 1 + indices.shape[1]), ABSENT)
        numbers[:: self.vectors.shape[1], 1:] = indices
        spans = numbers.reshape(-1, self.span, numbers.shape[1])
        spans[:, : len(signs) // len(spans), 0] = signs.reshape(len(spans), -1)
        return numbers


codebook = cache(Codebook)
