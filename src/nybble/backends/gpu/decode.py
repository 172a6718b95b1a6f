"""From loaded units to scales and weights. All is elementwise over a tile; what differs within a unit is in tuples."""

import triton
import triton.language as tl

from nybble.backends.gpu.codes import quads
from nybble.backends.gpu.streams import Streams, field
from nybble.backends.gpu.vendor import fma2, halves, pick_bytes, set_in, twice
from nybble.formats.layout import Layout

# As a float, this with a byte in bits 8 to 15 is 32768 plus that byte: no conversion instruction is needed.
BIASED_BITS, BIAS = tl.constexpr(0x47000000), tl.constexpr(32768.0)
SHRINK = tl.constexpr(2.0**-40)  # leaves bfloat16 room for scales up to 2^34, and for weights down to 2^-86


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def scale_of(w: Streams, units: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    L: tl.constexpr = w.layout
    if L.scale_coding == "e8m0":  # 2^(s - 128), which is subnormal for the lowest two
        s = field(units, L.s.start, L.s.width, GROUP)
        scale = tl.where(s < 2, 0x00200000 << (s & 1), s - 1 << 23).to(tl.float32, bitcast=True) * (2 * L.factor)
    elif L.scale_coding == "ue4m3":  # the top of a float16, but for the exponent's bias
        s = field(units, L.s.start, L.s.width, GROUP)
        scale = _half(tl.where(s == 0x7F, 0, (s & 0x7F) << 7)) * (256 * L.factor)
    else:
        scale = _half(units[3][0]) * L.factor
        if L.s.count:
            scale *= field(units, L.s.start, L.s.width, GROUP).to(tl.float32) - L.scale_zero
    return scale


@triton.jit
def offset_of(w: Streams, units: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    """Only for layouts whose `block_bytes` is 4."""
    offset = _half(units[3][0] >> 16)
    if w.layout.t.count:
        offset *= -field(units, w.layout.t.start, w.layout.t.width, GROUP).to(tl.float32)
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
        biased = set_in(bias, codes[i // 4], i % 4, PTX).to(tl.float32, bitcast=True)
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
    offset = rounded * (-ZERO / UP) if offset is None else offset + scale * (MIDDLE - ZERO) - rounded * (MIDDLE / UP)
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
