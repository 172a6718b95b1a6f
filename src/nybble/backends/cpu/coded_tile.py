"""A tile of attention over quantised pages.

Queries and softmax weights are rounded to int16, which loses nothing beside the pages' own rounding. One instruction
then multiplies twice as many numbers as in float32, and that more than pays for decoding.
"""

from math import gcd

from nybble.backends.cpu import maths
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, Variable, local, loop, when
from nybble.backends.cpu.pages import Page, in_int16_range
from nybble.backends.cpu.softmax import Tile
from nybble.backends.cpu.values import F32, I16, I32, Value, concat, constant, fma, vector, where
from nybble.backends.records import PAGE
from nybble.formats.layout import UNIT

_UNROLLED = 4  # pairs
_ALL_SLOTS = Lanes(0, PAGE)


class CodedTile(Tile):
    def _score(self, keys: Page, following: Pointer, start: Value, stop: Value) -> None:
        assert keys.scales is not None
        width, strips = self.pages.width, gcd(self.strips, PAGE // WIDE)
        queries = [self.rows.queries[self.first + member] for member in self.members]
        for slot in loop(start - start % (WIDE * strips), stop, WIDE * strips):
            slots = Lanes(slot, WIDE * strips)
            for member in self.members:
                self.weights[member, slots] = 0
            for first in loop(0, width, UNIT):
                self._prefetch(following, (slot // slots.width * width + first) // UNIT, UNIT * strips)
                places = [keys.numbers[slot // WIDE + strip] for strip in range(strips)]
                sums = self._products(places, [query.pointer for query in queries], first // 2, (first + UNIT) // 2)
                for member, total in enumerate(sums):
                    scores = self.weights[member]
                    scores[slots] = fma(total, keys.scales[first // UNIT, slots], scores[slots])
            for member, query in enumerate(queries):
                self.weights[member, slots] *= query[width // 2]

    def _mix(self, values: Page, following: Pointer, start: Value, stop: Value) -> None:
        assert values.scales is not None and values.peaks is not None
        strips, slots, count = gcd(self.strips, UNIT // WIDE), vector(range(PAGE), I32), len(self.members)
        codes, scales = local(count, PAGE, dtype=I16), local(count)
        for member in loop(count):
            (low, high), weights = self._visible(member), self.weights[member]
            weights[_ALL_SLOTS] *= values.peaks[_ALL_SLOTS]
            with when(high - low < PAGE):
                weights[_ALL_SLOTS] = self.isa.settled(where((slots >= low) & (slots < high), weights[_ALL_SLOTS], 0))
            weights[_ALL_SLOTS], scales[member] = in_int16_range(weights[_ALL_SLOTS])
        for unit in loop(self.pages.width // UNIT):
            for member in loop(count):
                steps = self.weights[member, _ALL_SLOTS] * values.scales[unit, _ALL_SLOTS]
                codes[member, _ALL_SLOTS] = maths.rounded(steps).to(I16)
            for first in loop(unit * UNIT, (unit + 1) * UNIT, WIDE * strips):
                self._prefetch(following, first // (WIDE * strips), PAGE * strips)
                places = [values.numbers[first // WIDE + strip] for strip in range(strips)]
                factors = [codes[member].pointer for member in self.members]
                sums = self._products(places, factors, start // (2 * _UNROLLED) * _UNROLLED, (stop + 1) // 2)
                for row, total in enumerate(sums):
                    at = self.first + row, Lanes(first, WIDE * strips)
                    self.rows.outputs[at] = fma(total, scales[row], self.rows.outputs[at] * self.decays[row])

    def _products(self, strips: list[Array], factors: list[Pointer], start: Value, stop: Value) -> list[Value]:
        """For each row's int16 factors: the sums, over a range of pairs, with the strips' levels [pairs, 16 * 2]."""
        sums = [Variable(constant(0, I32, WIDE * len(strips))) for _ in factors]
        for near in loop(start, stop, _UNROLLED):
            for step in range(_UNROLLED):
                levels = concat([strip[near][Lanes(step * 2 * WIDE, 2 * WIDE)].to(I16) for strip in strips])
                for row, total in zip(factors, sums, strict=True):
                    total.value = self.isa.dot_pair(total.value, levels, (row + 4 * near).load(I32, at=4 * step))
        return [total.value.to(F32) for total in sums]
