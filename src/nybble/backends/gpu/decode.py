"""From the resident streams to codes, scales and weights. A thread owns whole units of 32 weights.

Everything here is elementwise over a tile of units of any shape; what differs within a unit is held in tuples.
`formats.layout` describes the streams.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nybble.backends.gpu.tuples import unstack
from nybble.backends.gpu.vendor import fma2, halves, in_register, look_up, pick_bytes, twice
from nybble.formats import layout
from nybble.formats.layout import Layout

SIDE_START = tl.constexpr(layout.SIDE_START)
# As a float, this with a byte in bits 8 to 15 is 32768 plus that byte: no conversion instruction is needed.
BIASED_BITS, BIAS = tl.constexpr(0x47000000), tl.constexpr(32768.0)
SHRINK = tl.constexpr(2.0**-40)  # leaves bfloat16 room for scales up to 2^34, and for weights down to 2^-86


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
    stream: tl.tensor, index: tl.tuple, live: tl.tensor, BYTES: tl.constexpr, SHARED_BY: tl.constexpr = 1
) -> tl.tuple:
    """The `BYTES` of each unit, as a tuple of words, or of one narrower integer."""
    words: tl.tuple = ()
    if BYTES > 0:
        pointers = stream
        for term in tl.static_range(len(index)):
            pointers += index[term] // SHARED_BY * max(BYTES // 4, 1)
        if BYTES > 4:
            WIDTH: tl.constexpr = 2 if BYTES == 8 else 4
            pointers = tl.expand_dims(pointers, -1) + tl.arange(0, WIDTH)
            for part in tl.static_range(BYTES // 4 // WIDTH):
                vector = tl.load(pointers + part * WIDTH, tl.expand_dims(live, -1), 0, eviction_policy="evict_first")
                words += unstack(vector, WIDTH)
        else:
            words = (tl.load(pointers, live, 0),)
    return words


@triton.jit
def load_units(w: Streams, first: tl.tensor, thread: tl.tensor, held: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The units with flat index `first + thread + held`, or zeros where not `live`. No term carries into a new block.

    `first` is an int64 scalar. `held` tells a thread's units apart, and so becomes a constant in each load.
    The tile's first axis should run along the row: Triton deals it out to neighbouring threads.
    """
    L: tl.constexpr = w.layout
    # This hides the contiguity, so that all streams are dealt out alike.
    index = first, tl.minimum(thread, 1 << 30), tl.minimum(held, 1 << 30)
    return (
        _load_words(w.low, index, live, L.low_bytes),
        _load_words(w.high, index, live, L.high_bytes),
        _load_words(w.side, index, live, L.side_bytes),
        _load_words(w.block, index, live, L.block_bytes, L.block_units),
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
    """A nibble for each of its 4 or 8 levels."""
    upper = _field(units, w.layout.index.start, w.layout.index.width, INDEX) if w.layout.index.count else 0
    return look_up(w.grid, units[0][INDEX // 4], INDEX % 4, upper, PTX)


@triton.jit
def _grid_signs(w: Streams, units: tl.tuple, WORD: tl.constexpr) -> tl.tensor:
    """The signs of eight weights, each as bit 2 of a nibble."""
    L: tl.constexpr = w.layout
    if L.sign.count <= 4:
        signs = -_field(units, L.sign.start, L.sign.width, WORD % L.sign.count) & 0x44444444
    else:
        signs = units[1][0]
        if L.sign.count == 28:  # the top nibble takes the parity of the other seven
            signs &= 0x0FFFFFFF
            folded = signs ^ signs << 16
            folded ^= folded << 8
            signs |= (folded ^ folded << 4) >> 28 << 28
        signs = (signs >> 1 if WORD == 3 else signs << 2 - WORD) & 0x44444444
    return signs


@triton.constexpr_function
def _word(values: tuple[int, ...], first: int, less: int = 0) -> int:
    """Four bytes: the distances of values from `less`."""
    return int.from_bytes(bytes(abs(value - less) for value in values[first : first + 4]), "little", signed=True)


@triton.constexpr_function
def _four_times(byte: int) -> int:
    return int.from_bytes(bytes([byte] * 4), "little", signed=True)


@triton.jit
def _pick_constant(LOW: tl.constexpr, HIGH: tl.constexpr, nibbles: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return pick_bytes(in_register(LOW, PTX), HIGH, nibbles, PTX)


@triton.jit
def _table_quads(w: Streams, nibbles: tl.tensor, PTX: tl.constexpr) -> tl.tuple:
    """Each half of a table has one sign. Its magnitudes are looked up, with zeros for the codes of the other half."""
    TABLE: tl.constexpr = w.layout.table
    ZERO: tl.constexpr = w.layout.zero
    codes: tl.tuple = ()
    for shift in tl.static_range(0, 32, 16):
        first = _pick_constant(_word(TABLE, 0, ZERO), _word(TABLE, 4, ZERO), nibbles >> shift, PTX)
        second = _pick_constant(_word(TABLE, 8, ZERO), _word(TABLE, 12, ZERO), nibbles >> shift ^ 0x8888, PTX)
        codes += (_four_times(ZERO) + (second - first if w.layout.table[7] < ZERO else first - second),)
    return codes


@triton.jit
def _grid_quads(w: Streams, units: tl.tuple, WORD: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    TABLE: tl.constexpr = w.layout.table
    signs = _grid_signs(w, units, WORD)
    codes: tl.tuple = ()
    if w.layout.low_bytes == 4:  # vectors of eight have at most four levels, so one look-up serves both signs
        places = _grid_vector(w, units, WORD, PTX) | signs
        for half in tl.static_range(2):
            codes += (_pick_constant(_word(TABLE, 0), _word(TABLE, 8), places >> 16 * half, PTX),)
    else:
        choices = signs | in_register(0x32103210, PTX)
        for half in tl.static_range(2):
            plain = _pick_constant(_word(TABLE, 0), _word(TABLE, 4), _grid_vector(w, units, 2 * WORD + half, PTX), PTX)
            codes += (pick_bytes(plain, _four_times(2 * w.layout.zero) - plain, choices >> 16 * half, PTX),)
    return codes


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
    else:
        for word in tl.static_range(4):
            codes += _table_quads(w, units[0][word], PTX) if L.kind == "table" else _grid_quads(w, units, word, PTX)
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
def _scaled_halves(
    codes: tl.tuple, scale: tl.tensor, offset: tl.tensor, ZERO: tl.constexpr, MIDDLE: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """Two instructions for two float16s. Centring the codes first keeps the rounding of scale and offset small."""
    top = codes[0] & -256 | 0x64  # above a byte, this makes 1024 plus that byte
    less = (0xE400 + MIDDLE) * 0x10001 - (1 << 32)  # the negative of a middle code so biased, twice
    scale, offset = twice(scale, tl.float16), twice(offset + scale * (MIDDLE - ZERO), tl.float16)
    values: tl.tuple = ()
    for i in tl.static_range(2 * len(codes)):
        centred = fma2(pick_bytes(codes[i // 2], top, 0x4140 + i % 2 * 0x202, PTX), 0x3C003C00, less, tl.float16)
        values += halves(fma2(centred, scale, offset, tl.float16), tl.float16)
    return values


@triton.jit
def _shrunk_bfloats(
    codes: tl.tuple, scale: tl.tensor, offset: tl.tensor, ZERO: tl.constexpr, MIDDLE: tl.constexpr, PTX: tl.constexpr
) -> tl.tuple:
    """One instruction for two bfloat16s, each `SHRINK` times its weight. A bare byte is a count of 2^-133."""
    UP: tl.constexpr = SHRINK * 2.0**133
    scales = twice(scale * UP, tl.bfloat16)
    rounded = (scales & -65536).to(tl.float32, bitcast=True)
    # Rounding the scale leaves a zero, or a middle code, where it was.
    if offset is None:
        offset = rounded * (-ZERO / UP)
    else:
        offset = offset + scale * (MIDDLE - ZERO) - rounded * (MIDDLE / UP)
    offsets = twice(offset * SHRINK, tl.bfloat16)
    values: tl.tuple = ()
    for i in tl.static_range(2 * len(codes)):
        pair = pick_bytes(codes[i // 2], 0, 0x4140 + i % 2 * 0x202, PTX)
        values += halves(fma2(pair, scales, offsets, tl.bfloat16), tl.bfloat16)
    return values


@triton.constexpr_function
def shrink(layout: Layout, dtype: tl.dtype, ptx: int) -> float:
    return float(SHRINK.value) if ptx >= 80 and dtype == tl.bfloat16 and layout.kind != "float" else 1.0


@triton.jit
def weights(w: Streams, units: tl.tuple, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """32 tensors, to be divided by `shrink`. In float32 they are exactly what ggml decodes."""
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
            if shrink(L, DTYPE, PTX) != 1:
                values += _shrunk_bfloats(some, scale, offset if L.block_bytes == 4 else None, L.zero, MIDDLE, PTX)
            elif PTX >= 80 and DTYPE == tl.float16:
                values += _scaled_halves(some, scale, offset, L.zero, MIDDLE, PTX)
            else:
                values += _scaled_singly(some, scale, offset, L.zero, DTYPE == tl.float32, PTX)
    return [value.to(DTYPE) for value in values]
