"""Every format, declared once. Byte positions follow ggml's block structs."""

from nybble.errors import InputError
from nybble.formats.bits import BitMap, chain, half, join, packed, strided, within
from nybble.formats.format import Format, Grid, Integer, Plain, Scale, Table


def _six_bit_scales(first: int, nibble: int) -> BitMap:
    """Four values take 6 bits of a byte. Four more take a nibble further on, and the top bits of those bytes."""
    last_four = join(strided(12, 4, 4, stride=8, shift=4 * nibble), strided(first, 4, 2, stride=8, shift=6))
    return chain(strided(first, 4, 6, stride=8), last_four)


def _trits(at: int, span: int, digits: int) -> BitMap:
    """The first trit of `span` bytes, then their second, and so on."""
    return chain(*(strided(2 * at, span, 2, stride=16, shift=2 * digit) for digit in range(digits)))


def _sevens(at: int, count: int, stride: int) -> BitMap:
    """Single bits, in `count` runs of seven."""
    return strided(at, count, 7, stride=stride).reshape(-1, 1)


def _mirrored(*magnitudes: int) -> tuple[int, ...]:
    lower = magnitudes + (0,) * (8 - len(magnitudes))
    return lower + tuple(-value for value in lower)


def _odd(factor: float) -> Scale:
    """factor * d * (2s + 1)"""
    return Scale(factor=2 * factor, zero=-0.5)


_K_SCALES = {"d": half(0), "m": half(2), "s": _six_bit_scales(4, 0), "t": _six_bit_scales(8, 1)}
_NON_LINEAR = Table((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_FP4 = Table(_mirrored(0, 1, 2, 3, 4, 6, 8, 12))
_IQ1 = Grid("IQ1_S", (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0))
_IQ2 = _mirrored(8, 25, 43)

# fmt: off
QUANTIZED = (
    Format("Q1_0", 41, 128, 18, Integer(0.5), {"d": half(0), "q": packed(2, 128, 1)}, Scale(factor=2)),
    Format("Q2_0", 42, 64, 18, Integer(1), {"d": half(0), "q": packed(2, 64, 2)}),
    Format("Q4_0", 2, 32, 18, Integer(8), {"d": half(0), "q": packed(2, 32, 4, span=16)}),
    Format("Q4_1", 3, 32, 20, Integer(), {"d": half(0), "m": half(2), "q": packed(4, 32, 4, span=16)}),
    Format("Q5_0", 6, 32, 22, Integer(16), {"d": half(0), "q": join(packed(6, 32, 4, span=16), packed(2, 32, 1))}),
    Format("Q5_1", 7, 32, 24, Integer(), {
        "d": half(0), "m": half(2),
        "q": join(packed(8, 32, 4, span=16), packed(4, 32, 1)),
    }),
    Format("Q8_0", 8, 32, 34, Integer(128), {"d": half(0), "q": packed(2, 32, 8)}, signed="q"),
    Format("Q2_K", 10, 256, 84, Integer(), {
        "s": strided(0, 16, 4, stride=8), "t": strided(0, 16, 4, stride=8, shift=4),
        "q": packed(16, 256, 2, span=32),
        "d": half(80), "m": half(82),
    }),
    Format("Q3_K", 11, 256, 110, Integer(4), {
        "q": join(packed(32, 256, 2, span=32), packed(0, 256, 1, span=32)),
        "s": join(packed(96, 16, 4, span=8), packed(104, 16, 2, span=4)),
        "d": half(108),
    }, Scale(zero=32)),
    Format("Q4_K", 12, 256, 144, Integer(), {**_K_SCALES, "q": packed(16, 256, 4, span=32)}),
    Format("Q5_K", 13, 256, 176, Integer(), {
        **_K_SCALES,
        "q": join(packed(48, 256, 4, span=32), packed(16, 256, 1, span=32)),
    }),
    Format("Q6_K", 14, 256, 210, Integer(32), {
        "q": join(packed(0, 256, 4, span=64), packed(128, 256, 2, span=32)),
        "s": packed(192, 16, 8),
        "d": half(208),
    }, Scale(zero=128), signed="s"),
    Format("TQ1_0", 34, 256, 54, Integer(1), {
        "q": chain(_trits(0, 32, 5), _trits(32, 16, 5), _trits(48, 4, 4)),
        "d": half(2 * 52),
    }, base3_bytes=52),
    Format("TQ2_0", 35, 256, 66, Integer(1), {"q": packed(0, 256, 2, span=32), "d": half(64)}),

    Format("IQ4_NL", 20, 32, 18, _NON_LINEAR, {"d": half(0), "q": packed(2, 32, 4, span=16)}),
    Format("IQ4_XS", 23, 256, 136, _NON_LINEAR, {
        "d": half(0),
        "s": join(packed(4, 8, 4), packed(2, 8, 2)),
        "q": packed(8, 256, 4, span=16),
    }, Scale(zero=32)),
    Format("MXFP4", 39, 32, 17, _FP4, {"s": packed(0, 1, 8), "q": packed(1, 32, 4, span=16)}, Scale(0.5, 0, "e8m0")),
    Format("NVFP4", 40, 64, 36, _FP4, {"s": packed(0, 4, 8), "q": packed(4, 64, 4, span=8)}, Scale(0.5, 0, "ue4m3")),

    Format("IQ1_S", 19, 256, 50, _IQ1, {
        "d": half(0),
        "q": join(packed(2, 32, 8), within(2, 8, strided(34, 4, 3, stride=3))),
        "s": strided(34, 8, 3, stride=16, shift=12),
        "sign": strided(34, 8, 1, stride=16, shift=15),
    }, _odd(1 / 8)),
    Format("IQ1_M", 29, 256, 56, _IQ1, {
        "q": join(packed(0, 32, 8), strided(32, 32, 3, stride=4)),
        "sign": strided(32, 32, 1, stride=4, shift=3),
        "s": within(2, 4, strided(48, 4, 3, stride=3)),
        "d": strided(48, 4, 4, stride=16, shift=12).reshape(1, 16),
    }, _odd(1 / 8)),
    Format("IQ2_XXS", 16, 256, 66, Grid("IQ2_XXS", _IQ2), {
        "d": half(0),
        "q": within(8, 8, packed(2, 4, 8)),
        "sign": within(8, 8, _sevens(6, 4, stride=7)),
        "s": strided(6, 8, 4, stride=64, shift=28),
    }, _odd(1 / 8)),
    Format("IQ2_XS", 17, 256, 74, Grid("IQ2_XS", _IQ2), {
        "d": half(0),
        "q": strided(2, 32, 9, stride=16),
        "sign": _sevens(2, 32, stride=16) + 9,
        "s": packed(66, 16, 4),
    }, _odd(1 / 8)),
    Format("IQ2_S", 22, 256, 82, Grid("IQ2_S", _IQ2), {
        "d": half(0),
        "q": join(packed(2, 32, 8), packed(66, 32, 2)),
        "sign": packed(34, 256, 1),
        "s": packed(74, 16, 4),
    }, _odd(1 / 8)),
    Format("IQ3_XXS", 18, 256, 98, Grid("IQ3_XXS", _mirrored(4, 12, 20, 28, 36, 44, 52, 62)), {
        "d": half(0),
        "q": packed(2, 64, 8),
        "sign": within(4, 8, _sevens(66, 4, stride=7)),
        "s": strided(66, 8, 4, stride=32, shift=28),
    }, _odd(1 / 4)),
    Format("IQ3_S", 21, 256, 110, Grid("IQ3_S", _mirrored(1, 3, 5, 7, 9, 11, 13, 15)), {
        "d": half(0),
        "q": join(packed(2, 64, 8), packed(66, 64, 1)),
        "sign": packed(74, 256, 1),
        "s": packed(106, 8, 4),
    }, _odd(1)),
)
# fmt: on

FLOATS = (
    Format("F32", 0, 1, 4, Plain("float32")),
    Format("F16", 1, 1, 2, Plain("float16")),
    Format("BF16", 30, 1, 2, Plain("bfloat16")),
)
WEIGHTS = QUANTIZED + FLOATS

_OTHERS = (
    Format("I8", 24, 1, 1, Plain("int8")),
    Format("I16", 25, 1, 2, Plain("int16")),
    Format("I32", 26, 1, 4, Plain("int32")),
    Format("I64", 27, 1, 8, Plain("int64")),
    Format("F64", 28, 1, 8, Plain("float64")),
)

BY_ID = {format.id: format for format in WEIGHTS + _OTHERS}
BY_NAME = {format.name: format for format in BY_ID.values()}


def named(name: str | Format) -> Format:
    if isinstance(name, Format):
        return name
    if name.upper() not in BY_NAME:
        raise InputError(f"unknown format {name!r}; the formats are {', '.join(BY_NAME)}")
    return BY_NAME[name.upper()]
