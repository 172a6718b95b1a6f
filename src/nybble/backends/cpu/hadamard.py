"""The orthonormal Walsh-Hadamard transform, of a vector in registers and of rows in memory."""

from math import sqrt

from torch import Tensor

from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, loop
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.runtime import empty, run
from nybble.backends.cpu.values import F32, I32, Value, minimum, vector

_IN_REGISTERS = 64
_TASK = 4096  # numbers


def transformed(x: Value, size: int) -> Value:
    """Of each `size` lanes."""
    for distance in (1 << level for level in range(size.bit_length() - 1)):
        signs = vector([-1 if lane & distance else 1 for lane in range(x.lanes)], I32).to(F32)
        x = x[[lane ^ distance for lane in range(x.lanes)]] + x * signs
    return x * sqrt(1 / size)


def hadamard(isa: Isa, x: Tensor) -> Tensor:
    (rows, size), out = x.shape, empty(*x.shape)
    share = max(_TASK // size, 1)
    run(isa, [Launch(isa, _hadamard, -(-rows // share), x, out, share, Fixed(size))])
    return out


def _hadamard(isa: Isa, task: Value, x: Array, out: Array, share: Value, size: int) -> None:
    width = min(size, _IN_REGISTERS)
    for row in loop(task * share, minimum((task + 1) * share, x.shape[0])):
        for first in loop(0, size, width):
            out[row, Lanes(first, width)] = transformed(x[row, Lanes(first, width)], width) * sqrt(width / size)
        for distance in (width << level for level in range((size // width).bit_length() - 1)):
            for pair in loop(0, size // 2, WIDE):
                low, high = (Lanes(2 * pair - pair % distance + side) for side in (0, distance))
                a, b = out[row, low], out[row, high]
                out[row, low], out[row, high] = a + b, a - b
