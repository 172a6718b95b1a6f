"""From the resident streams to codes, scales and weights. A thread owns whole units of 32 weights.

Everything here is elementwise over a tile of units of any shape; what differs within a unit is held in tuples.
`formats.layout` describes the streams.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nybble.backends.gpu.tuples import unstack
from nybble.backends.gpu.vendor import fma2, halves, look_up, pick_bytes, twice
from nybble.formats import layout
from nybble.formats.layout import Layout

SIDE_START = tl.constexpr(layout.SIDE_START)
# As a float, this with a byte in bits 8 to 15 is 32768 plus that byte: no conversion instruction is needed.
BIASED_BITS, BIAS = tl.constexpr(0x47000000), tl.constexpr(32768.0)


class Constant(tl.constexpr):  # type: ignore[misc]
    """A record inside a kernel argument. The compiler looks through a plain `constexpr`; the interpreter does not."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class Streams(NamedTuple):
    """A kernel argument. Unit u of row r has the flat index r * units + u. A missing stream is None."""

    low: Any  # int32
    high: Any  # int32 or int16
    side: Any  # int16 or uint8
    block: Any  # int32 or int16
    grid: Any  # int32, or int16 for vectors of four
    layout: Constant


@triton.jit
def _load_words(
    stream: tl.tensor, first: tl.tensor, row_start: tl.tensor, within: tl.tensor, live: tl.tensor, BYTES: tl.constexpr
) -> tl.tuple:
    """The `BYTES` of each unit, as a tuple of words, or of one narrower integer."""
    words: tl.tuple = ()
    if BYTES > 4:
        WIDTH: tl.constexpr = 2 if BYTES == 8 else 4
        pointers = stream + first * (BYTES // 4) + within * (BYTES // 4) + row_start * (BYTES // 4)
        pointers = tl.expand_dims(pointers, -1) + tl.arange(0, WIDTH)
        for part in tl.static_range(BYTES // 4 // WIDTH):
            vector = tl.load(pointers + part * WIDTH, tl.expand_dims(live, -1), 0, eviction_policy="evict_first")
            words += unstack(vector, WIDTH)
    elif BYTES > 0:
        words = (tl.load(stream + first + within + row_start, live, 0),)
    return words


@triton.jit
def load_units(
    w: Streams, first: tl.tensor, row: tl.tensor, unit: tl.tensor, units: tl.tensor, live: tl.tensor
) -> tl.tuple:
    """A tile of rows `first + row` (an int64 scalar and int32s), of `units` each. Zeros where not `live`.

    The tile's first axis should run along the row: Triton deals it out to neighbouring threads. A unit past the row's
    end repeats the last one. That clamp also hides the contiguity, so that all streams are dealt out alike.
    """
    L: tl.constexpr = w.layout
    unit = tl.minimum(unit, units - 1)
    blocks = units // L.block_units
    return (
        _load_words(w.low, first * units, row * units, unit, live, L.low_bytes),
        _load_words(w.high, first * units, row * units, unit, live, L.high_bytes),
        _load_words(w.side, first * units, row * units, unit, live, L.side_bytes),
        _load_words(w.block, first * blocks, row * blocks, unit // L.block_units, live, L.block_bytes),
    )


@triton.jit
def _field(units: tl.tuple, FIRST: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """A value of the `Span` with this start and width."""
    START: tl.constexpr = FIRST + INDEX * WIDTH
    return units[2 if START >= SIDE_START else 1][0].to(tl.int32) >> START % 32 & (1 << WIDTH) - 1


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _plane_quad(words: tl.tuple, QUAD: tl.constexpr, TO_BIT: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = len(words)
    FROM_BIT: tl.constexpr = QUAD * BITS % 8
    word = words[QUAD * BITS // 8]
    if BITS < 8:
        word = word >> FROM_BIT - TO_BIT if FROM_BIT >= TO_BIT else word << TO_BIT - FROM_BIT
        word &= ((1 << BITS) - 1 << TO_BIT) * 0x01010101
    return word


@triton.jit
def _grid_vector(w: Streams, units: tl.tuple, INDEX: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    index = units[0][INDEX // 4] >> INDEX % 4 * 8 & 255
    if w.layout.index.count:
        index |= _field(units, w.layout.index.start, w.layout.index.width, INDEX) << 8
    return look_up(w.grid, index, PTX)


@triton.jit
def _nibbles(w: Streams, units: tl.tuple, WORD: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Eight codes as places in the table: their low three bits, and a word whose bit 4n + 2 is the fourth of code n."""
    L: tl.constexpr = w.layout
    if L.kind == "table":
        levels, upper = units[0][WORD] & 0x77777777, units[0][WORD] >> 1
    else:
        if L.low_bytes == 4:
            levels = _grid_vector(w, units, WORD, PTX)
        else:
            levels = _grid_vector(w, units, 2 * WORD, PTX) | _grid_vector(w, units, 2 * WORD + 1, PTX) << 16
        if L.sign.count <= 4:
            upper = -_field(units, L.sign.start, L.sign.width, WORD % L.sign.count)
        else:
            signs = units[1][0]
            if L.sign.count == 28:  # the top nibble takes the parity of the other seven
                signs &= 0x0FFFFFFF
                folded = signs ^ signs << 16
                folded ^= folded << 8
                signs |= (folded ^ folded << 4) >> 28 << 28
            upper = signs >> 1 if WORD == 3 else signs << 2 - WORD
    return levels, upper


@triton.constexpr_function
def _table_word(table: tuple[int, ...], index: int) -> int:
    return int.from_bytes(bytes(table[4 * index : 4 * index + 4]), "little", signed=True)


@triton.jit
def quads(w: Streams, units: tl.tuple, PTX: tl.constexpr) -> tl.tuple:
    """Eight words, each with the unsigned codes of four weights."""
    L: tl.constexpr = w.layout
    codes: tl.tuple = ()
    if L.kind == "integer":
        for quad in tl.static_range(8):
            word = _plane_quad(units[0], quad, 0)
            if L.high_bytes:
                word |= _plane_quad(units[1], quad, L.low_bytes // 4)
            codes += (word,)
    else:  # look up in both halves of the table, then choose between them
        for word in tl.static_range(4):
            levels, upper = _nibbles(w, units, word, PTX)
            choice = upper & 0x44444444 | 0x32103210
            for shift in tl.static_range(0, 32, 16):
                first = pick_bytes(_table_word(L.table, 0), _table_word(L.table, 1), levels >> shift, PTX)
                second = pick_bytes(_table_word(L.table, 2), _table_word(L.table, 3), levels >> shift, PTX)
                codes += (pick_bytes(first, second, choice >> shift, PTX),)
    return codes


@triton.jit
def scale_of(w: Streams, units: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    L: tl.constexpr = w.layout
    if L.scale_coding == "e8m0":  # 2^(s - 128), which is subnormal for the lowest two
        s = _field(units, L.s.start, L.s.width, GROUP)
        scale = tl.where(s < 2, 0x00200000 << (s & 1), s - 1 << 23).to(tl.float32, bitcast=True) * (2 * L.factor)
    elif L.scale_coding == "ue4m3":  # the top of a float16, but for the exponent's bias
        s = _field(units, L.s.start, L.s.width, GROUP)
        scale = _half(tl.where(s == 0x7F, 0, (s & 0x7F) << 7)) * (256 * L.factor)
    else:
        scale = _half(units[3][0]) * L.factor
        if L.s.count:
            scale *= _field(units, L.s.start, L.s.width, GROUP).to(tl.float32) - L.scale_zero
    return scale


@triton.jit
def offset_of(w: Streams, units: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    """Only for layouts whose `block_bytes` is 4."""
    offset = _half(units[3][0] >> 16)
    if w.layout.t.count:
        offset *= -_field(units, w.layout.t.start, w.layout.t.width, GROUP).to(tl.float32)
    return offset


@triton.constexpr_function
def groups_in_unit(layout: Layout) -> int:
    return max(layout.s.count, 1)


@triton.jit
def _floats(w: Streams, words: tl.tuple) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(words)):
        if w.layout.dtype == "float32":
            values += (words[i].to(tl.float32, bitcast=True),)
        elif w.layout.dtype == "float16":
            values += (_half(words[i]), _half(words[i] >> 16))
        else:
            low, high = words[i] << 16, words[i] & -65536
            values += (low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True))
    return values


@triton.jit
def _scaled_singly(
    codes: tl.tuple, scale: tl.tensor, offset: tl.tensor, ZERO: tl.constexpr, EXACT: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Unless `EXACT`, a weight takes one instruction fewer, and may be off by 0.002 of its scale."""
    # The middle bytes go unused. They make this a variable, so that the instruction's one constant can be the selector.
    bias = codes[0] & 0x00FFFF00 | BIASED_BITS
    values: tl.tuple = ()
    for i in tl.static_range(4 * len(codes)):
        biased = pick_bytes(codes[i // 4], bias, 0x7404 + i % 4 * 16, PTX).to(tl.float32, bitcast=True)
        if EXACT:
            values += ((biased - (BIAS + ZERO)) * scale + offset,)
        else:
            values += (tl.fma(biased, scale, offset - scale * (BIAS + ZERO)),)
    return values


@triton.jit
def _scaled_in_pairs(
    codes: tl.tuple, scale: tl.tensor, offset: tl.tensor,
    ZERO: tl.constexpr, MIDDLE: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Two 16-bit floats an instruction. Centring the codes first keeps the rounding of scale and offset small."""
    TOP: tl.constexpr = 0x64 if DTYPE == tl.float16 else 0x43  # above a byte, this makes 1024 or 128 plus that byte
    top = codes[0] & -256 | TOP
    one = 0x3C003C00 if DTYPE == tl.float16 else 0x3F803F80
    less = (((TOP << 8) + MIDDLE) * 0x10001 | 0x80008000) - (1 << 32)  # the negative of a middle code so biased, twice
    scale, offset = twice(scale, DTYPE), twice(offset + scale * (MIDDLE - ZERO), DTYPE)
    values: tl.tuple = ()
    for i in tl.static_range(2 * len(codes)):
        biased = pick_bytes(codes[i // 2], top, 0x4140 + i % 2 * 0x202, PTX)
        values += halves(fma2(fma2(biased, one, less, DTYPE), scale, offset, DTYPE), DTYPE)
    return values


@triton.jit
def weights(w: Streams, units: tl.tuple, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """32 tensors. In float32 they are exactly what ggml decodes."""
    L: tl.constexpr = w.layout
    values: tl.tuple = ()
    if L.kind == "float":
        values = _floats(w, units[0])
    else:
        codes = quads(w, units, PTX)
        QUADS: tl.constexpr = 8 // groups_in_unit(L)
        MIDDLE: tl.constexpr = (L.largest + 1) // 2 if L.zero < 1 else L.zero
        for group in tl.static_range(8 // QUADS):
            some, scale = codes[group * QUADS : (group + 1) * QUADS], scale_of(w, units, group)
            offset = offset_of(w, units, group) if L.block_bytes == 4 else 0.0
            if PTX >= 80 and (DTYPE == tl.float16 or (DTYPE == tl.bfloat16 and L.largest < 128)):
                values += _scaled_in_pairs(some, scale, offset, L.zero, MIDDLE, DTYPE, PTX)
            else:
                values += _scaled_singly(some, scale, offset, L.zero, DTYPE == tl.float32, PTX)
    return [value.to(DTYPE) for value in values]
