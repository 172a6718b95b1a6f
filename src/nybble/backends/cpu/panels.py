"""Resident weights, and how a kernel decodes them.

A panel is 16 rows, and a vector lane is a row, so no sum crosses lanes. Along K a panel is a run of blocks, each
with the layout's four streams end to end. Streams are cut into cells of 1, 2 or 4 bytes, and the 16 rows' cells lie
side by side: one load fetches a cell of every row. A panel of floats ends with the scales of `words`.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import LINE, Pointer
from nybble.backends.cpu.values import F32, I8, I16, I32, I64, Value, concat, fma, joined, opaque, where
from nybble.formats import Format, Plain
from nybble.formats.layout import BYTE_WISE, SIDE_START, UNIT, Layout, Reorder, Span, float_layout, reorder

ROWS = 16
QUADS = UNIT // 4
VECTOR = 4 * ROWS  # bytes
_REGION = 1 << 15  # bytes
_EACH_BYTE, _EACH_NIBBLE = 0x01010101, 0x11111111


@cache
def reorder_of(format: Format) -> Reorder:
    """Floats have blocks of one unit, and their rows are padded to whole blocks."""
    if not isinstance(format.code, Plain):
        return reorder(format, BYTE_WISE)
    layout = float_layout(format)
    return Reorder(layout, np.arange(8 * layout.low_bytes).reshape(-1, 8), layout.low_bytes)


@cache
def grid_of(format: Format) -> Tensor:
    grid = reorder_of(format).grid
    return torch.from_numpy(np.zeros(0, np.int32) if grid is None else grid.view(np.int32))


def cell_widths(layout: Layout) -> list[int]:
    """Of one row's block."""
    widths = (layout.low_bytes // UNIT if layout.kind == "float" else 4, 1 if layout.high_bytes % 4 else 4, 1, 2)
    return [width for width, size in zip(widths, layout.stream_bytes, strict=True) for _ in range(size // width)]


def from_bfloat(bits: Value) -> Value:
    return (bits.widen(I32) << 16).view(F32)


class Unit:
    """32 columns of a panel. Each part is decoded once, where it is first asked for.

    Only grid formats use `grid`, and `indices`, which is room for the unit's.
    """

    def __init__(self, isa: Isa, layout: Layout, panel: Pointer, grid: Pointer, indices: Pointer, index: Value) -> None:
        self.isa, self.layout, self.grid, self.indices = isa, layout, grid, indices
        low, high, side, _ = layout.stream_bytes
        block_bytes, within = ROWS * sum(layout.stream_bytes), index % layout.block_units
        block = panel + index // layout.block_units * block_bytes
        self.low = block + within * (ROWS * layout.low_bytes)
        self.high = block + ROWS * low + within * (ROWS * layout.high_bytes)
        self.side = block + ROWS * (low + high) + within * (ROWS * layout.side_bytes)
        self.halves = block + ROWS * (low + high + side)
        for part in ("codes", "scale", "offset", "_half", "_field", "_grid_word", "_signs"):
            setattr(self, part, cache(getattr(self, part)))
        self.share = block_bytes // layout.block_units
        self.place = panel + index * self.share

    def prefetch(self, part: int, parts: int) -> None:
        """Asks for a part of what comes later, since many requests at once would stall.

        Formats of 8 bits and more wait for memory, so they may ask for the whole next region, in several streams.
        """
        streams, ahead = 1, self.place + (self.share * self.layout.block_units + self.isa.ahead)
        if self.layout.low_bytes >= UNIT and self.isa.streams > 1:
            streams, within = self.isa.streams, self.place.address % _REGION
            ahead = self.place + (_REGION - within + within // streams)
        lines = -(-self.share // (LINE * streams)) * streams
        for line in range(lines * part // parts, lines * (part + 1) // parts):
            (ahead + (line % streams * (_REGION // streams) + line // streams * LINE)).prefetch()

    def store_indices(self) -> None:
        """Of a grid's vectors. This comes well before `codes`, which would otherwise wait for the stores."""
        for position in range(self.layout.low_bytes):
            index = _word(self.low, position // 4) >> 8 * (position % 4) & 255
            if self.layout.index.count:
                index |= self._field(self.layout.index, position) << 8
            self.indices.store(index, at=position * VECTOR)

    def codes(self, quad: int, less: int = 0) -> Value:
        """64 bytes: four neighbouring codes of each row, each minus `less`."""
        layout = self.layout
        if layout.kind == "integer":
            codes = plane(self.low, layout.low_bytes // 4, quad)
            if layout.high_bytes:
                codes |= plane(self.high, layout.high_bytes // 4, quad, to_bit=layout.low_bytes // 4)
            return codes.view(I8) - less
        word = self._grid_word(quad // 2) if layout.kind == "grid" else _word(self.low, quad // 2)
        nibbles = word >> 4 * (quad % 2) & 15 * _EACH_BYTE
        return self.isa.lookup([code - less for code in layout.table], nibbles.view(I8))

    def scale(self, group: int) -> Value:
        layout = self.layout
        if not layout.s.count:
            return self._half(0) * layout.factor
        s = self._field(layout.s, group)
        if layout.scale_coding == "e8m0":  # half of the largest is finite
            return where(s < 2, 0x00200000 << s, s - 1 << 23).view(F32) * (2 * layout.factor)
        if layout.scale_coding == "ue4m3":
            small, normal = (s & 7).to(F32) * 2**-9, ((s & 0x7F) + (120 << 3) << 20).view(F32)
            return where(s & 0x78 < 1, small, where(s ^ 0x7F < 1, 0, normal)) * layout.factor
        return (s.to(F32) - layout.scale_zero) * (self._half(0) * layout.factor)

    def offset(self, group: int, centre: float) -> Value:
        """The weight whose code is `centre`."""
        layout, shift = self.layout, centre - self.layout.zero
        if not has_offsets(layout):
            return self.scale(group) * shift
        offset = -self._half(1) * self._field(layout.t, group).to(F32) if layout.t.count else self._half(1)
        return fma(self.scale(group), shift, offset) if shift else offset

    def column(self, index: int) -> Value:
        """In float32, exactly as ggml decodes it."""
        layout, group = self.layout, index * groups_in(self.layout) // UNIT
        if layout.dtype == "float32":
            return _word(self.low, index).view(F32)
        if layout.kind == "float":
            convert = self.isa.from_half if layout.dtype == "float16" else from_bfloat
            return convert(self.low.load(I16, ROWS, at=2 * ROWS * index))
        codes = self.codes(index // 4).view(I32) >> 8 * (index % 4) & 255
        weights = (codes.to(F32) - layout.zero) * self.scale(group)
        return weights + self.offset(group, layout.zero) if has_offsets(layout) else weights

    def _half(self, index: int) -> Value:
        return self.isa.from_half(self.halves.load(I16, ROWS, at=2 * ROWS * index))

    def _field(self, span: Span, index: int) -> Value:
        bit, mask = span.start + index * span.width, (1 << span.width) - 1
        if bit < SIDE_START and self.layout.high_bytes == 4:
            return _word(self.high, 0) >> bit & mask
        stream, (byte, shift) = self.high if bit < SIDE_START else self.side, divmod(bit % SIDE_START, 8)
        bits = stream.load(I8, ROWS, at=ROWS * byte).widen(I32)
        if shift + span.width > 8:
            bits |= stream.load(I8, ROWS, at=ROWS * (byte + 1)).widen(I32) << 8
        return bits >> shift & mask

    def _grid_word(self, word: int) -> Value:
        """The nibbles of eight weights: their levels, under their sign bits."""
        sign = self.layout.sign
        if self.layout.low_bytes == 4:
            levels = self._grid_vector(word)
        else:
            levels = self._grid_vector(2 * word) | self._grid_vector(2 * word + 1) << 4
        if sign.count <= 4:
            return levels | -self._field(sign, word % sign.count) & 8 * _EACH_NIBBLE
        return levels | self._signs() << 3 - word & 8 * _EACH_NIBBLE

    def _signs(self) -> Value:
        sign = self.layout.sign
        signs = parities = self._field(Span(sign.start, sign.count), 0)
        if sign.count == UNIT:
            return signs
        for distance in (16, 8, 4):
            parities ^= parities << distance
        return signs | parities & 0xF0000000

    def _grid_vector(self, position: int) -> Value:
        """Scalar loads overlap with the products, where a gather instruction holds them up."""

        def entries(first: int) -> Iterator[Value]:
            for row in range(first, first + ROWS // 2, 2):
                two = opaque(self.indices.load(I64, at=position * VECTOR + 4 * row), "r")
                yield from (self.grid.load(I32, at=4 * index) for index in (two & 0xFFFFFFFF, two >> 32))

        return concat([self.isa.settled(joined(list(entries(first)))) for first in (0, ROWS // 2)])


def groups_in(layout: Layout) -> int:
    """How many scales a unit has."""
    return max(1, layout.s.count)


def has_offsets(layout: Layout) -> bool:
    return layout.block_bytes == 4


def _word(stream: Pointer, index: int) -> Value:
    return stream.load(I32, ROWS, at=VECTOR * index)


def plane(stream: Pointer, bits: int, quad: int, to_bit: int = 0) -> Value:
    index, shift = divmod(quad * bits, 8)
    word = _word(stream, index)
    moved = word >> shift - to_bit if shift >= to_bit else word << to_bit - shift
    return moved & ((1 << bits) - 1 << to_bit) * _EACH_BYTE
