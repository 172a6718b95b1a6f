"""Rounds weights to a format's codes, inside the encoders' kernels. Each lane is a row, and all share an importance."""

from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from operator import add, xor
from typing import Any

import numpy.typing as npt
from llvmlite import ir

from nybble.backends.codebook import LEAST_SCALE, NEIGHBOURS, Codebook
from nybble.backends.cpu import maths
from nybble.backends.cpu.language import ADDRESS, LINE, WIDE, Array, Lanes, Pointer, local, loop
from nybble.backends.cpu.values import (
    BUILDER,
    F32,
    I8,
    I16,
    I32,
    I64,
    Type,
    Value,
    clamp,
    constant,
    fma,
    maximum,
    minimum,
    vector,
    where,
)
from nybble.backends.encoder import ROUNDER, Line
from nybble.formats import Grid, Integer

ALL = Lanes()
Code = tuple[Value, Value]  # the stored number, and the code that it stands for


def rounded(book: Codebook, x: Array, w: Array, line: Line) -> Iterator[tuple[Value, Value, Value]]:
    """A loop over a group's weights `x` [n, lanes], which gives each one's place, stored number and code."""
    inverse = where(maths.magnitude(line.scale) > LEAST_SCALE, 1 / line.scale, 0)

    def centred(j: Value) -> Value:
        weight: Value = x[j, ALL]
        return weight if line.offset is None else weight - line.offset

    if not isinstance(book.format.code, Grid):
        for j in loop(book.format.group_size):
            yield j, *_nearest_code(book, centred(j), inverse)
        return
    for first in loop(0, book.format.group_size, book.span):
        places = [first + j for j in range(book.span)]
        search = _shifted_span if book.shift else _signed_span
        codes = search(book, [centred(j) * inverse for j in places], [w[j] for j in places])
        for j, (number, code) in zip(places, codes, strict=True):
            yield j, number, code


def table(values: npt.NDArray[Any], dtype: Type) -> Array:
    """Constants that are kept with the machine code."""
    module, data = BUILDER.get().module, bytearray(values.tobytes())
    name = f"table{hash(bytes(data))}"
    if name not in module.globals:
        variable = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        variable.initializer, variable.type = variable.value_type(data), ADDRESS
        variable.linkage, variable.global_constant, variable.align = "private", True, LINE
    return Pointer(module.globals[name]).array(dtype, *values.shape)


def _nearest_code(book: Codebook, x: Value, factor: Value | float = 1) -> Code:
    """To x * factor."""
    if isinstance(book.format.code, Integer):
        fraction = book.low % 1
        whole = fma(x, factor, -fraction) + ROUNDER if fraction else fma(x, factor, ROUNDER)
        whole = clamp(whole, ROUNDER + book.low - fraction, ROUNDER + book.high - fraction)
        # The sum holds the whole number in its lowest bits.
        number = whole.view(I32).to(I16) + (book.numbers[book.low] - int(book.low - fraction))
        return number, whole - ROUNDER + fraction if fraction else whole - ROUNDER
    # Codes are whole, so twice a midpoint is too. In 16 bits, a compare serves twice as many lanes.
    doubled = maths.rounded(fma(clamp(x * factor, book.low, book.high), 2, -0.5)).to(I16)
    number, code = (constant(first, I16, WIDE) for first in (book.numbers[book.low], book.low))
    for below, above in pairwise(book.numbers):
        passed = doubled >= below + above
        number, code = where(passed, book.numbers[above], number), where(passed, above, code)
    return number, code.to(F32)


def _signed_span(book: Codebook, targets: list[Value], w: list[Value]) -> list[Code]:
    signs = [target < 0 for target in targets]
    if book.parity:  # if a sign has to be wrong, it is the one that costs least
        sizes = map(maths.magnitude, targets)
        costs = [size * a * (maximum(size, 2 * book.low) + 2 * book.low) for a, size in zip(w, sizes, strict=True)]
        cheapest = reduce(minimum, (_ranked(cost, j) for j, cost in enumerate(costs))) % NEIGHBOURS
        odd = reduce(xor, signs)
        signs = [sign ^ (odd & (cheapest == j)) for j, sign in enumerate(signs)]
    unsigned = [where(sign, -target, target) for sign, target in zip(signs, targets, strict=True)]
    picks = zip(signs, _nearest_vectors(book, unsigned, w)[0], strict=True)
    return [(2 * index + sign.widen(I16), where(sign, -code, code)) for sign, (index, code) in picks]


def _shifted_span(book: Codebook, targets: list[Value], w: list[Value]) -> list[Code]:
    clear, clear_distance = _nearest_vectors(book, targets, w)
    shifted, distance = _nearest_vectors(book, [target - book.shift for target in targets], w)
    sign = distance < clear_distance
    return [
        (where(sign, 2 * other + 1, 2 * index), where(sign, other_code + book.shift, code))
        for (index, code), (other, other_code) in zip(clear, shifted, strict=True)
    ]


def _nearest_vectors(book: Codebook, targets: list[Value], w: list[Value]) -> tuple[list[Code], Value]:
    """Each weight's vector and code, from among the neighbours of its cell; and the weighted distance of them all."""
    width, picks, distances = book.vectors.shape[1], [], []
    near_indices, near_codes = table(book.neighbours, I16), table(book.vectors[book.neighbours].mT, I8)
    inputs, codes = local(width, WIDE), local(width, WIDE, dtype=I8)
    cells, indices, least = local(WIDE, dtype=I16), local(WIDE, dtype=I16), local(WIDE, dtype=I32)
    for first in range(0, len(targets), width):
        levels = [_nearest_code(book, target)[0] for target in targets[first : first + width]]
        cells[ALL] = reduce(lambda cell, level: cell * len(book.numbers) + level, levels)
        for j in range(width):
            inputs[j, ALL] = targets[first + j]
        for lane in loop(WIDE):  # here a vector's lanes are one cell's neighbours
            cell, distance = cells[lane].to(I64), constant(0, F32, NEIGHBOURS)
            for j in range(width):
                gap = near_codes[cell, j, Lanes(0, NEIGHBOURS)].to(F32) - inputs[j, lane]
                distance = fma(gap * w[first + j], gap, distance)
            least[lane] = best = maths.fold(_ranked(distance, vector(range(NEIGHBOURS), I32)), minimum)[0]
            rank = best.to(I64) % NEIGHBOURS
            indices[lane] = near_indices[cell, rank]
            for j in range(width):
                codes[j, lane] = near_codes[cell, j, rank]
        picks += [(indices[ALL], codes[j, ALL].to(F32)) for j in range(width)]
        distances.append(least[ALL].view(F32))
    return picks, reduce(add, distances)


def _ranked(cost: Value, rank: Value | int) -> Value:
    """Positive floats order as their bits do, so with a rank in the lowest bits one integer minimum finds both."""
    return cost.view(I32) & -NEIGHBOURS | rank
