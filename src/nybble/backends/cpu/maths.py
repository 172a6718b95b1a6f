"""Reductions and elementary functions, for scalars and vectors."""

from collections.abc import Callable
from math import factorial, log
from operator import add

from nybble.backends.cpu.language import Array, Lanes, Record, Variable, strips
from nybble.backends.cpu.values import F32, I32, Number, Value, clamp, constant, fma, lift, overloaded, where

ROUNDER = 1.5 * 2**23  # a sum with this has no fraction, and holds the other term in its lowest bits
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


def fold(x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Combines the halves of a vector until `lanes` are left."""
    while x.lanes > lanes:
        x = combine(*x.split(x.lanes // 2))
    return x


def total(x: Value) -> Value:
    return fold(x.resized(1 << (x.lanes - 1).bit_length()), add)[0]


def magnitude(x: Value) -> Value:
    return (x.view(I32) & 0x7FFFFFFF).view(F32)


def rounded(x: Value) -> Value:
    """The nearest int32, for magnitudes below 2^22."""
    return (x + ROUNDER).view(I32) - 0x4B400000


def exp(x: Value) -> Value:
    """Exactly 1 at 0, and 0 below -87. It stops rising at 80, so that its inverse is a normal number."""
    inside = clamp(x, -87, 80)
    shifted = fma(inside, 1 / log(2), ROUNDER)
    exponent = shifted - ROUNDER
    rest = fma(exponent, _LN2_HIGH - log(2), fma(exponent, -_LN2_HIGH, inside))
    series = constant(1 / factorial(6), F32, x.lanes)
    for power in reversed(range(6)):
        series = fma(series, rest, 1 / factorial(power))
    return where(x < -87, 0, series * (shifted.view(I32) + 127 << 23).view(F32))


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


def inverse_root(squares: Value, count: Number, eps: Value) -> Value:
    return 1 / overloaded("llvm.sqrt", squares / lift(count, F32) + eps)


def inverse_rms(x: Array, eps: Value) -> Value:
    squares = Variable(constant(0, F32, Lanes().width))
    for part in strips(x.shape[0]):
        squares.value = fma(x[part], x[part], squares.value)
    return inverse_root(total(squares.value), x.shape[0], eps)


def normalized(x: Value, norm: Record) -> Value:
    """RMSNorm of a vector that holds a whole head."""
    if norm is None:
        return x
    weight: Value = norm.weight[Lanes(0, x.lanes)]
    return x * inverse_root(total(x * x), x.lanes, norm.eps) * weight
