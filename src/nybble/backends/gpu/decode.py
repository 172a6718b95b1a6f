"""From the resident streams to codes, scales and weights. A thread owns whole units of 32 weights.

Everything here is elementwise over a tile of units of any shape; what differs within a unit is held in tuples.
`formats.layout` describes the streams.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nybble.backends.gpu.vendor import pick_bytes, prefetch
from nybble.formats import layout

SIDE_START = tl.constexpr(layout.SIDE_START)
# As a float, this with a byte in bits 8 to 15 is 32768 plus that byte: no conversion instruction is needed.
BIASED_BITS, BIAS = tl.constexpr(0x47000000), tl.constexpr(32768.0)


class Constant(tl.constexpr):  # type: ignore[misc]
    """A record inside a kernel argument. The compiler looks through a `constexpr` by itself; the interpreter does not."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


class Streams(NamedTuple):
    """A kernel argument. Unit u of row r has the flat index r * units + u. A missing stream is None."""

    low: Any  # int32
    high: Any  # int32 or int16
    side: Any  # int16 or uint8
    block: Any  # int32 or int16
    grid: Any  # int32
    layout: Constant


@triton.jit
def unstack(tile, COUNT: tl.constexpr):
    """[..., COUNT] -> COUNT tensors [...]"""
    parts = (tile,)
    for level in tl.static_range(5):
        if COUNT >> level > 1:
            evens, odds = (), ()
            for i in tl.static_range(len(parts)):
                pairs = (
                    parts[i] if COUNT >> level == 2 else tl.reshape(parts[i], tile.shape[:-1] + [COUNT >> level + 1, 2])
                )
                even, odd = tl.split(pairs)
                evens, odds = evens + (even,), odds + (odd,)
            parts = evens + odds
    return parts


@triton.jit
def stack(parts):
    """Up to 32 tensors [...] -> [..., count], with the new axis inside each thread."""
    level = parts
    for _ in tl.static_range(5):
        if len(level) > 1:
            joined = ()
            for i in tl.static_range(len(level) // 2):
                joined = joined + (tl.join(level[i], level[i + len(level) // 2]),)
            level = joined
    return tl.reshape(level[0], parts[0].shape + [len(parts)])


@triton.jit
def _load_words(stream, first, row_start, within, live, BYTES: tl.constexpr):
    """The `BYTES` of each unit, as a tuple of words, or of one narrower integer."""
    words = ()
    if BYTES > 4:
        WIDTH: tl.constexpr = 2 if BYTES == 8 else 4
        pointers = stream + first * (BYTES // 4) + within * (BYTES // 4) + row_start * (BYTES // 4)
        pointers = tl.expand_dims(pointers, -1) + tl.arange(0, WIDTH)
        for part in tl.static_range(BYTES // 4 // WIDTH):
            vector = tl.load(pointers + part * WIDTH, tl.expand_dims(live, -1), 0, eviction_policy="evict_first")
            words = words + unstack(vector, WIDTH)
    elif BYTES > 0:
        words = (tl.load(stream + first + within + row_start, live, 0),)
    return words


@triton.jit
def load_units(w, first, row, unit, units, live):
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
def prefetch_units(w, first, count, PTX: tl.constexpr):
    """Asks the L2 cache for `count` units from the flat index `first`."""
    L: tl.constexpr = w.layout
    prefetch(w.low + first * (L.low_bytes // 4), count * L.low_bytes, PTX)
    if L.high_bytes:
        prefetch(w.high + first * ((L.high_bytes + 3) // 4), count * L.high_bytes, PTX)
    if L.side_bytes:
        prefetch(w.side + first, count * L.side_bytes, PTX)
    if L.block_bytes:
        prefetch(w.block + first // L.block_units, count // L.block_units * L.block_bytes, PTX)


@triton.jit
def _field(units, FIRST: tl.constexpr, WIDTH: tl.constexpr, INDEX: tl.constexpr):
    """A value of the `Span` with this start and width."""
    START: tl.constexpr = FIRST + INDEX * WIDTH
    return units[2 if START >= SIDE_START else 1][0].to(tl.int32) >> START % 32 & (1 << WIDTH) - 1


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _plane_quad(words, QUAD: tl.constexpr, TO_BIT: tl.constexpr):
    BITS: tl.constexpr = len(words)
    FROM_BIT: tl.constexpr = QUAD * BITS % 8
    word = words[QUAD * BITS // 8]
    if BITS < 8:
        word = word >> FROM_BIT - TO_BIT if FROM_BIT >= TO_BIT else word << TO_BIT - FROM_BIT
        word &= ((1 << BITS) - 1 << TO_BIT) * 0x01010101
    return word


@triton.jit
def _grid_vector(w, units, INDEX: tl.constexpr):
    index = units[0][INDEX // 4] >> INDEX % 4 * 8 & 255
    if w.layout.index.count:
        index |= _field(units, w.layout.index.start, w.layout.index.width, INDEX) << 8
    return tl.load(w.grid + index, eviction_policy="evict_last")


@triton.jit
def _nibbles(w, units, WORD: tl.constexpr):
    """Eight codes as places in the table: their low three bits, and a word whose bit 4n + 2 is the fourth of code n."""
    L: tl.constexpr = w.layout
    if L.kind == "table":
        levels, upper = units[0][WORD] & 0x77777777, units[0][WORD] >> 1
    else:
        if L.low_bytes == 4:
            levels = _grid_vector(w, units, WORD)
        else:
            levels = _grid_vector(w, units, 2 * WORD) | _grid_vector(w, units, 2 * WORD + 1) << 16
        if L.sign.count <= 4:
            upper = -_field(units, L.sign.start, L.sign.width, WORD % L.sign.count)
        else:
            signs = units[1][0]
            if L.sign.count == 28:
                signs &= 0x0FFFFFFF
                folded = signs ^ signs << 16
                folded ^= folded << 8
                signs |= (folded ^ folded << 4) >> 28 << 28
            upper = signs >> 1 if WORD == 3 else signs << 2 - WORD
    return levels, upper


@triton.constexpr_function
def _table_word(table, index):
    return int.from_bytes(bytes(table[4 * index : 4 * index + 4]), "little", signed=True)


@triton.jit
def quads(w, units, PTX: tl.constexpr):
    """Eight words, each with the unsigned codes of four weights."""
    L: tl.constexpr = w.layout
    codes = ()
    if L.kind == "integer":
        for quad in tl.static_range(8):
            word = _plane_quad(units[0], quad, 0)
            if L.high_bytes:
                word |= _plane_quad(units[1], quad, L.low_bytes // 4)
            codes = codes + (word,)
    else:
        for word in tl.static_range(4):
            levels, upper = _nibbles(w, units, word)
            choice = upper & 0x44444444 | 0x32103210
            for shift in tl.static_range(0, 32, 16):
                first = pick_bytes(_table_word(L.table, 0), _table_word(L.table, 1), levels >> shift, PTX)
                second = pick_bytes(_table_word(L.table, 2), _table_word(L.table, 3), levels >> shift, PTX)
                codes = codes + (pick_bytes(first, second, choice >> shift, PTX),)
    return codes


@triton.jit
def scale_of(w, units, GROUP: tl.constexpr):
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
def offset_of(w, units, GROUP: tl.constexpr):
    """Only for layouts whose `block_bytes` is 4."""
    offset = _half(units[3][0] >> 16)
    if w.layout.t.count:
        offset *= -_field(units, w.layout.t.start, w.layout.t.width, GROUP).to(tl.float32)
    return offset


@triton.constexpr_function
def groups_in_unit(layout):
    return max(layout.s.count, 1)


@triton.jit
def weights(w, units, EXACT: tl.constexpr, PTX: tl.constexpr):
    """32 float32 tensors. Unless `EXACT`, each takes one instruction fewer and may be off by 0.002 of its scale."""
    L: tl.constexpr = w.layout
    values = ()
    if L.kind == "float":
        for i in tl.static_range(len(units[0])):
            word = units[0][i]
            if L.dtype == "float32":
                values = values + (word.to(tl.float32, bitcast=True),)
            elif L.dtype == "float16":
                values = values + (_half(word), _half(word >> 16))
            else:
                values = values + (
                    (word << 16).to(tl.float32, bitcast=True),
                    (word & -65536).to(tl.float32, bitcast=True),
                )
    else:
        codes = quads(w, units, PTX)
        # Its middle bytes go unused. They make it a variable, so the instruction's one constant can be the selector.
        bias = codes[0] & 0x00FFFF00 | BIASED_BITS
        GROUPS: tl.constexpr = groups_in_unit(L)
        for group in tl.static_range(GROUPS):
            scale = scale_of(w, units, group)
            offset = offset_of(w, units, group) if L.block_bytes == 4 else 0.0
            shifted = offset - scale * (BIAS + L.zero)
            for i in tl.static_range(group * 32 // GROUPS, (group + 1) * 32 // GROUPS):
                biased = pick_bytes(codes[i // 4], bias, 0x7404 + i % 4 * 16, PTX).to(tl.float32, bitcast=True)
                if EXACT:
                    values = values + ((biased - (BIAS + L.zero)) * scale + offset,)
                else:
                    values = values + (tl.fma(biased, scale, shifted),)
    return values
