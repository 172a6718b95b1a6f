"""The encoders' kernels; their reference twins say what they compute. A lane is a group, so no sum crosses lanes."""

from collections.abc import Iterator
from functools import cache, reduce
from itertools import pairwise
from operator import add, xor
from typing import NamedTuple

import torch
from torch import Tensor

from nybble.backends.codebook import LEAST_SCALE, LEAST_SPREAD, Codebook, Sums, packing_moves
from nybble.backends.cpu import maths
from nybble.backends.cpu.compiler import Routine
from nybble.backends.cpu.isa import Isa, supported
from nybble.backends.cpu.language import WIDE, Array, Lanes, Record, Variable, local, loop
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.runtime import run
from nybble.backends.cpu.values import (
    F32,
    I8,
    I16,
    I32,
    Value,
    clamp,
    concat,
    constant,
    fma,
    maximum,
    minimum,
    vector,
    where,
)
from nybble.formats import Format, Grid, Integer
from nybble.formats.codec import denormalize, normal_bytes

_ALL = Lanes()
_NEIGHBOURS = 32  # twice as many lower the error by under 0.2%


class _Neighbours(NamedTuple):
    """For each cell, which is a combination of levels, the grid's nearest vectors."""

    indices: Tensor  # int32 [cells, neighbours]
    codes: Tensor  # the bytes of int8 [cells, width, neighbours]


class _Groups(NamedTuple):
    x: Tensor
    w: Tensor
    scales: Tensor
    offsets: Tensor | None
    neighbours: _Neighbours | None


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    out = x.new_empty(2, len(x))
    _launch(_extremes, len(x), Fixed(x.shape[1]), x.contiguous(), out)
    return out[0], out[1]


def best_candidate(
    book: Codebook, x: Tensor, w: Tensor, scales: Tensor, offsets: Tensor | None, refit: bool
) -> tuple[Tensor, Sums]:
    choice, sums = x.new_empty(len(x), dtype=torch.int32), x.new_empty(len(Sums._fields), len(x))
    _launch(_best_candidate, len(x), Fixed(book), _groups(book, x, w, scales, offsets), refit, choice, sums)
    return choice.long(), Sums(*sums)


def round_to_codes(book: Codebook, x: Tensor, w: Tensor, scale: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    numbers, codes = x.new_empty(x.shape, dtype=torch.int32), x.new_empty(x.shape)
    groups = _groups(book, x, w, scale[None], None if offset is None else offset[None])
    _launch(_round_to_codes, len(x), Fixed(book), groups, numbers, codes)
    return numbers, codes


def pack_blocks(format: Format, fields: dict[str, Tensor]) -> Tensor:
    blocks = torch.zeros(len(fields["q"]), normal_bytes(format), dtype=torch.uint8)
    for name, values in fields.items():
        _launch(_pack, len(blocks), values.contiguous(), packing_moves(format, name), blocks)
    return torch.from_numpy(denormalize(format, blocks.numpy()))


def _launch(kernel: Routine, rows: int, *arguments: object) -> None:
    isa = supported()[0]
    run(isa, [Launch(isa, kernel, -(-rows // WIDE), *arguments)])


def _groups(book: Codebook, x: Tensor, w: Tensor, scales: Tensor, offsets: Tensor | None) -> _Groups:
    neighbours = _neighbours(book) if isinstance(book.format.code, Grid) else None
    offsets = None if offsets is None else offsets.contiguous()
    return _Groups(x.contiguous(), w.contiguous(), scales.contiguous(), offsets, neighbours)


@cache
def _neighbours(book: Codebook) -> _Neighbours:
    codes = torch.tensor(book.vectors)
    vectors, count = codes.double(), len(codes)
    cells = torch.cartesian_prod(*[vectors.new_tensor([*book.numbers])] * codes.shape[1])
    # Distances are whole numbers, so a fraction breaks their ties the same way on every machine.
    lengths = vectors.square().sum(1) + torch.arange(count) / count
    ranked = ((lengths - 2 * part @ vectors.T).topk(_NEIGHBOURS, largest=False) for part in torch.split(cells, 256))
    indices = torch.cat([nearest.indices for nearest in ranked])
    return _Neighbours(indices.int(), codes[indices].mT.contiguous().view(torch.uint8))


def _extremes(isa: Isa, task: Value, size: int, x: Array, out: Array) -> None:
    for group in loop(task * WIDE, minimum((task + 1) * WIDE, x.shape[0])):
        weights = x[group, Lanes(0, size)]
        out[0, group], out[1, group] = maths.fold(weights, minimum)[0], maths.fold(weights, maximum)[0]


def _best_candidate(
    isa: Isa, task: Value, book: Codebook, groups: Record, refit: bool, choice: Array, out: Array
) -> None:
    tile = _Tile(book, groups, task)
    best = [Variable(constant(0, dtype, WIDE)) for dtype in [F32, I32] + [F32] * len(Sums._fields)]
    for candidate in loop(groups.scales.shape[0]):
        scale, offset = tile.line(candidate)
        sums = [Variable(constant(0, F32, WIDE)) for _ in Sums._fields]
        for j, _, c in tile.rounded(scale, offset):
            x, w = tile.x[j, _ALL], tile.w[j, _ALL]
            r = fma(-scale, c, x if offset is None else x - offset)
            products = [(w * r, r), (w * c, r), (w * c, c), (w, r), (w, c), (w, constant(1, F32))]
            for total, (a, b) in zip(sums, products[: 3 if offset is None else None], strict=False):
                total.value = fma(a, b, total.value)
        totals = [total.value for total in sums]
        error = totals[0] - _gain(*totals[1:]) if refit else totals[0]
        better = (error < best[0].value) | (candidate == 0)
        for kept, value in zip(best, [error, candidate, *totals], strict=True):
            kept.value = where(better, value, kept.value)
    choice[tile.lanes] = best[1].value
    for index, kept in enumerate(best[2:]):
        out[index, tile.lanes] = kept.value


def _gain(rc: Value, cc: Value, r: Value, c: Value, one: Value) -> Value:
    """How much `Sums.step` lowers the error. Without an offset, the last three are 0."""
    inverse = where(one > 0, 1 / one, 0)
    spread, along = cc - c * c * inverse, rc - r * c * inverse
    return r * r * inverse + where(spread > LEAST_SPREAD * cc, along * along / spread, 0)


def _round_to_codes(isa: Isa, task: Value, book: Codebook, groups: Record, numbers: Array, codes: Array) -> None:
    tile, size = _Tile(book, groups, task), book.format.group_size
    columns = local(size, WIDE, dtype=I32), local(size, WIDE)
    for j, number, code in tile.rounded(*tile.line(0)):
        columns[0][j, _ALL], columns[1][j, _ALL] = number, code
    for source, target in zip(columns, (numbers, codes), strict=True):
        for first in loop(0, size, WIDE):
            rows = _transposed([source[first + j, _ALL] for j in range(WIDE)])
            for group, row in zip(tile.groups, rows, strict=True):
                target[group, Lanes(first)] = row


class _Tile:
    """A task's groups, as `x` and `w` [n, lanes]. Lanes past the end repeat the last group."""

    def __init__(self, book: Codebook, groups: Record, task: Value) -> None:
        self.book, self.source, self.size = book, groups, book.format.group_size
        first, last = task * WIDE, groups.x.shape[0] - 1
        self.groups = [minimum(first + lane, last) for lane in range(WIDE)]
        self.inside = vector(range(WIDE), I32) <= last - first
        self.lanes = Lanes(first, WIDE, self.inside)
        self.x = self._columns([groups.x[group] for group in self.groups])
        self.w = self._columns([groups.w[group % groups.w.shape[0]] for group in self.groups])

    def line(self, candidate: Value | int) -> tuple[Value, Value | None]:
        def of(values: Array) -> Value:
            return where(self.inside, values[candidate, self.lanes], values[candidate, self.groups[-1]])

        return of(self.source.scales), None if self.source.offsets is None else of(self.source.offsets)

    def rounded(self, scale: Value, offset: Value | None) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the weights, which gives each one's place, stored number and code."""
        book, inverse = self.book, where(maximum(scale, -scale) > LEAST_SCALE, 1 / scale, 0)

        def target(j: Value) -> Value:
            x: Value = self.x[j, _ALL]
            return inverse * (x if offset is None else x - offset)

        if not isinstance(book.format.code, Grid):
            for j in loop(self.size):
                yield j, *_nearest_code(book, target(j))
            return
        for first in loop(0, self.size, book.span):
            places = [first + j for j in range(book.span)]
            targets, w = [target(j) for j in places], [self.w[j, _ALL] for j in places]
            search = _shifted_span if book.shift else _signed_span
            for j, (number, code) in zip(places, search(book, self.source.neighbours, targets, w), strict=True):
                yield j, number, code

    def _columns(self, rows: list[Array]) -> Array:
        columns = local(self.size, WIDE)
        for first in loop(0, self.size, WIDE):
            for j, column in enumerate(_transposed([row[Lanes(first)] for row in rows])):
                columns[first + j, _ALL] = column
        return columns


def _nearest_code(book: Codebook, target: Value) -> tuple[Value, Value]:
    """Its stored number, and the code."""
    target = clamp(target, book.low, book.high)
    if isinstance(book.format.code, Integer):
        steps = maths.rounded(target - book.low)
        return steps + book.numbers[book.low], steps.to(F32) + book.low
    # Codes are whole, so twice a midpoint is too. In 16 bits, a compare serves twice as many lanes.
    doubled = maths.rounded(fma(target, 2, -0.5)).to(I16)
    number, code = (constant(first, I16, WIDE) for first in (book.numbers[book.low], book.low))
    for below, above in pairwise(book.numbers):
        passed = doubled >= below + above
        number, code = where(passed, book.numbers[above], number), where(passed, above, code)
    return number.to(I32), code.to(F32)


def _signed_span(book: Codebook, near: Record, targets: list[Value], w: list[Value]) -> list[tuple[Value, Value]]:
    signs = [target < 0 for target in targets]
    if book.parity:  # if a sign has to be wrong, it is the one that costs least
        sizes = [maximum(target, -target) for target in targets]
        costs = [a * size * (maximum(size, 2 * book.low) + 2 * book.low) for a, size in zip(w, sizes, strict=True)]
        cheapest = reduce(minimum, (_ranked(cost, j) for j, cost in enumerate(costs))) % _NEIGHBOURS
        odd = reduce(xor, signs)
        signs = [sign ^ (odd & (cheapest == j)) for j, sign in enumerate(signs)]
    sizes = [where(sign, -target, target) for sign, target in zip(signs, targets, strict=True)]
    picks = zip(signs, _nearest_vectors(book, near, sizes, w)[0], strict=True)
    return [(2 * index + sign.widen(I32), where(sign, -code, code)) for sign, (index, code) in picks]


def _shifted_span(book: Codebook, near: Record, targets: list[Value], w: list[Value]) -> list[tuple[Value, Value]]:
    clear, clear_distance = _nearest_vectors(book, near, targets, w)
    shifted, distance = _nearest_vectors(book, near, [target - book.shift for target in targets], w)
    sign = distance < clear_distance
    return [
        (where(sign, 2 * other + 1, 2 * index), where(sign, other_code + book.shift, code))
        for (index, code), (other, other_code) in zip(clear, shifted, strict=True)
    ]


def _nearest_vectors(
    book: Codebook, near: Record, targets: list[Value], w: list[Value]
) -> tuple[list[tuple[Value, Value]], Value]:
    """Each weight's vector and code, from among the neighbours of its cell; and the weighted distance of them all."""
    width, picks, distances = book.vectors.shape[1], [], []
    inputs, codes = local(2, width, WIDE), local(width, WIDE, dtype=I8)
    cells, indices, least = (local(WIDE, dtype=I32) for _ in range(3))
    for first in range(0, len(targets), width):
        levels = [_nearest_code(book, target)[0] for target in targets[first : first + width]]
        cells[_ALL] = reduce(lambda cell, level: cell * len(book.numbers) + level, levels)
        for j in range(width):
            inputs[0, j, _ALL], inputs[1, j, _ALL] = targets[first + j], w[first + j]
        for lane in loop(WIDE):  # here a vector's lanes are one cell's neighbours
            cell, distance = cells[lane], constant(0, F32, _NEIGHBOURS)
            theirs = near.codes[cell].pointer.array(I8, width, _NEIGHBOURS)
            for j in range(width):
                gap = theirs[j, Lanes(0, _NEIGHBOURS)].to(F32) - inputs[0, j, lane]
                distance = fma(gap * inputs[1, j, lane], gap, distance)
            least[lane] = best = maths.fold(_ranked(distance, vector(range(_NEIGHBOURS), I32)), minimum)[0]
            indices[lane] = near.indices[cell, best % _NEIGHBOURS]
            for j in range(width):
                codes[j, lane] = theirs[j, best % _NEIGHBOURS]
        picks += [(indices[_ALL], codes[j, _ALL].to(F32)) for j in range(width)]
        distances.append(least[_ALL].view(F32))
    return picks, reduce(add, distances)


def _ranked(cost: Value, rank: Value | int) -> Value:
    """Positive floats order as their bits do, so with a rank in the lowest bits one integer minimum finds both."""
    return cost.view(I32) & -_NEIGHBOURS | rank


def _pack(isa: Isa, task: Value, values: Array, moves: Array, blocks: Array) -> None:
    rows = [minimum(task * WIDE + lane, blocks.shape[0] - 1) for lane in range(WIDE)]
    pairs = [(values[row].pointer, blocks[row].pointer) for row in rows]
    for move in loop(moves.shape[0]):
        index, byte, shift, mask = (moves[move, column] for column in range(4))
        for source, block in pairs:
            bits = (source.load(I32, at=4 * index) & mask) << shift >> 16
            block.store(block.load(I8, at=byte) | bits.to(I8), at=byte)


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round zips the first half of the rows with the second."""
    zipped = [lane // 2 + lane % 2 * WIDE for lane in range(2 * WIDE)]
    for _ in range(WIDE.bit_length() - 1):
        pairs = zip(rows[: WIDE // 2], rows[WIDE // 2 :], strict=True)
        rows = [half for pair in pairs for half in concat(pair)[zipped].split(WIDE)]
    return rows
