"""The encoders' kernels. A lane is a row, so no sum crosses lanes, and a row's result depends on no other."""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import xor

import numpy as np

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, Variable, local, loop, strips
from nybble.backends.cpu.rounding import ALL, rounded, table
from nybble.backends.cpu.values import F32, I8, I16, I32, Value, concat, constant, fma, maximum, minimum, size_of, where
from nybble.backends.encoder import Candidates, Encoder, Fields, Line, Sums
from nybble.formats import Format
from nybble.formats.codec import denormalize, normal_bytes

_SHUFFLE_BYTES = 16  # shuffles are cheap within this part of a register


def encode(
    isa: Isa, format: Format, dtype: str, is_given: bool, rows: Value, x: Pointer, shared: Pointer, out: Pointer,
    w: Pointer, columns: Value,
) -> None:  # fmt: skip
    """x [rows, columns] of `dtype` -> blocks, with any trits still 2 bits wide. The rest is as in `Search`."""
    blocks, size = columns // format.block_size, format.block_size
    for lanes in _lanes(rows):
        for block in loop(blocks):
            places = [row * blocks + block for row in lanes]
            tile = _Tile(isa, format, dtype, size, x, places, w + 4 * size * block)
            fields, line = tile.choose(tile.given(shared) if is_given else None)
            tile.store(out, tile.packed(fields, line))


def approximate(
    isa: Isa, format: Format, is_given: bool, rows: Value, x: Pointer, shared: Pointer, out: Pointer, w: Pointer
) -> None:
    """float32 [rows, group size] -> the same."""
    for lanes in _lanes(rows):
        tile = _Tile(isa, format, "float32", format.group_size, x, lanes, w)
        line = tile.choose(tile.given(shared) if is_given else None)[1]
        for j, _, code in rounded(tile.book, tile.x[0], tile.w[0], line):
            tile.x[0, j, ALL] = code * line.scale if line.offset is None else code * line.scale + line.offset
        tile.store(out, [tile.x[0, j, ALL] for j in range(format.group_size)])


def convert(isa: Isa, source: str, target: str, rows: Value, x: Pointer, out: Pointer, columns: Value) -> None:
    """From one float type to another."""
    for part in strips(rows * columns):
        values = _widened(isa, source, x.array(F32 if source == "float32" else I16, 0)[part])
        if target == "bfloat16":  # to the nearest, and on a tie to the even one
            values = (values.view(I32) + 0x7FFF + (values.view(I32) >> 16 & 1) >> 16).to(I16)
        elif target == "float16":
            values = isa.to_half(values)
        out.array(values.dtype, 0)[part] = values


class _Tile(Encoder):
    """A run of `size` weights from each of 16 rows, as `x` [groups, n, lanes]. An `Each` is [groups * lanes].

    `places` says which run each lane has, of all those that lie end to end in the input and in the output.
    """

    def __init__(
        self, isa: Isa, format: Format, dtype: str, size: int, x: Pointer, places: list[Value], w: Pointer
    ) -> None:
        super().__init__(format)
        self.isa, self.places, self.groups = isa, places, size // format.group_size
        self.each = Lanes(0, self.groups * WIDE)
        self.x, self.w = local(self.groups, format.group_size, WIDE), w.array(F32, self.groups, format.group_size)
        element, columns = F32 if dtype == "float32" else I16, self.x.pointer.array(F32, size, WIDE)
        rows, count = [x.array(element, 0, size)[place] for place in places], _SHUFFLE_BYTES // size_of(element)
        for first in loop(0, size, count):
            pieces = [row[Lanes(first, count)] for row in rows]
            for j, column in enumerate(_transposed([concat(pieces[i::count]) for i in range(count)])):
                columns[first + j, ALL] = _widened(isa, dtype, column)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        return where(condition, a, b)

    def to_half(self, values: Value) -> Value:
        return self.isa.from_half(self.isa.to_half(values))

    def take(self, entries: tuple[float, ...], indices: Value) -> Value:
        source, places = table(np.array(entries, np.float32), F32), local(self.each.width, dtype=I32)
        out, places[self.each] = local(self.each.width), maths.rounded(indices)
        for lane in loop(self.each.width):
            out[lane] = source[places[lane]]
        values: Value = out[self.each]
        return values

    def over_blocks(self, values: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return concat([maths.fold(values, combine, WIDE)] * self.groups)

    def extremes(self) -> tuple[Value, Value]:
        out = local(2, self.each.width)
        for group, own in self._groups():
            least, most = (Variable(self.x[group, 0, ALL]) for _ in range(2))
            for first in loop(0, self.format.group_size, 8):
                weights = self.x[group, first, Lanes(0, 8 * WIDE)]
                least.value = minimum(least.value, maths.fold(weights, minimum, WIDE))
                most.value = maximum(most.value, maths.fold(weights, maximum, WIDE))
            out[0, own], out[1, own] = least.value, most.value
        return out[0, self.each], out[1, self.each]

    def best(self, candidates: Candidates, line: Callable[..., Line], refit: bool) -> tuple[list[Value], Sums]:
        options, arity = table(np.array(candidates, np.float32), F32), len(candidates[0])
        lines, count = local(len(candidates), 2, self.each.width), arity + (6 if self.affine else 3)
        for index in loop(len(candidates)):
            self._put(lines[index], line(*(options[index, i] for i in range(arity))))
        out = local(count, self.each.width)
        for group, own in self._groups():
            moments = self._moments(group) if self.affine else None
            least, *kept = (Variable(constant(0, F32, WIDE)) for _ in range(1 + count))
            for index in loop(len(candidates)):
                sums = self._sums(group, self._got(lines[index], own), moments)
                error = sums.least_error(where) if refit else sums.rr
                better = (error < least.value) | (index == 0)
                values = error, *(options[index, i] for i in range(arity)), *sums
                for variable, value in zip([least, *kept], values, strict=False):
                    variable.value = where(better, value, variable.value)
            for i, variable in enumerate(kept):
                out[i, own] = variable.value
        results = [out[i, self.each] for i in range(count)]
        return results[:arity], Sums(*results[arity:])

    def given(self, shared: Pointer) -> Line:
        """From float32 [places, 2]."""
        parts = ([shared.load(F32, 1, at=8 * place + at) for place in self.places] for at in (0, 4))
        return Line(*(concat([concat(part)] * self.groups) for part in parts))

    def packed(self, fields: Fields, line: Line) -> list[Value]:
        """The block's bytes."""
        lines, numbers = local(2, self.each.width), local(self.groups, self.format.group_size, WIDE, dtype=I16)
        self._put(lines, line)
        for group, own in self._groups():
            for j, number, _ in rounded(self.book, self.x[group], self.w[group], self._got(lines, own)):
                numbers[group, j, ALL] = number
        blank = np.zeros((1, normal_bytes(self.format)), np.uint8)
        flipped = denormalize(self.format, blank) if self.format.signed else blank
        parts = [[constant(bits, I16, WIDE)] for bits in flipped[0].tolist()]
        for name, moves in self.book.moves.items():
            if name == "q":
                values = [numbers[*divmod(j, self.format.group_size), ALL] for j in range(self.format.block_size)]
            else:
                whole = self.isa.to_half(fields[name]) if name in "dm" else maths.rounded(fields[name]).to(I16)
                values = whole.split(WIDE)
            for index, byte, shift, mask in moves.tolist():
                bits = values[index] & mask
                parts[byte].append(bits << shift - 16 if shift > 16 else bits >> 16 - shift)
        return [reduce(xor, part).to(I8) for part in parts]

    def store(self, out: Pointer, columns: list[Value]) -> None:
        """Writes each lane's values side by side, at its place."""
        dtype, size = columns[0].dtype, len(columns)
        source, count = local(size, WIDE, dtype=dtype), _SHUFFLE_BYTES // size_of(dtype)
        for j, column in enumerate(columns):
            source[j, ALL] = column
        for start in loop(0, size, count):
            first = minimum(start, size - count)  # the last piece overlaps the one before
            for i, pieces in enumerate(_transposed([source[first + j, ALL] for j in range(count)])):
                for place, piece in zip(self.places[i::count], pieces.split(count), strict=True):
                    out.array(dtype, 0, size)[place, Lanes(first, count)] = piece

    def _moments(self, group: Value) -> tuple[Value, Value]:
        """The sums of w, and of w * x."""
        total = Variable(constant(0, F32, WIDE))
        for j in loop(self.format.group_size):
            total.value = fma(self.x[group, j, ALL], self.w[group, j], total.value)
        return maths.total(self.w[group, Lanes(0, self.format.group_size)]), total.value

    def _sums(self, group: Value, line: Line, moments: tuple[Value, Value] | None) -> Sums:
        rr, rc, cc, codes = (Variable(constant(0, F32, WIDE)) for _ in range(4))
        for j, _, c in rounded(self.book, self.x[group], self.w[group], line):
            x, w = self.x[group, j, ALL], self.w[group, j]
            r = fma(-line.scale, c, x if line.offset is None else x - line.offset)
            for total, a, b in ((rr, r * w, r), (rc, r * w, c), (cc, c * w, c)):
                total.value = fma(a, b, total.value)
            if moments:
                codes.value += c * w
        if not moments:
            return Sums(rr.value, rc.value, cc.value)
        one, weights = moments  # a fifth sum in the loop would not fit AVX2's registers
        errors = weights - line.offset * one - line.scale * codes.value
        return Sums(rr.value, rc.value, cc.value, errors, codes.value, one)

    def _groups(self) -> Iterator[tuple[Value, Lanes]]:
        """A loop over the groups, with the lanes that each has in an `Each`."""
        return ((group, Lanes(group * WIDE)) for group in loop(self.groups))

    def _put(self, home: Array, line: Line) -> None:
        for i in range(1 + self.affine):
            home[i, self.each] = line[i]

    def _got(self, home: Array, lanes: Lanes) -> Line:
        return Line(*(home[i, lanes] for i in range(1 + self.affine)))


def _lanes(rows: Value) -> Iterator[list[Value]]:
    """A loop over 16 rows at a time. Lanes past the end repeat the last row."""
    return ([minimum(first + lane, rows - 1) for lane in range(WIDE)] for first in loop(0, rows, WIDE))


def _widened(isa: Isa, dtype: str, x: Value) -> Value:
    return x if dtype == "float32" else isa.from_half(x) if dtype == "float16" else (x.widen(I32) << 16).view(F32)


def _transposed(rows: list[Value]) -> list[Value]:
    """Transposes each square of as many lanes as there are rows. A round zips the first rows with the last."""
    count, half = len(rows), len(rows) // 2
    zipped = [lane - lane % count + lane % count // 2 + lane % 2 * WIDE for lane in range(WIDE)]
    for _ in range(half.bit_length()):
        pairs = map(concat, zip(rows[:half], rows[half:], strict=True))
        rows = [pair[[lane + offset for lane in zipped]] for pair in pairs for offset in (0, half)]
    return rows
