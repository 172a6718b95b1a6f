"""A chunk of a panel times some tokens.

The first few tokens meet the weights as they arrive from memory and are decoded (`direct`), which hides the wait for
them. Any others meet a decoded copy in the cache (`matmul`). Both go through `_tile`, so they agree to the bit.

Instructions of one kind are kept together across a tile's tokens, so that none follows close on one that it needs.
"""

from collections.abc import Callable, Sequence
from typing import cast

from nybble.backends.cpu.coding import Coding
from nybble.backends.cpu.isa import Avx2, Isa
from nybble.backends.cpu.language import LINE, Pointer, Variable, loop, repeat, scratch
from nybble.backends.cpu.panels import ROWS, VECTOR, Unit
from nybble.backends.cpu.values import F32, I8, I16, I32, I64, Int, Type, Value, constant, fma, splat
from nybble.formats.layout import UNIT, Layout

DIRECT = 4  # tokens whose sums leave registers for decoding
DECODED_BYTES = Coding().chunk * UNIT * VECTOR  # room for a chunk in any coding


class _Decoded:
    """A unit's operands as vectors in memory: its cells, then its scales and offsets."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding) -> None:
        factors = 0 if coding.method == "float" else coding.groups * (1 + coding.offsets)
        self.start, self.coding = chunk + index * ((coding.cells + factors) * VECTOR), coding

    def cell(self, index: int) -> Value:
        """Four bytes of each row: a float, two words or four codes."""
        less = self.coding.centre if self.coding.method == "signed" else 0
        decode = {"float": Unit.column, "words": Unit.words}.get(self.coding.method)
        return self._vector(index, lambda unit: decode(unit, index) if decode else unit.codes(index, less))

    def scale(self, group: int) -> Value:
        return self._vector(self.coding.cells + group, lambda unit: unit.scale(group))

    def offset(self, group: int) -> Value:
        coding = self.coding
        return self._vector(coding.cells + coding.groups + group, lambda unit: unit.offset(group, coding.centre))

    def _vector(self, index: int, decode: Callable[[Unit], Value]) -> Value:
        return self.start.load(F32, ROWS, at=index * VECTOR)


class _Decoding(_Decoded):
    """The same operands, decoded where they are used, and written to memory if they are to be kept."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding, unit: Unit, keep: bool) -> None:
        super().__init__(chunk, index, coding)
        self.unit, self.keep = unit, keep

    def cell(self, index: int) -> Value:
        self.unit.prefetch(index, self.coding.cells)
        return super().cell(index)

    def _vector(self, index: int, decode: Callable[[Unit], Value]) -> Value:
        decoded = decode(self.unit)
        if self.keep:
            self.start.store(decoded, at=index * VECTOR)
        return decoded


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

    indices = scratch(coding.chunk * layout.low_bytes * VECTOR)

    def unit(index: Value) -> Unit:
        return Unit(isa, layout, panel, grid, indices + index * (layout.low_bytes * VECTOR), first + index)

    def operands(index: Value) -> _Decoded:
        return _Decoding(chunk, index, coding, unit(index), keep=tile in (0, DIRECT))

    for index in loop(units) if layout.kind == "grid" else ():
        unit(index).store_indices()
    rows = [_row(coding, records, tokens, member) for member in range(tile)]
    _tile(isa, coding, operands, units, rows, out)


def matmul(
    isa: Isa,
    coding: Coding,
    count: Value,
    following: Value,
    chunk: Pointer,
    units: Value,
    records: Pointer,
    tokens: Pointer,
    out: Pointer,
) -> None:
    """The same for the tokens from `DIRECT` to `count`, with the decoded chunk.

    Meanwhile their records for the next chunk, `following` bytes on, come to the nearer caches.
    """
    done, widest = Variable(constant(DIRECT, I64)), min(isa.tile, 4) if coding.method == "pairs" else isa.tile

    def multiply(first: Value, tile: int) -> None:
        rows = [_row(coding, records, tokens, first + member) for member in range(tile)]

        def operands(index: Value) -> _Decoded:
            for row in rows:
                (row + (following + index * coding.record_bytes)).prefetch(
                    max(LINE, coding.record_bytes // LINE * LINE)
                )
            return _Decoded(chunk, index, coding)

        _tile(isa, coding, operands, units, rows, out + first * VECTOR)

    for tile in (widest, *range(min(widest - 1, 4), 0, -1)):
        for _ in repeat(lambda: done.value + tile <= count):  # noqa: B023 (called at once)
            multiply(done.value, tile)
            done.value += tile


def _row(coding: Coding, records: Pointer, tokens: Pointer, member: Int) -> Pointer:
    return records + tokens.array(I32, 0)[member] * (coding.chunk * coding.record_bytes)


def _tile(
    isa: Isa, coding: Coding, operands: Callable[[Value], _Decoded], units: Value, rows: Sequence[Pointer], out: Pointer
) -> None:
    homes = [out + member * VECTOR for member in range(len(rows))]
    crowded = coding.method != "float" and isa.tile < 8 and len(rows) > 2  # the integer sums need the registers
    totals = [Variable(home.load(F32, ROWS), home if crowded else None) for home in homes]
    for index in loop(units):
        records = [row + index * coding.record_bytes for row in rows]
        (_add_floats if coding.method == "float" else _add_codes)(isa, operands(index), records, totals)
    for home, total in zip(homes, totals, strict=True):
        home.store(total.value)


def _add_floats(isa: Isa, unit: _Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    for column in range(UNIT):
        weights = unit.cell(column)
        for record, total in zip(records, totals, strict=True):
            total.value = fma(weights, record.load(F32, at=4 * column), total.value)


def _add_codes(isa: Isa, unit: _Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    coding, length = unit.coding, unit.coding.cells // unit.coding.groups
    for group in range(coding.groups):
        cells = range(group * length, (group + 1) * length)
        dots = (_dots_of_pairs if coding.method == "pairs" else _dots)(isa, unit, records, cells)
        if coding.has_starts:
            starts_at = coding.starts_at + 4 * group
            dots = [isa.settled(dot + _broadcast(x, starts_at, I32)) for dot, x in zip(dots, records, strict=True)]
        scale, offset = unit.scale(group), unit.offset(group) if coding.offsets else None
        for record, dot, total in zip(records, dots, totals, strict=True):
            before = total.value
            if offset is not None:
                before = fma(offset, record.load(F32, at=coding.sums_at + 4 * group), before)
            if coding.method != "pairs":
                dot = dot.to(F32) * record.load(F32, at=coding.steps_at)
            total.value = isa.settled(fma(dot.to(F32), scale, before))


def _dots(isa: Isa, unit: _Decoded, records: Sequence[Pointer], cells: range) -> list[Value]:
    """For each token, int32 [16]."""
    sums = [constant(0, I32, ROWS)] * len(records)
    for cell in cells:
        weights = unit.cell(cell)
        for token, record in enumerate(records):
            if unit.coding.method == "words":
                sums[token] = isa.dot_pair(sums[token], weights.view(I16), record.load(I32, at=4 * cell))
            else:
                sums[token] = isa.dot4(sums[token], weights.view(I8), _broadcast(record, 4 * cell, I8))
    return sums


def _dots_of_pairs(isa: Isa, unit: _Decoded, records: Sequence[Pointer], cells: range) -> list[Value]:
    """The same, by way of int16."""
    coding, avx2 = unit.coding, cast(Avx2, isa)
    narrow, wide = dict[int, Value](), dict[int, Value]()  # by token: the sums of a run, and of the runs so far

    def add(sums: dict[int, Value], token: int, term: Value) -> None:
        term = isa.settled(term)
        sums[token] = isa.settled(sums[token] + term) if token in sums else term

    def widen(token: int, run: int) -> None:
        steps = _broadcast(records[token], coding.steps_at + 4 * run, I16)
        add(wide, token, avx2.add_pairs(narrow.pop(token), steps))

    # With several runs, the registers cannot hold both sums for every token. So a token ends its run at once.
    together = 2 if coding.run < len(cells) else 1
    for first in cells[::together]:
        weights = {cell: unit.cell(cell).view(I8) for cell in range(first, first + together)}
        for token, record in enumerate(records):
            for cell, codes in weights.items():
                add(narrow, token, avx2.dot2(codes, _broadcast(record, 4 * cell, I8)))
            if together > 1 and (first + together) % coding.run == 0:
                widen(token, first // coding.run)
    for token in list(narrow):
        widen(token, cells[0] // coding.run)
    return list(wide.values())


def _broadcast(record: Pointer, at: int, dtype: Type) -> Value:
    """Four bytes, for each row."""
    return splat(record.load(I32, at=at), ROWS).view(dtype)
