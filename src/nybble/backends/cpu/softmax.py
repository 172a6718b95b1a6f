"""The running softmaxes of some rows of attention, and how a page advances them."""

from math import gcd, inf

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, Record, Variable, local, loop, when
from nybble.backends.cpu.pages import FloatPages, Page
from nybble.backends.cpu.values import F32, I32, Int, Value, clamp, concat, constant, fma, maximum, vector, where
from nybble.backends.records import PAGE

MOST_ROWS = 48  # in a task: their queries and outputs stay in the cache, beside a page
_UNROLLED = 8
_ALL_SLOTS = Lanes(0, PAGE)


class Rows:
    """Queries at rising positions, each with its largest score so far and the sums that are relative to it."""

    def __init__(self, width: int) -> None:
        self.queries, self.positions = local(MOST_ROWS, width), local(MOST_ROWS, dtype=I32)
        self.largest, self.totals, self.outputs = local(MOST_ROWS), local(MOST_ROWS, WIDE), local(MOST_ROWS, width)


class Tile:
    """Some rows at one page. A slot that a row cannot see may hold anything, so it is left out, not given weight 0."""

    def __init__(self, isa: Isa, work: Record, rows: Rows, first: Value, page_start: Value) -> None:
        self.isa, self.window, self.rows, self.first, self.page_start = isa, work.window, rows, first, page_start
        self.pages: FloatPages = work.pages
        self.members = range(work.tile)
        self.strips = 1 << (isa.tile // work.tile).bit_length() - 1  # fewer rows leave registers for more columns
        self.weights, self.decays = local(work.tile, PAGE), local(work.tile)

    def visit(self, page: list[Page], following: list[Pointer]) -> None:
        """Meanwhile the following keys and values come from memory."""
        (start, _), (_, stop) = self._visible(0), self._visible(self.members[-1])
        with when(start < stop):
            self._score(page[0], following[0], start, stop)
            self._weigh()
            self._mix(page[1], following[1], start, stop)

    def _visible(self, member: Int) -> tuple[Value, Value]:
        """The range of slots that a row sees."""
        stop = self.rows.positions[self.first + member] + 1 - self.page_start
        return clamp(stop - self.window, 0, PAGE), clamp(stop, 0, PAGE)

    def _prefetch(self, page: Pointer, step: Value, vectors: int) -> None:
        """The part of a page that matches a step through this one, if each takes that many vectors."""
        size = -(-self.pages.page_bytes * vectors * WIDE // (PAGE * self.pages.width))
        (page + step * size).prefetch(size)

    def _score(self, keys: Page, following: Pointer, start: Value, stop: Value) -> None:
        width, strips = self.pages.width, gcd(self.strips, PAGE // WIDE)
        queries = self.rows.queries[self.first].pointer
        for slot in loop(start - start % (WIDE * strips), stop, WIDE * strips):
            slots = Lanes(slot, WIDE * strips)
            sums = [Variable(constant(0, F32, slots.width)) for _ in self.members]
            for near in loop(0, width, _UNROLLED):
                self._prefetch(following, (slot // slots.width * width + near) // _UNROLLED, _UNROLLED * strips)
                places = [keys.numbers[slot // WIDE + strip, near] for strip in range(strips)]
                for step in range(_UNROLLED):
                    key = concat([self.pages.widened(place[Lanes(step * WIDE)]) for place in places])
                    for member, total in enumerate(sums):
                        query = (queries + 4 * near).load(F32, at=4 * (member * width + step))
                        total.value = self.isa.settled(fma(key, query, total.value))
            for member, total in enumerate(sums):
                self.weights[member, slots] = total.value

    def _weigh(self) -> None:
        """Turns scores into weights, relative to the largest score so far."""
        rows, slots = self.rows, vector(range(PAGE), I32)
        for member in loop(len(self.members)):
            row, (start, stop), scores = self.first + member, self._visible(member), self.weights[member]
            with when(stop - start < PAGE):
                seen = (slots >= start) & (slots < stop)
                scores[_ALL_SLOTS] = self.isa.settled(where(seen, scores[_ALL_SLOTS], -inf))
            before = rows.largest[row]
            rows.largest[row] = largest = maximum(before, maths.fold(scores[_ALL_SLOTS], maximum)[0])
            self.decays[member] = maths.exp(before - largest)
        for member in loop(len(self.members)):
            row, scores = self.first + member, self.weights[member]
            total = rows.totals[row, Lanes()] * self.decays[member]
            for part in map(Lanes, range(0, PAGE, WIDE)):
                scores[part] = weights = maths.exp(scores[part] - rows.largest[row])
                total += weights
            rows.totals[row, Lanes()] = total

    def _mix(self, values: Page, following: Pointer, start: Value, stop: Value) -> None:
        width, ranges = self.pages.width, [self._visible(member) for member in self.members]
        strips = gcd(self.strips, width // WIDE)
        common = where(ranges[-1][0] > start, start, maximum(ranges[0][1], start))  # all rows see from start to here
        for first in loop(0, width, WIDE * strips):
            outputs = [(self.first + member, Lanes(first, WIDE * strips)) for member in self.members]
            sums = [Variable(self.rows.outputs[at] * self.decays[member]) for member, at in enumerate(outputs)]
            places = [values.numbers[first // WIDE + strip] for strip in range(strips)]

            def add(slot: Value, ragged: bool, sums: list[Variable] = sums, places: list[Array] = places) -> None:
                value = concat([self.pages.widened(place[slot, Lanes()]) for place in places])
                for member, (total, (low, high)) in enumerate(zip(sums, ranges, strict=True)):
                    more = self.isa.settled(fma(value, self.weights[member, slot], total.value))
                    total.value = where((slot >= low) & (slot < high), more, total.value) if ragged else more

            whole = common - (common - start) % 4
            for slot in loop(start, whole, 4):
                self._prefetch(following, (first // (WIDE * strips) * PAGE + slot) // 4, 4 * strips)
                for step in range(4):
                    add(slot + step, ragged=False)
            for slot in loop(whole, stop):
                add(slot, ragged=True)
            for at, total in zip(outputs, sums, strict=True):
                self.rows.outputs[at] = total.value
