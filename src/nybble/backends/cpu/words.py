"""Float weights and their activations as int16, which x86 multiplies twice as many of at once as float32.

Each side has one scale for every 256 columns of a row; the weights' are found on load. Weights stay within 2^13, and
the activations' magnitudes add up to 2^18 at most, so the products fit int32. That is about as exact as rounding the
activations to float16.

Where spare units can add, half of the multiplications become additions, by Winograd's identity: for cells a, b and
x, y, a.x + b.y = (a + y).(b + x) - a.b - x.y. The last two terms are each side's own `excess`. Integers make it exact.
"""

from collections.abc import Callable

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, Variable, loop, strips
from nybble.backends.cpu.panels import ROWS, VECTOR, Unit
from nybble.backends.cpu.values import F32, I16, I32, Value, concat, constant, fma, maximum, minimum
from nybble.formats.layout import UNIT, Layout

UNITS = 8  # that share a scale
SCALE_AT, EXCESS_AT = 2 * UNITS * UNIT, 2 * UNITS * UNIT + 4  # in a token's records
_WEIGHT = 2**13
_ACTIVATION = 2**15 - 2 - _WEIGHT  # the sum of the two fits int16
_SUM = 2**18 - 2**8  # less what rounding may add
_TINY = 1e-33  # its inverse, times any of those, is finite


def encode(read: Callable[[Lanes], Value], first: Value, stop: Value, factor: Value, row: Pointer) -> None:
    """Writes some columns, times `factor`: their codes, padded to whole units; their scale; and their `excess`."""
    largest, total = Variable(constant(_TINY, F32, WIDE)), Variable(constant(0, F32, WIDE))
    for part in strips(stop, first):
        magnitudes = maths.magnitude(read(part))
        largest.value, total.value = maximum(largest.value, magnitudes), fma(magnitudes, 1 / _SUM, total.value)
    scale = maximum(maths.total(total.value), maths.fold(largest.value, maximum)[0] / _ACTIVATION)  # or NaN
    row.store(constant(0, I16, UNIT), at=(stop - first - 1) // UNIT * (2 * UNIT))
    inverse, excess = 1 / scale, Variable(constant(0, I32, WIDE))
    for part in strips(stop, first):
        codes = maths.rounded(read(part) * inverse)
        row.store(codes.to(I16), at=2 * (part.start - first))
        excess.value += codes * codes[[lane ^ 2 for lane in range(WIDE)]]
    row.store(scale * factor, at=SCALE_AT)
    row.store(maths.total(excess.value[[lane for lane in range(WIDE) if not lane & 2]]), at=EXCESS_AT)


def scales_bytes(units: int) -> int:
    return -(-units // UNITS) * VECTOR


def store_scales(isa: Isa, task: Value, layout: Layout, panels: Array, units: Value) -> None:
    """Of one panel's weights. Compared as integers, NaN is the largest magnitude."""
    panel = panels[task].pointer
    for first in loop(0, units, UNITS):
        largest = Variable(constant(_TINY, F32, ROWS).view(I32))
        for index in loop(first, minimum(first + UNITS, units)):
            for column in map(Unit(isa, layout, panel, panel, panel, index).column, range(UNIT)):
                largest.value = maximum(largest.value, maths.magnitude(column).view(I32))
        at = units * (ROWS * layout.low_bytes) + first // UNITS * VECTOR
        panel.store(largest.value.view(F32) * (1 / _WEIGHT), at=at)


def pair(unit: Unit, index: int, inverse: Value) -> Value:
    """Two neighbouring weights of each row, over their scale."""
    low, high = (fma(unit.column(2 * index + half), inverse, maths.ROUNDER).view(I32) for half in (0, 1))
    halves = concat([low.view(I16), (high << 16).view(I16)])
    return halves[[lane + lane % 2 * 2 * ROWS for lane in range(2 * ROWS)]]
