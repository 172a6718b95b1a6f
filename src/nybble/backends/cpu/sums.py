"""The arithmetic of a tile: some units of a panel times a few tokens, added to their totals [tokens, 16].

Instructions of one kind are kept together across the tokens, so that none follows close on one that it needs.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from nybble.backends.cpu import words
from nybble.backends.cpu.coding import Coding
from nybble.backends.cpu.isa import Avx2, Isa
from nybble.backends.cpu.language import Pointer, Variable
from nybble.backends.cpu.operands import Decoded
from nybble.backends.cpu.panels import QUADS, ROWS, VECTOR
from nybble.backends.cpu.values import F32, I8, I16, I32, Type, Value, constant, fma, splat
from nybble.formats.layout import UNIT

Units = Iterable[tuple[Decoded, Sequence[Pointer]]]  # a loop at run time, over weights and each token's record


def add_products(isa: Isa, coding: Coding, units: Units, tokens: int, out: Pointer) -> None:
    homes = [out + token * VECTOR for token in range(tokens)]
    crowded = coding.has_codes and isa.tile < 8 and tokens > 2  # the integer sums need the registers
    totals = [Variable(home.load(F32, ROWS), home if crowded else None) for home in homes]
    for unit, records in units:
        (_add_codes if coding.has_codes else _add_floats)(isa, unit, records, totals)
    for home, total in zip(homes, totals, strict=True):
        home.store(total.value)


def add_words(
    isa: Isa, units: Units, rows: Sequence[Pointer], scale: Pointer, excess: Pointer | None, out: Pointer
) -> None:
    """With the weights' `excess`, by Winograd's identity. `rows` are the tokens' first records."""
    sums = [
        Variable(-(excess.load(I32, ROWS) + row.load(I32, at=words.EXCESS_AT)) if excess else constant(0, I32, ROWS))
        for row in rows
    ]
    for unit, records in units:
        for cell in range(0, unit.coding.cells, 2 if excess else 1):
            weights = [unit.cell(cell + index).view(I16) for index in range(2 if excess else 1)]
            for record, total in zip(records, sums, strict=True):
                if excess:
                    a, b = (isa.settled(weights[i] + _broadcast(record, 4 * (cell + 1 - i), I16)) for i in (0, 1))
                    total.value = isa.settled(total.value + isa.settled(cast(Avx2, isa).add_pairs(a, b)))
                else:
                    total.value = isa.dot_pair(total.value, weights[0], record.load(I32, at=4 * cell))
    for token, (row, total) in enumerate(zip(rows, sums, strict=True)):
        home, dots = out + token * VECTOR, total.value.to(F32) * scale.load(F32, ROWS)
        home.store(fma(dots, row.load(F32, at=words.SCALE_AT), home.load(F32, ROWS)))


def excess_of(isa: Isa, units: Iterable[Decoded]) -> Value:
    total = Variable(constant(0, I32, ROWS))
    for unit in units:
        for cell in range(0, unit.coding.cells, 2):
            total.value += cast(Avx2, isa).add_pairs(unit.cell(cell).view(I16), unit.cell(cell + 1).view(I16))
    return total.value


def _add_floats(isa: Isa, unit: Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    for column in range(UNIT):
        weights = unit.cell(column)
        for record, total in zip(records, totals, strict=True):
            total.value = fma(weights, record.load(F32, at=4 * column), total.value)


def _add_codes(isa: Isa, unit: Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    coding = unit.coding
    for group in range(coding.groups):
        dots = (_dots_of_pairs if coding.method == "pairs" else _dots)(isa, unit, records, group)
        scale, offset = unit.scale(group), unit.offset(group) if coding.offsets else None
        for record, dot, total in zip(records, dots, totals, strict=True):
            before = total.value
            if offset is not None:
                before = fma(offset, record.load(F32, at=coding.sums_at + 4 * group), before)
            if coding.method != "pairs":
                dot = dot.to(F32) * record.load(F32, at=coding.steps_at)
            total.value = isa.settled(fma(dot.to(F32), scale, before))


def _dots(isa: Isa, unit: Decoded, records: Sequence[Pointer], group: int) -> list[Value]:
    """For each token, int32 [16]: the products with the weights that share a scale."""
    sums = [_start(unit.coding, record, group) for record in records]
    for cell in _cells(unit.coding, group):
        codes = unit.cell(cell).view(I8)
        sums = [isa.dot4(part, codes, _broadcast(x, 4 * cell, I8)) for part, x in zip(sums, records, strict=True)]
    return sums


def _dots_of_pairs(isa: Isa, unit: Decoded, records: Sequence[Pointer], group: int) -> list[Value]:
    """The same, by way of int16."""
    coding, avx2, cells = unit.coding, cast(Avx2, isa), _cells(unit.coding, group)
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
    return [isa.settled(wide[token] + _start(coding, record, group)) for token, record in enumerate(records)]


def _cells(coding: Coding, group: int) -> range:
    return range(QUADS * group // coding.groups, QUADS * (group + 1) // coding.groups)


def _start(coding: Coding, record: Pointer, group: int) -> Value:
    return _broadcast(record, coding.starts_at + 4 * group, I32) if coding.has_starts else constant(0, I32, ROWS)


def _broadcast(record: Pointer, at: int, dtype: Type) -> Value:
    """Four bytes, for each row."""
    return splat(record.load(I32, at=at), ROWS).view(dtype)
