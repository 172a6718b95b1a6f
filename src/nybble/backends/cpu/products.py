"""A panel times some tokens.

One token meets the weights as they are decoded, in registers (`matvec`). For more, a chunk of the panel is decoded
once (`unpack`) and met by a tile of tokens at a time (`matmul`). Both use `_accumulate`, so they agree to the bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from nybble.backends.cpu.coding import SCALE_AT, STARTS_AT, Coding
from nybble.backends.cpu.isa import Avx2, Isa
from nybble.backends.cpu.language import Lanes, Pointer, Variable, loop, repeat
from nybble.backends.cpu.panels import QUADS, ROWS, Unit, has_offsets
from nybble.backends.cpu.values import F32, I8, I16, I32, I64, Value, constant, fma, splat
from nybble.formats.layout import UNIT, Layout

VECTOR = 4 * ROWS  # bytes
UNPACKED_BYTES = Coding().chunk * UNIT * VECTOR  # room for a chunk in any coding


@dataclass(frozen=True)
class _Packed:
    """A unit's operands, decoded where they are used."""

    unit: Unit
    coding: Coding

    def weights(self, quad: int) -> list[Value]:
        return self.unit.weights(quad)

    def codes(self, quad: int) -> Value:
        return self.unit.codes(quad, self.coding.centre if self.coding.method == "signed" else 0)

    def scale(self, group: int) -> Value:
        return self.unit.scale(group)

    def offset(self, group: int) -> Value:
        shift = self.coding.centre - self.unit.layout.zero
        if not has_offsets(self.unit.layout):
            return self.scale(group) * shift
        return fma(self.scale(group), shift, self.unit.offset(group)) if shift else self.unit.offset(group)


class _Unpacked:
    """The same operands, as vectors in memory."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding) -> None:
        vectors = UNIT if coding.method == "float" else QUADS + coding.groups * (1 + coding.offsets)
        self.start, self.coding = chunk + index * (vectors * VECTOR), coding

    def fill(self, source: _Packed) -> None:
        if self.coding.method == "float":
            vectors = [column for quad in range(QUADS) for column in source.weights(quad)]
        else:
            groups = range(self.coding.groups)
            vectors = [*map(source.codes, range(QUADS)), *map(source.scale, groups)]
            vectors += map(source.offset, groups if self.coding.offsets else ())
        for index, vector in enumerate(vectors):
            self.start.store(vector, at=index * VECTOR)

    def weights(self, quad: int) -> list[Value]:
        return [self._vector(4 * quad + column) for column in range(4)]

    def codes(self, quad: int) -> Value:
        return self.start.load(I8, VECTOR, at=quad * VECTOR)

    def scale(self, group: int) -> Value:
        return self._vector(QUADS + group)

    def offset(self, group: int) -> Value:
        return self._vector(QUADS + self.coding.groups + group)

    def _vector(self, index: int) -> Value:
        return self.start.load(F32, ROWS, at=index * VECTOR)


def matvec(
    isa: Isa,
    layout: Layout,
    coding: Coding,
    panel: Pointer,
    grid: Pointer,
    units: Value,
    records: Pointer,
    chunk_stride: Value,
    out: Pointer,
) -> None:
    """out [16] = the panel times the token whose first record this is."""
    total = Variable(constant(0, F32, ROWS))
    for index in loop(units):
        record = records + index // coding.chunk * chunk_stride + index % coding.chunk * coding.record_bytes
        _accumulate(isa, _Packed(Unit(isa, layout, panel, grid, index), coding), [record], [total])
    out.store(total.value)


def unpack(
    isa: Isa, layout: Layout, coding: Coding, panel: Pointer, grid: Pointer, first: Value, units: Value, chunk: Pointer
) -> None:
    """In the float coding the chunk is float32 [columns, 16]."""
    for index in loop(units):
        _Unpacked(chunk, index, coding).fill(_Packed(Unit(isa, layout, panel, grid, first + index), coding))


def matmul(
    isa: Isa,
    coding: Coding,
    chunk: Pointer,
    units: Value,
    records: Pointer,
    tokens: Pointer,
    count: Value,
    out: Pointer,
) -> None:
    """out [count, 16] += an unpacked chunk times those `tokens` (int32) of its records."""
    sums, indices, done = out.array(F32, 0, ROWS), tokens.array(I32, 0), Variable(constant(0, I64))
    for tile in (isa.tile >> halvings for halvings in range(isa.tile.bit_length())):
        for _ in repeat(lambda: done.value + tile <= count):  # noqa: B023 (called at once)
            members = [done.value + member for member in range(tile)]
            rows = [records + indices[member] * (coding.chunk * coding.record_bytes) for member in members]
            crowded = coding.method != "float" and isa.tile < 8  # the registers go to the integer sums
            totals = [Variable(sums[member, Lanes()], sums[member].pointer if crowded else None) for member in members]
            for index in loop(units):
                here = [row + index * coding.record_bytes for row in rows]
                _accumulate(isa, _Unpacked(chunk, index, coding), here, totals)
            for member, total in zip(members, totals, strict=True):
                sums[member, Lanes()] = total.value
            done.value += tile


def _accumulate(isa: Isa, unit: _Packed | _Unpacked, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    """Adds one unit's products to each token's total."""
    coding = unit.coding
    if coding.method == "float":
        for quad in range(QUADS):
            for column, weights in enumerate(unit.weights(quad), 4 * quad):
                for record, total in zip(records, totals, strict=True):
                    total.value = fma(weights, record.load(F32, at=4 * column), total.value)
        return

    scaled: list[Value] = []
    for group in range(coding.groups):
        starts = range(group * QUADS // coding.groups, (group + 1) * QUADS // coding.groups, coding.run)
        runs = [_run(isa, unit, records, first) for first in starts]
        dots, scale = [sum(others, first).to(F32) for first, *others in zip(*runs, strict=True)], unit.scale(group)
        scaled = [fma(dot, scale, scaled[token]) if group else dot * scale for token, dot in enumerate(dots)]
    for record, total, part in zip(records, totals, scaled, strict=True):
        value = fma(part, record.load(F32, at=SCALE_AT), total.value)
        for group in range(coding.groups if coding.offsets else 0):
            value = fma(unit.offset(group), record.load(F32, at=coding.sums_at + 4 * group), value)
        total.value = value


def _run(isa: Isa, unit: _Packed | _Unpacked, records: Sequence[Pointer], first: int) -> list[Value]:
    """For each token, int32 [16]: the dot products over a run of quads."""
    coding, avx2 = unit.coding, cast(Avx2, isa)

    def broadcast(record: Pointer, at: int) -> Value:
        return splat(record.load(I32, at=at), ROWS)

    start_at, zeros = STARTS_AT + 4 * first // coding.run, constant(0, I32, ROWS)
    sums = [broadcast(record, start_at) if coding.has_starts else zeros for record in records]
    for quad in range(first, first + coding.run):
        codes = unit.codes(quad)
        for token, record in enumerate(records):
            x = broadcast(record, 4 * quad).view(I8)
            if coding.method == "pairs":
                sums[token] = avx2.settled(sums[token].view(I16) + avx2.dot2(codes, x))
            else:
                sums[token] = isa.dot4(sums[token], codes, x)
    return list(map(avx2.add_pairs, sums)) if coding.method == "pairs" else sums
