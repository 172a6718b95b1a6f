"""Finds the scales and codes that leave the least importance-weighted squared error, for any declared format.

1. Each group tries a range of scales, each judged after a least-squares refit, and keeps the best.
2. Where groups share a float16, it is set so that the largest of those scales just fits.
3. Each group tries the storable scales around its own, and the float16 is refitted to the outcome.

It is written with operators alone, so that the same lines run on tensors and compile into one kernel for the CPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product
from operator import add
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from nybble.backends.codebook import Codebook, codebook
from nybble.formats import Format, Grid
from nybble.formats.bits import Array

Each = Any  # a float32 for each group: a tensor, or a vector of the CPU's kernel language
Fields = dict[str, Each]  # s and t are whole numbers, and d and m are the values of their float16
Candidates = tuple[tuple[float, ...], ...]
Where = Callable[[Each, Each, Each], Each]

HALF_MAX = 65504.0
LEAST_SPREAD = 1e-4  # codes that vary less than this are the same but for rounding, and cannot tell scale from offset
ROUNDER = 1.5 * 2**23  # a float32 sum with this has no fraction
_SMALL_FLOATS = {"e8m0": (255, 1), "ue4m3": (127, 8)}  # how many are finite, and how many make an octave


class Search(Protocol):
    """A device's encoders. Threads may share one.

    The weights `x` [N, K] and their importance `w` [K] are tensors on the device, or NumPy arrays. All are float32,
    except that a NumPy `x` may also be float16, or bfloat16 as int16. `shared` fixes each block's d and m.
    """

    weights_at_once: int  # enough to repay a call, and few enough for its temporaries

    def encode(self, format: Format, x: Array, w: Array, shared: Array = None) -> npt.NDArray[np.uint8]:
        """The file's bytes [N, row bytes]. `shared` is [N, blocks, 2]."""

    def approximate(self, format: Format, x: Array, w: Array, shared: Array = None) -> Array:
        """What `encode` makes of the weights, when each row is a single group. `shared` is [N, 2]."""


class Line(NamedTuple):
    """weight = scale * code + offset, for each group; or the d and m behind them."""

    scale: Each
    offset: Each = None


class Sums(NamedTuple):
    """Importance-weighted sums over a group, of products of its codes c and its errors r = x - (scale * c + offset).

    Without an offset there are only the first three.
    """

    rr: Each
    rc: Each
    cc: Each
    r: Each = None
    c: Each = None
    one: Each = None

    def refitted(self, line: Line, where: Where) -> Line:
        """The line that leaves the least error with the same codes."""
        if self.one is None:
            return Line(line.scale + where(self.cc > 0, self.rc / self.cc, 0.0))
        inverse = where(self.one > 0, 1 / self.one, 0.0)
        spread, along = self.cc - self.c * inverse * self.c, self.rc - self.c * inverse * self.r
        step = where(spread > LEAST_SPREAD * self.cc, along / spread, 0.0)
        return Line(line.scale + step, line.offset + (self.r - self.c * step) * inverse)

    def least_error(self, where: Where) -> Each:
        """That of the refitted line."""
        step = self.refitted(Line(0.0, 0.0), where)
        return self.rr - step.scale * self.rc - (0.0 if self.one is None else step.offset * self.r)


class Encoder(ABC):
    """The search over some groups of weights, which a subclass holds."""

    def __init__(self, format: Format) -> None:
        self.format, self.book, self.affine = format, codebook(format), "m" in format.fields

    @abstractmethod
    def where(self, condition: Each, a: Each, b: Each) -> Each: ...

    @abstractmethod
    def to_half(self, values: Each) -> Each:
        """Rounded to float16."""

    @abstractmethod
    def take(self, table: tuple[float, ...], indices: Each) -> Each: ...

    @abstractmethod
    def over_blocks(self, values: Each, combine: Callable[[Each, Each], Each]) -> Each:
        """For each group, the combined values of its block."""

    @abstractmethod
    def extremes(self) -> tuple[Each, Each]:
        """Each group's least and greatest weight."""

    @abstractmethod
    def best(self, candidates: Candidates, line: Callable[..., Line], refit: bool) -> tuple[list[Each], Sums]:
        """The first candidate whose `line(*candidate)` leaves the least error, after a refit or not; and its sums."""

    def choose(self, shared: Line | None = None) -> tuple[Fields, Line]:
        """The fields other than the codes, and what they stand for."""
        if "d" not in self.format.fields:
            return self._choose_small_floats()
        ideal, factor = self._ideal(), self.format.scale.factor
        if not has_shared(self.format):
            own = self._halves(ideal._replace(scale=ideal.scale * (1 / factor)))
            return {"d": own.scale, "m": own.offset}, own._replace(scale=own.scale * factor)
        if shared is None:
            first = self._shared(ideal)
            s, t, sums = self._choose_levels(ideal, first)
            shared = self._refitted(first, s, t, sums)
        else:
            s, t, _ = self._choose_levels(ideal, shared)
        return {"d": shared.scale, "m": shared.offset, "s": s, "t": t}, self._line(shared, s, t)

    def _choose_small_floats(self) -> tuple[Fields, Line]:
        """Tries from a little below the scale that fits the largest weight to twice that."""
        count, octave = _SMALL_FLOATS[self.format.scale.coding]
        levels, (least, most) = tuple(self.format.scale.values[:count].tolist()), self.extremes()
        needed = self._greater(most, -least) * (1 / self.book.high)
        fitting = needed * 0
        for bit in reversed(range(count.bit_length())):  # a binary search
            fitting = self.where(self.take(levels, fitting + (2**bit - 1)) < needed, fitting + 2**bit, fitting)

        def s(step: Each) -> Each:
            return self._clamped(self._clamped(fitting, 0, count - 1) + step, 0, count - 1)

        steps = tuple((step,) for step in range(-1 - octave // 4, octave + 1))
        (step,), _ = self.best(steps, lambda step: Line(self.take(levels, s(step))), False)
        return {"s": s(step)}, Line(self.take(levels, s(step)))

    def _ideal(self) -> Line:
        """Each group's best scale and offset, were they stored exactly."""
        least, most = self.extremes()
        if "t" in self.format.fields:
            least = -self._greater(-least, 0.0)  # -m * t is never positive
        peak = self._larger(least, most) if _is_lopsided(self.book) else self._greater(most, -least)

        def line(*edges: Each) -> Line:
            if not self.affine:
                return Line(peak / edges[0])
            scale = (most - least) / (edges[1] - edges[0])
            return Line(scale, least - scale * edges[0])

        edges, sums = self.best(_edges(self.book), line, True)
        return sums.refitted(line(*edges), self.where)

    def _shared(self, ideal: Line) -> Line:
        levels = self.format.scale.values[: self._last_level + 1].tolist()
        d = self.over_blocks(ideal.scale, self._larger) / max(levels[0], levels[-1], key=abs)
        m = self._greater(self.over_blocks(-ideal.offset, self._greater), 0.0) / levels[-1] if self.affine else None
        return self._halves(Line(d, m))

    def _choose_levels(self, ideal: Line, shared: Line) -> tuple[Each, Each, Sums]:
        """s and t, from the nearest that can be stored and their neighbours."""
        rule, last = self.format.scale, self._last_level

        def nearest(wanted: Each, unit: Each, zero: float = 0) -> Each:
            return self._clamped(self.where(unit != 0, wanted / unit, 0.0) + zero, 0, last) + ROUNDER - ROUNDER

        middle = nearest(ideal.scale, shared.scale * rule.factor, rule.zero)

        def levels(*steps: Each) -> tuple[Each, Each]:
            s = self._clamped(middle + steps[0], 0, last)
            if not self.affine:
                return s, None
            # Whatever the scale, the middle of the range should stay where it was.
            offset = ideal.offset + (ideal.scale - shared.scale * s) * (self.book.high / 2)
            return s, self._clamped(nearest(-offset, shared.offset) + steps[1], 0, last)

        candidates = tuple(product((-1, 0, 1), repeat=1 + self.affine))
        steps, sums = self.best(candidates, lambda *steps: self._line(shared, *levels(*steps)), False)
        return *levels(*steps), sums

    def _refitted(self, shared: Line, s: Each, t: Each, sums: Sums) -> Line:
        """Over a block, weight = d * (level * code) + m * (-t): the same least squares as for a group."""
        a = self._level(s)
        products = [a * sums.rc, a * a * sums.cc]
        if self.affine:
            products += [-t * sums.r, -t * a * sums.c, t * t * sums.one]
        totals = Sums(None, *(self.over_blocks(values, add) for values in products))
        return self._halves(totals.refitted(shared, self.where))

    def _line(self, shared: Line, s: Each, t: Each) -> Line:
        return Line(self._level(s) * shared.scale, -shared.offset * t if self.affine else None)

    def _level(self, s: Each) -> Each:
        return (s - self.format.scale.zero) * self.format.scale.factor

    @property
    def _last_level(self) -> int:
        return (1 << int(self.format.fields["s"].shape[1])) - 1

    def _halves(self, line: Line) -> Line:
        return Line(*(self.to_half(self._clamped(part, -HALF_MAX, HALF_MAX)) for part in line[: 1 + self.affine]))

    def _clamped(self, values: Each, low: float, high: float) -> Each:
        return self._greater(self.where(values > high, high, values), low)

    def _greater(self, a: Each, b: Each) -> Each:
        return self.where(a < b, b, a)

    def _larger(self, a: Each, b: Each) -> Each:
        """In magnitude."""
        return self.where(self._greater(a, -a) > self._greater(b, -b), a, b)


def has_shared(format: Format) -> bool:
    """Whether a block's groups share a float16."""
    return "d" in format.fields and "s" in format.fields


def _is_lopsided(book: Codebook) -> bool:
    """Whether the sign of the scale matters."""
    return not isinstance(book.format.code, Grid) and book.low != -book.high


def _edges(book: Codebook) -> Candidates:
    """The codes at which to try a group's largest weight, or its least and its greatest.

    Finer steps lower the error by about 1%, and cost time in proportion.
    """
    codes = list(book.numbers)
    clipping = 1 if len(codes) <= 8 else 0  # with few codes, it pays to cut off the extremes
    if "m" in book.format.fields:
        beyond = (np.linspace(-0.6, 0.6, 4) + 0.2 * clipping).tolist()
        pairs = list(product(beyond, beyond))
        if not has_shared(book.format):  # ggml only rounds these, so speed counts; the corners gain under 1%
            pairs = [pair for pair in pairs if not set(pair) <= {beyond[0], beyond[-1]}]
        return tuple((-below, book.high + above) for below, above in pairs)
    if isinstance(book.format.code, Grid):
        # A flat group needs the lowest level: the only one that every grid has a whole vector of.
        edges = ([] if book.shift else [book.low]) + [codes[-1] + (codes[-1] - codes[-2]) * i / 2 for i in range(-1, 3)]
    elif len(codes) == 2:  # the codes are the signs, whatever the scale
        edges = [book.high]
    else:
        gaps = (np.linspace(-1.45, 0.95, 7) + 0.7 * clipping).tolist()
        ends = [(codes[-1], codes[-2]), (codes[0], codes[1])][: 1 + _is_lopsided(book)]
        if codes == [*range(-8, 8)]:  # here the shorter end would gain only 0.5%
            del ends[0]
        edges = [edge for end, inner in ends for gap in gaps if (edge := end + (end - inner) * gap) * end > 0]
    return tuple((edge,) for edge in edges)
