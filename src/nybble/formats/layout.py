"""The resident form of a format: what the kernels know of it, and the reorder that leads there.

Kernels work on units of 32 weights. A row is four streams, of which a format may lack the last three:

    low    `low_bytes` a unit    the low bits of each code, or of each grid index
    high   `high_bytes` a unit   the other bits of each integer code; for grids, the fields that overflow `side`
    side   `side_bytes` a unit   scales, offsets, and the grids' signs and high index bits
    block  `block_bytes` for every `block_units` units: d, then m, as float16

A plane of b bits takes b 32-bit words a unit. Quad j (weights 4j to 4j + 3) is in word j * b // 8, one weight to a
byte, at bit j * b % 8 of each: a shift and a mask give four bytes for a dot-product instruction.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from nybble.formats.bits import ABSENT, BitMap, Gather, inverted
from nybble.formats.codec import normal_bytes
from nybble.formats.format import Format, Grid, Integer, Plain, ScaleCoding

UNIT = 32
SIDE_START = 32  # a `Span` counts the bits of `high` from 0, and those of `side` from here

# Table codes, and the vectors that grid indices pick, are words of 8 nibbles. These give the nibble of each weight.
NibbleOrder = tuple[int, ...]
BYTE_WISE = (0, 2, 4, 6, 1, 3, 5, 7)  # as in a plane, for instructions that look up bytes
NIBBLE_WISE = (0, 1, 2, 3, 4, 5, 6, 7)  # for instructions that look up four neighbouring nibbles


class Span(NamedTuple):
    """`count` values of `width` bits in each unit; value i starts at bit `start + i * width`."""

    start: int = 0
    width: int = 0
    count: int = 0  # type: ignore[assignment]


class Layout(NamedTuple):
    """weight = scale * (code - zero) + offset, with the code an unsigned byte.

    scale = factor * d * (s - scale_zero), or factor times the small float s. offset = m, or -m * t.
    """

    kind: Literal["integer", "table", "grid", "float"]
    low_bytes: int
    high_bytes: int = 0
    side_bytes: int = 0
    block_bytes: int = 0
    block_units: int = 1
    zero: float = 0
    largest: int = 0  # no code is larger
    table: tuple[int, ...] = ()  # the code for each nibble
    s: Span = Span()  # one for the unit, or one for each half
    t: Span = Span()
    # Bits 8 and up of each grid index.
    index: Span = Span()  # type: ignore[assignment]
    # Bit 3 of a grid's nibbles. With a count of 32, nibble n of word w takes bit 4n + w. With 28 the same, but
    # nibble 7 takes the parity of the other seven. With 4 or 1, a bit serves a word or the unit.
    sign: Span = Span()
    factor: float = 1
    scale_zero: float = 0
    scale_coding: ScaleCoding = "integer"
    dtype: str = ""  # of the float kind, whose `low` is the numbers as they are

    @property
    def stream_bytes(self) -> tuple[int, int, int, int]:
        """Of each stream, for `block_units` units."""
        units = self.block_units
        return units * self.low_bytes, units * self.high_bytes, units * self.side_bytes, self.block_bytes

    @property
    def grid_vectors(self) -> int:
        return 256 << self.index.width if self.kind == "grid" else 0


@dataclass(frozen=True, eq=False)
class Reorder:
    """Between a normalised file block and its part of the four streams, which lie end to end."""

    layout: Layout
    bit_map: BitMap  # [bytes of all streams, 8]
    file_bytes: int
    grid: np.ndarray | None = None  # uint32 [vectors]: 8 nibbles. Of a 4-wide grid, those of the word's first half

    @cached_property
    def forward(self) -> Gather:
        return Gather.of(self.bit_map)

    @cached_property
    def backward(self) -> Gather:
        return Gather.of(inverted(self.bit_map, self.file_bytes))


@cache
def float_layout(format: Format) -> Layout:
    assert isinstance(format.code, Plain)
    return Layout("float", UNIT * format.block_bytes, dtype=format.code.dtype)


@cache
def reorder(format: Format, order: NibbleOrder) -> Reorder:
    code, fields, units = format.code, format.fields, format.block_size // UNIT
    assert not isinstance(code, Plain)
    q = fields["q"].reshape(units, -1, fields["q"].shape[1])
    small = {name: fields[name].reshape(units, -1, fields[name].shape[1]) for name in "st" if name in fields}
    high, grid = np.empty((units, 0), np.int64), None

    if isinstance(code, Integer):
        low_bits = 1 << (q.shape[2].bit_length() - 1)
        low = _plane(q[:, :, :low_bits])
        if q.shape[2] > low_bits:
            high = _plane(q[:, :, low_bits:])
        layout = Layout("integer", 0, zero=code.zero, largest=(1 << q.shape[2]) - 1)
    else:
        zero = -min(code.values)
        table = tuple(value + zero for value in code.values)
        layout = Layout("grid" if isinstance(code, Grid) else "table", 0, zero=zero, largest=max(table), table=table)
        if isinstance(code, Grid):
            low = q[:, :, :8].reshape(units, -1)
            small = {"sign": _signs(fields["sign"].reshape(units, -1), order), "index": q[:, :, 8:], **small}
            grid = (code.levels << 4 * np.array(order[: code.levels.shape[1]])).sum(1).astype(np.uint32)
        else:
            low = q.reshape(units, 4, 8, 4)[:, :, np.argsort(order)].reshape(units, -1)

    spans, overflow, side = _place(small, units)
    high = np.hstack([high, overflow])
    block = [fields[name].ravel() for name in "dm" if name in fields]
    layout = layout._replace(
        low_bytes=low.shape[1] // 8,
        high_bytes=high.shape[1] // 8,
        side_bytes=side.shape[1] // 8,
        block_bytes=2 * len(block),
        block_units=units,
        factor=format.scale.factor,
        scale_zero=format.scale.zero,
        scale_coding=format.scale.coding,
        **spans,  # type: ignore[arg-type]
    )
    bit_map = np.concatenate([low.ravel(), high.ravel(), side.ravel(), *block]).reshape(-1, 8)
    return Reorder(layout, bit_map, normal_bytes(format), grid)


def _plane(codes: BitMap) -> BitMap:
    """[units, 32, b] -> [units, 32 * b], as the module's head describes."""
    units, _, bits = codes.shape
    return codes.reshape(units, bits, 8 // bits, 4, bits).swapaxes(2, 3).reshape(units, -1)


def _signs(signs: BitMap, order: NibbleOrder) -> BitMap:
    """[units, signs] -> [units, signs, 1], as `Layout.sign` describes."""
    units, count = signs.shape
    if count > 4:
        signs = signs.reshape(units, 4, -1)[:, :, np.argsort(order[: count // 4])].swapaxes(1, 2)
    return signs.reshape(units, count, 1)


def _place(fields: dict[str, BitMap], units: int) -> tuple[dict[str, Span], BitMap, BitMap]:
    """Finds room for fields [units, count, width]: in `side`, and in `high` where they pass its 16 bits."""
    fields = {name: bits for name, bits in fields.items() if bits.size}
    total = sum(bits[0].size for bits in fields.values())
    if total <= 16 and "sign" not in fields:  # with room to spare, a value takes a whole byte or nibble
        width = min(8, 16 // max(1, sum(bits.shape[1] for bits in fields.values())))
        fields = {name: _padded(bits, width) for name, bits in fields.items()}
    room = 0 if total <= 16 else 16 if total <= 24 else 32
    spans, high, side = {}, np.empty((units, 0), np.int64), np.empty((units, 0), np.int64)
    for name, bits in fields.items():
        _, count, width = bits.shape
        if high.shape[1] + count * width <= room:
            spans[name] = Span(high.shape[1], width, count)
            high = np.hstack([high, bits.reshape(units, -1)])
        else:
            spans[name] = Span(SIDE_START + side.shape[1], width, count)
            side = np.hstack([side, bits.reshape(units, -1)])
    return spans, _padded(high, room), _padded(side, -(-side.shape[1] // 8) * 8)


def _padded(bits: BitMap, width: int) -> BitMap:
    return np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, width - bits.shape[-1])], constant_values=ABSENT)
