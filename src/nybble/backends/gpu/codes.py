"""From loaded units to their codes, four unsigned bytes to a word, for each of the three kinds."""

import triton
import triton.language as tl

from nybble.backends.gpu.grids import look_up
from nybble.backends.gpu.streams import Streams, field
from nybble.backends.gpu.vendor import in_register, pick_bytes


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
def _grid_signs(w: Streams, units: tl.tuple, WORD: tl.constexpr) -> tl.tensor:
    """The signs of eight weights, each as bit 2 of a nibble."""
    L: tl.constexpr = w.layout
    if L.sign.count <= 4:
        signs = -field(units, L.sign.start, L.sign.width, WORD % L.sign.count) & 0x44444444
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
        places = look_up(w, units, WORD, PTX) | signs
        for half in tl.static_range(2):
            codes += (_pick_constant(_word(TABLE, 0), _word(TABLE, 8), places >> 16 * half, PTX),)
    else:
        choices = signs | in_register(0x32103210, PTX)
        for half in tl.static_range(2):
            plain = look_up(w, units, 2 * WORD + half, PTX)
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
