"""A chunk of a panel times some tokens.

The first few tokens meet the weights as they arrive from memory and are decoded (`direct`), which hides the wait for
them. Any others meet a decoded copy in the cache (`matmul`). Both round the same sums, so they agree to the bit.
"""

from collections.abc import Callable, Sequence
from functools import partial

from nybble.backends.cpu import sums, words
from nybble.backends.cpu.coding import Coding
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import Pointer, Variable, loop, repeat, scratch
from nybble.backends.cpu.operands import DECODED_BYTES, Decoded, Decoding, side_by_side
from nybble.backends.cpu.panels import ROWS, VECTOR, Unit
from nybble.backends.cpu.values import F32, I32, I64, Int, Value, constant
from nybble.formats.layout import Layout

DIRECT = 4  # tokens whose sums leave registers for decoding
_SCALE_AT = DECODED_BYTES - VECTOR  # of a chunk of words


def direct(
    isa: Isa,
    layout: Layout,
    coding: Coding,
    tile: int,
    panels: int,
    panel: Pointer,
    table: Pointer,
    first: Value,
    chunk: Pointer,
    units: Value,
    records: Pointer,
    tokens: Pointer,
    out: Pointer,
) -> None:
    """Of out [tile, 16 * panels], 16 columns += `units` from `first` on, times the records of `tokens` (int32).

    `table` is the format's grid, or the panel's scales for words.
    A full tile leaves the decoded chunk behind, and so does an empty one. In the float coding that is [columns, 16].
    """
    indices, inverse = scratch(coding.chunk * layout.low_bytes * VECTOR), constant(1, F32)

    def unit(index: Value) -> Unit:
        return Unit(isa, layout, panel, table, indices + index * (layout.low_bytes * VECTOR), first + index)

    def operands(index: Value) -> Decoded:
        return Decoding(chunk, index, coding, unit(index), inverse, keep=tile in (0, DIRECT))

    if layout.kind == "grid":
        for index in loop(units):
            unit(index).store_indices()
    if coding.method == "words":
        scales = table + first // words.UNITS * VECTOR
        (scales + VECTOR).prefetch()
        chunk.store(scale := scales.load(F32, ROWS), at=_SCALE_AT)
        inverse = 1 / scale
    rows = [_row(coding, records, tokens, member) for member in range(tile)]
    _tile(isa, coding, operands, chunk, units, rows, [out + member * panels * VECTOR for member in range(tile)], 1)


def matmul(
    isa: Isa,
    coding: Coding,
    panels: int,
    count: Value,
    following: Value,
    chunk: Pointer,
    units: Value,
    records: Pointer,
    tokens: Pointer,
    out: Pointer,
) -> None:
    """The same for the tokens from `DIRECT` to `count`, with the decoded chunks of all the `panels`.

    Meanwhile their records for the next chunk, `following` bytes on, come to the nearer caches. Not with VNNI,
    whose loop is bound by its loads.
    """
    done, widest = Variable(constant(DIRECT, I64)), isa.tokens_at_once(coding.method != "float") // panels
    by_identity = coding.method == "words" and isa.adds_freely and panels == isa.panels
    excess = scratch(panels * VECTOR) if by_identity else None
    if excess:
        excess.store(sums.excess_of(isa, (Decoded(chunk, index, coding, panels) for index in loop(units))))

    def multiply(first: Value, tile: int) -> None:
        rows = [_row(coding, records, tokens, first + member) for member in range(tile)]

        def operands(index: Value) -> Decoded:
            for row in () if isa.unsigned_weights else rows:
                (row + (following + index * coding.record_bytes)).prefetch(coding.record_bytes)
            return Decoded(chunk, index, coding, panels)

        homes = [out + (first + member) * (panels * VECTOR) for member in range(tile)]
        _tile(isa, coding, operands, chunk, units, rows, homes, panels, excess)

    for tile in (widest, *range(min(widest - 1, 4), 0, -1)):
        for _ in repeat(lambda: done.value + tile <= count):  # noqa: B023 (called at once)
            multiply(done.value, tile)
            done.value += tile


def _row(coding: Coding, records: Pointer, tokens: Pointer, member: Int) -> Pointer:
    return records + tokens.load(I32, at=4 * member).to(I64) * coding.row_bytes


def _tile(
    isa: Isa,
    coding: Coding,
    operands: Callable[[Value], Decoded],
    chunk: Pointer,
    units: Value,
    rows: Sequence[Pointer],
    homes: Sequence[Pointer],
    panels: int,
    excess: Pointer | None = None,
) -> None:
    steps = ((operands(index), [row + index * coding.record_bytes for row in rows]) for index in loop(units))
    if coding.method == "words":
        sums.add_words(isa, steps, rows, partial(side_by_side, chunk + _SCALE_AT, panels), excess, homes, panels * ROWS)
    else:
        sums.add_products(isa, coding, steps, homes, panels * ROWS)
