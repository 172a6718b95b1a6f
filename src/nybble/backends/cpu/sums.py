"""The arithmetic of a tile: some units of a panel or two times a few tokens, added to their totals [tokens, rows].

Instructions of one kind are kept together across the tokens, so that none follows close on one that it needs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

from nybble.backends.cpu import words
from nybble.backends.cpu.coding import Coding
from nybble.backends.cpu.isa import Avx2, Isa
from nybble.backends.cpu.language import Pointer, Variable
from nybble.backends.cpu.operands import Decoded
from nybble.backends.cpu.panels import QUADS, ROWS
from nybble.backends.cpu.values import F32, I8, I16, I32, Type, Value, concat, constant, fma, splat
from nybble.formats.layout import UNIT

Units = Iterable[tuple[Decoded, Sequence[Pointer]]]  # a loop at run time, over weights and each token's record


def add_products(isa: Isa, coding: Coding, units: Units, homes: Sequence[Pointer], width: int) -> None:
    # The integer sums may need the registers.
    crowded = (coding.has_codes and isa.tile < 8 and len(homes) > 2) or (
        coding.shares_step and len(homes) * width > 128
    )
    totals = [Variable(home.load(F32, width), home if crowded else None) for home in homes]
    add = _add_halves if coding.shares_step else _add_codes if coding.has_codes else _add_floats
    for unit, records in units:
        add(isa, unit, records, totals)
    for home, total in zip(homes, totals, strict=True):
        home.store(total.value)


def add_words(
    isa: Isa, units: Units, rows: Sequence[Pointer], scale: Callable[[], Value], excess: Pointer | None,
    homes: Sequence[Pointer], width: int,
) -> None:  # fmt: skip
    """With the weights' `excess`, by Winograd's identity. `rows` are the tokens' first records."""
    sums = [
        Variable(-(excess.load(I32, width) + row.load(I32, at=words.EXCESS_AT)) if excess else constant(0, I32, width))
        for row in rows
    ]
    for unit, records in units:
        for cell in range(0, unit.coding.cells, 2 if excess else 1):
            weights = [unit.cell(cell + index).view(I16) for index in range(2 if excess else 1)]
            for record, total in zip(records, sums, strict=True):
                if excess:
                    a, b = (isa.settled(weights[i] + _broadcast(unit, record, 4 * (cell + 1 - i), I16)) for i in (0, 1))
                    total.value = isa.settled(cast(Avx2, isa).dot_pairs(total.value, a, b))
                else:
                    total.value = isa.dot_pair(total.value, weights[0], record.load(I32, at=4 * cell))
    for home, row, total in zip(homes, rows, sums, strict=True):
        home.store(fma(total.value.to(F32) * scale(), row.load(F32, at=words.SCALE_AT), home.load(F32, width)))


def excess_of(isa: Isa, units: Iterable[Decoded]) -> Value:
    total = Variable(constant(0, I32, isa.panels * ROWS))
    for unit in units:
        for cell in range(0, unit.coding.cells, 2):
            total.value = cast(Avx2, isa).dot_pairs(
                total.value, unit.cell(cell).view(I16), unit.cell(cell + 1).view(I16)
            )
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
        scale, with_offsets = unit.scale(group), _offsets(unit, [group])
        for record, dot, total in zip(records, dots, totals, strict=True):
            before = with_offsets(total.value, record)
            if coding.method != "pairs":
                dot = dot.to(F32) * record.load(F32, at=coding.steps_at)
            total.value = isa.settled(fma(dot.to(F32), scale, before))


def _add_halves(isa: Isa, unit: Decoded, records: Sequence[Pointer], totals: Sequence[Variable]) -> None:
    """For two scales in a unit. Their products are added first, which saves a multiplication by the step."""
    dots, scale = _dots(isa, unit, records, 0), unit.scale(0)
    firsts = [isa.settled(dot.to(F32) * scale) for dot in dots]
    dots, scale, with_offsets = _dots(isa, unit, records, 1), unit.scale(1), _offsets(unit, [0, 1])
    for record, first, dot, total in zip(records, firsts, dots, totals, strict=True):
        before, both = with_offsets(total.value, record), fma(dot.to(F32), scale, first)
        total.value = isa.settled(fma(both, record.load(F32, at=unit.coding.steps_at), before))


def _offsets(unit: Decoded, groups: list[int]) -> Callable[[Value, Pointer], Value]:
    """What adds to a token's total the part that these groups' offsets give, if they have any."""
    offsets = {group: unit.offset(group) for group in groups if unit.coding.offsets}

    def add(total: Value, record: Pointer) -> Value:
        for group, offset in offsets.items():
            total = fma(offset, record.load(F32, at=unit.coding.sums_at + 4 * group), total)
        return total

    return add


def _dots(isa: Isa, unit: Decoded, records: Sequence[Pointer], group: int) -> list[Value]:
    """For each token, int32 [16]: the products with the weights that share a scale."""
    sums = [_start(unit, record, group) for record in records]
    for cell in _cells(unit.coding, group):
        codes = unit.cell(cell).view(I8)
        sums = [isa.dot4(part, codes, _broadcast(unit, x, 4 * cell, I8)) for part, x in zip(sums, records, strict=True)]
    return sums


def _dots_of_pairs(isa: Isa, unit: Decoded, records: Sequence[Pointer], group: int) -> list[Value]:
    """The same, by way of int16."""
    coding, avx2, cells = unit.coding, cast(Avx2, isa), _cells(unit.coding, group)
    narrow, wide = dict[int, Value](), dict[int, Value]()  # by token: the sums of a run, and of the runs so far

    def add(sums: dict[int, Value], token: int, term: Value) -> None:
        term = isa.settled(term)
        sums[token] = isa.settled(sums[token] + term) if token in sums else term

    def widen(token: int, run: int) -> None:
        steps = _broadcast(unit, records[token], coding.steps_at + 4 * run, I16)
        add(wide, token, avx2.add_pairs(narrow.pop(token), steps))

    # With several runs, the registers cannot hold both sums for every token. So a token ends its run at once.
    together = 2 if coding.run < len(cells) else 1
    for first in cells[::together]:
        weights = {cell: unit.cell(cell).view(I8) for cell in range(first, first + together)}
        for token, record in enumerate(records):
            for cell, codes in weights.items():
                add(narrow, token, avx2.dot2(codes, _broadcast(unit, record, 4 * cell, I8)))
            if together > 1 and (first + together) % coding.run == 0:
                widen(token, first // coding.run)
    for token in list(narrow):
        widen(token, cells[0] // coding.run)
    return [isa.settled(wide[token] + _start(unit, record, group)) for token, record in enumerate(records)]


def _cells(coding: Coding, group: int) -> range:
    return range(QUADS * group // coding.groups, QUADS * (group + 1) // coding.groups)


def _start(unit: Decoded, record: Pointer, group: int) -> Value:
    if not unit.coding.has_starts:
        return constant(0, I32, unit.rows)
    return _broadcast(unit, record, unit.coding.starts_at + 4 * group, I32)


def _broadcast(unit: Decoded, record: Pointer, at: int, dtype: Type) -> Value:
    """Four bytes, for each row."""
    return concat([splat(record.load(I32, at=at), ROWS).view(dtype)] * (unit.rows // ROWS))
