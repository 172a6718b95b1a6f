"""A chunk of a panel times some tokens.

The first few tokens meet the weights as they arrive from memory and are decoded (`direct`), which hides the wait for
them. Any others meet a decoded copy in the cache (`matmul`). Both go through `_tile`, so they agree to the bit.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from nybble.backends.cpu.coding import SCALE_AT, STARTS_AT, Coding
from nybble.backends.cpu.isa import Avx2, Isa
from nybble.backends.cpu.language import Pointer, Variable, loop, repeat, scratch
from nybble.backends.cpu.panels import QUADS, ROWS, VECTOR, Unit
from nybble.backends.cpu.values import F32, I8, I16, I32, I64, Int, Value, constant, fma, splat
from nybble.formats.layout import UNIT, Layout

DIRECT = 4  # tokens whose sums leave registers for decoding
DECODED_BYTES = Coding().chunk * UNIT * VECTOR  # room for a chunk in any coding


class _Decoded:
    """A unit's operands as vectors in memory: its columns, or else its quads of codes, scales and offsets."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding) -> None:
        vectors = (
            UNIT if coding.method == "float" else QUADS + coding.groups * (1 + coding.offsets) + bool(coding.block)
        )
        self.start, self.coding = chunk + index * (vectors * VECTOR), coding

    def column(self, index: int) -> Value:
        return self._vector(index, lambda unit: unit.column(index))

    def codes(self, quad: int) -> Value:
        less = self.coding.centre if self.coding.method == "signed" else 0
        return self._vector(quad, lambda unit: unit.codes(quad, less)).view(I8)

    def scale(self, group: int) -> Value:
        return self._vector(
            QUADS + group, lambda unit: unit.multiplier(group) if self.coding.block else unit.scale(group)
        )

    def block_scale(self) -> Value:
        return self._vector(QUADS + self.coding.groups * (1 + self.coding.offsets), Unit.block_scale)

    def prefetch(self) -> None:
        pass

    def offset(self, group: int) -> Value:
        return self._vector(QUADS + self.coding.groups + group, lambda unit: unit.offset(group, self.coding.centre))

    def _vector(self, index: int, decode: Callable[[Unit], Value]) -> Value:
        return self.start.load(F32, ROWS, at=index * VECTOR)


class _Decoding(_Decoded):
    """The same operands, decoded where they are used, and written to memory if they are to be kept."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding, unit: Unit, keep: bool) -> None:
        super().__init__(chunk, index, coding)
        self.unit, self.keep = unit, keep
        self.vectors: dict[int, Value] = {}

    def prefetch(self) -> None:
        self.unit.prefetch()

    def _vector(self, index: int, decode: Callable[[Unit], Value]) -> Value:
        if index not in self.vectors:
            self.vectors[index] = decode(self.unit)
            if self.keep:
                self.start.store(self.vectors[index], at=index * VECTOR)
        return self.vectors[index]


def direct(
    isa: Isa,
    layout: Layout,
    coding: Coding,
    tile: int,
    panel: Pointer,
    grid: Pointer,
    first: Value,
    chunk: Pointer,
    units: Value,
    records: Pointer,
    tokens: Pointer,
    out: Pointer,
) -> None:
    """out [tile, 16] += `units` from `first` on, times the records of `tokens` (int32).

    A full tile leaves the decoded chunk behind, and so does an empty one. In the float coding that is [columns, 16].
    """

    def operands(index: Value) -> _Decoded:
        return _Decoding(chunk, index, coding, Unit(isa, layout, panel, grid, first + index), tile in (0, DIRECT))

    _tile(isa, coding, operands, units, records, tokens, out, range(tile))


def matmul(
    isa: Isa,
    coding: Coding,
    count: Value,
    chunk: Pointer,
    units: Value,
    records: Pointer,
    tokens: Pointer,
    out: Pointer,
) -> None:
    """The same for the tokens from `DIRECT` to `count`, with the decoded chunk."""
    done = Variable(constant(DIRECT, I64))
    for tile in (isa.tile, *(smaller for smaller in (4, 2, 1) if smaller < isa.tile)):
        for _ in repeat(lambda: done.value + tile <= count):  # noqa: B023 (called at once)
            members = [done.value + member for member in range(tile)]
            _tile(isa, coding, lambda index: _Decoded(chunk, index, coding), units, records, tokens, out, members)
            done.value += tile


def _tile(
    isa: Isa,
    coding: Coding,
    operands: Callable[[Value], _Decoded],
    units: Value,
    records: Pointer,
    tokens: Pointer,
    out: Pointer,
    members: Sequence[Int],
) -> None:
    rows = [records + tokens.array(I32, 0)[member] * (coding.chunk * coding.record_bytes) for member in members]
    homes, spares = [out + member * VECTOR for member in members], [scratch(VECTOR) for _ in members]
    crowded = coding.method != "float" and isa.tile < 8 and len(members) > 2  # the integer sums need the registers

    def steps(first: Value, stop: Value) -> Iterator[tuple[_Decoded, list[Pointer]]]:
        for index in loop(first, stop):
            yield operands(index), [row + index * coding.record_bytes for row in rows]

    for first in loop(0, units, coding.block or coding.chunk):
        stop = first + coding.block if coding.block else units
        totals = []
        for home, part in zip(homes, spares if coding.block else homes, strict=True):
            totals.append(
                Variable(constant(0, F32, ROWS) if coding.block else home.load(F32, ROWS), part if crowded else None)
            )
        for unit, here in steps(first, stop):
            unit.prefetch()
            (_add_floats if coding.method == "float" else _add_codes)(isa, unit, here, totals)
        sums = [total.value for total in totals]
        if coding.block:
            d = operands(first).block_scale()
            sums = [fma(part, d, home.load(F32, ROWS)) for part, home in zip(sums, homes, strict=True)]
        totals = list(map(Variable, sums))
        for unit, here in steps(first, stop) if coding.offsets else ():
            _add_offsets(unit, here, totals)
        for home, total in zip(homes, totals, strict=True):
            home.store(total.value)


def _add_floats(isa: Isa, unit: _Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    for column in range(UNIT):
        weights = unit.column(column)
        for record, total in zip(records, totals, strict=True):
            total.value = fma(weights, record.load(F32, at=4 * column), total.value)


def _add_offsets(unit: _Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    for group in range(unit.coding.groups):
        offset, at = unit.offset(group), unit.coding.sums_at + 4 * group
        for record, total in zip(records, totals, strict=True):
            total.value = fma(offset, record.load(F32, at=at), total.value)


def _add_codes(isa: Isa, unit: _Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    coding, scaled = unit.coding, dict[int, Value]()  # by token: the unit's products so far, times their scales
    for first in range(0, QUADS, coding.run):
        group = first * coding.groups // QUADS
        for token, sums in enumerate(_run(isa, unit, records, first)):
            if coding.method == "pairs":
                sums = cast(Avx2, isa).add_pairs(sums, unit.scale(group).view(I16) if coding.block else 1)
            if coding.block:
                part = sums + scaled[token] if first else sums
            else:
                dot, scale = sums.to(F32), unit.scale(group)
                part = fma(dot, scale, scaled[token]) if first else dot * scale
            if first + coding.run < QUADS:
                scaled[token] = isa.settled(part)
            else:
                total = totals[token]
                total.value = isa.settled(fma(part.to(F32), records[token].load(F32, at=SCALE_AT), total.value))


def _run(isa: Isa, unit: _Decoded, records: Sequence[Pointer], first: int) -> list[Value]:
    """For each token, int32 [16]: the dot products over a run of quads."""
    coding, avx2 = unit.coding, cast(Avx2, isa)

    def broadcast(record: Pointer, at: int) -> Value:
        return splat(record.load(I32, at=at), ROWS)

    start_at, zeros = STARTS_AT + 4 * first // coding.run, constant(0, I32, ROWS)
    sums = [zeros] * len(records)
    for quad in range(first, first + coding.run):
        codes = unit.codes(quad)
        for token, record in enumerate(records):
            if quad == first and coding.has_starts:
                sums[token] = broadcast(record, start_at)
            x = broadcast(record, 4 * quad).view(I8)
            if coding.method == "pairs":
                sums[token] = avx2.settled(sums[token].view(I16) + avx2.dot2(codes, x))
            else:
                sums[token] = isa.dot4(sums[token], codes, x)
    return sums
