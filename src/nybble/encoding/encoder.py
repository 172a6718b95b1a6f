"""Finds the scales and codes that leave the least importance-weighted squared error, for any declared format.

1. Each group tries a range of scales, each judged after a least-squares refit, and keeps the best.
2. Where groups share a float16, it is set so that the largest of those scales just fits.
3. Each group tries the storable scales around its own, and the float16 is refitted to the outcome.
"""

from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nybble.backends import Backend
from nybble.backends.codebook import Codebook, Sums
from nybble.backends.reference import ReferenceBackend
from nybble.backends.reference import search as reference_search
from nybble.formats import Format, Grid

Fields = dict[str, Tensor]  # whole numbers, in an order that `reshape(blocks, -1)` turns into the format's fields

_HALF_MAX = torch.finfo(torch.float16).max
_SMALL_FLOATS = {"e8m0": (255, 1), "ue4m3": (127, 8)}  # how many are finite, and how many make an octave
_codebook = cache(Codebook)


class Line(NamedTuple):
    """weight = scale * code + offset, for each group; or the d and m behind them."""

    scale: Tensor
    offset: Tensor | None


class Encoder:
    """Works on groups `x` [G, n] with importance `w` [P, n], of which group g uses row g % P."""

    def __init__(self, format: Format, backend: Backend) -> None:
        self.format, self.book, self.kernels = format, _codebook(format), _kernels(backend)
        self.groups = format.block_size // format.group_size
        self.affine = "m" in format.fields
        self.two_level = "d" in format.fields and "s" in format.fields
        self.edges = torch.tensor(_edges(self.book), dtype=torch.float32, device=backend.device)[:, :, None]

    def encode(self, x: Tensor, w: Tensor) -> Fields:
        """The fields of whole blocks."""
        if not self.two_level:
            fields, line = self.choose(x, w)
            return fields | self.round(x, w, line)[0]
        ideal = self.ideal(x, w)
        shared = self.shared(ideal)
        fields, sums = self._choose_levels(x, w, ideal, self._each_group(shared))
        shared = self._refit(shared, fields, sums)
        line = self._line(self._each_group(shared), fields["s"], fields.get("t"))
        return fields | half_fields(shared) | self.round(x, w, line)[0]

    def choose(self, x: Tensor, w: Tensor, shared: Line | None = None) -> tuple[Fields, Line]:
        """Each group's own fields, and what they stand for. A two-level format needs each group's d and m."""
        if shared is not None:
            fields = self._choose_levels(x, w, self.ideal(x, w), shared)[0]
            return fields, self._line(shared, fields["s"], fields.get("t"))
        if "d" in self.format.fields:
            scale, offset = self.ideal(x, w)
            d = Line(_half(scale / self.format.scale.factor), None if offset is None else _half(offset))
            return half_fields(d), Line(d.scale * self.format.scale.factor, d.offset)
        # The scale is a small float. Try from a little below the one that fits the largest weight to twice that.
        count, octave = _SMALL_FLOATS[self.format.scale.coding]
        levels, (least, most) = x.new_tensor(self.format.scale.values[:count]), self.kernels.extremes(x)
        fitting = torch.bucketize(most.maximum(-least) / self.book.high, levels)
        s = _around(fitting, range(-1 - octave // 4, octave + 1), count)
        s = _taken(s, self.kernels.best_candidate(self.book, x, w, levels[s], None, False)[0])
        return {"s": s}, Line(levels[s], None)

    def ideal(self, x: Tensor, w: Tensor) -> Line:
        """Each group's best scale and offset, were they stored exactly."""
        least, most = self.kernels.extremes(x)
        if self.affine:
            least = least.clamp(max=0) if self.two_level else least  # -m * t is never positive
            scales = (most - least) / (self.edges[1] - self.edges[0])
            line = Line(scales, least.addcmul(self.edges[0], scales, value=-1))
        else:
            peak = _larger(least, most) if _is_lopsided(self.book) else most.maximum(-least)
            line = Line(peak / self.edges[0], None)
        choice, sums = self.kernels.best_candidate(self.book, x, w, *line, True)
        scale_step, offset_step = sums.step(self.affine)
        offset = None if line.offset is None else _taken(line.offset, choice) + offset_step
        return Line(_taken(line.scale, choice) + scale_step, offset)

    def shared(self, ideal: Line) -> Line:
        """Each block's d and m."""
        levels, scales = self.format.scale.values[: self._level_count], ideal.scale.view(-1, self.groups)
        d = _half(_larger(scales.amin(1), scales.amax(1)) / float(max(levels[0], levels[-1], key=abs)))
        if ideal.offset is None:
            return Line(d, None)
        return Line(d, _half(-ideal.offset.view(-1, self.groups).amin(1).clamp(max=0) / float(levels[-1])))

    def round(self, x: Tensor, w: Tensor, line: Line) -> tuple[Fields, Tensor]:
        """The fields that hold the codes, and the codes."""
        numbers, codes = self.kernels.round_to_codes(self.book, x, w, *line)
        if not isinstance(self.format.code, Grid):
            return {"q": numbers}, codes
        signs = numbers.view(len(x), -1, self.book.span)[:, :, : 1 if self.book.shift else 8 - self.book.parity] & 1
        return {"q": numbers[:, :: self.book.vectors.shape[1]] >> 1, "sign": signs.flatten(1)}, codes

    def pack(self, fields: Fields) -> Tensor:
        """uint8 [blocks, block bytes], on the CPU."""
        shaped = {name: fields[name].reshape(-1, len(bits)).int() for name, bits in self.format.fields.items()}
        blocks: Tensor = self.kernels.pack_blocks(self.format, shaped)
        return blocks

    def _choose_levels(self, x: Tensor, w: Tensor, ideal: Line, shared: Line) -> tuple[Fields, Sums]:
        rule, t = self.format.scale, None
        s = self._near(ideal.scale / (shared.scale * rule.factor) + rule.zero)
        if ideal.offset is not None and shared.offset is not None:
            # Whatever the scale, the middle of the range should stay where it was.
            offsets = ideal.offset + (ideal.scale - shared.scale * s) * (self.book.high / 2)
            s, t = s.repeat(3, 1), self._near(-offsets / shared.offset).flatten(0, 1)
        choice, sums = self.kernels.best_candidate(self.book, x, w, *self._line(shared, s, t), False)
        return {name: _taken(values, choice) for name, values in (("s", s), ("t", t)) if values is not None}, sums

    def _refit(self, shared: Line, fields: Fields, sums: Sums) -> Line:
        """Over a block, weight = d * (level * code) + m * (-t): the same least squares as for a group."""
        a = self._level(fields["s"])
        b = -fields["t"] if self.affine else torch.zeros_like(a)
        products = sums.rr, a * sums.rc, a * a * sums.cc, b * sums.r, a * b * sums.c, b * b * sums.one
        d_step, m_step = Sums(*torch.stack(products).view(len(products), -1, self.groups).sum(2)).step(self.affine)
        return Line(_half(shared.scale + d_step), None if shared.offset is None else _half(shared.offset + m_step))

    def _each_group(self, shared: Line) -> Line:
        offset = None if shared.offset is None else shared.offset.repeat_interleave(self.groups)
        return Line(shared.scale.repeat_interleave(self.groups), offset)

    def _line(self, shared: Line, s: Tensor, t: Tensor | None) -> Line:
        return Line(
            self._level(s).mul_(shared.scale), None if t is None or shared.offset is None else -shared.offset * t
        )

    def _level(self, s: Tensor) -> Tensor:
        return (s - self.format.scale.zero).mul_(self.format.scale.factor)

    @property
    def _level_count(self) -> int:
        return 1 << int(self.format.fields["s"].shape[1])

    def _near(self, ideal: Tensor) -> Tensor:
        """[...] -> [3, ...]: the nearest s or t that can be stored, and its neighbours."""
        return _around(ideal.nan_to_num_().round_(), range(-1, 2), self._level_count)


def half_fields(line: Line) -> Fields:
    pairs = zip("dm", line, strict=True)
    return {name: values.half().view(torch.int16) for name, values in pairs if values is not None}


def _kernels(backend: Backend) -> ModuleType:
    if backend.device.type != "cpu" or isinstance(backend, ReferenceBackend):
        return reference_search
    from nybble.backends.cpu import search

    return search


def _is_lopsided(book: Codebook) -> bool:
    """Whether the sign of the scale matters."""
    return not isinstance(book.format.code, Grid) and book.low != -book.high


def _edges(book: Codebook) -> list[list[float]]:
    """[1 or 2, candidates]: the codes at which to try a group's largest weight, or its least and its greatest.

    Finer steps lower the error by about 1%, and cost time in proportion.
    """
    codes = list(book.numbers)
    clipping = 1 if len(codes) <= 8 else 0  # with few codes, it pays to cut off the extremes
    if "m" in book.format.fields:
        beyond = np.linspace(-0.6, 0.6, 4) + 0.2 * clipping
        return [np.repeat(-beyond, 4).tolist(), np.tile(book.high + beyond, 4).tolist()]
    if isinstance(book.format.code, Grid):
        # A flat group needs the lowest level: the only one that every grid has a whole vector of.
        flat = [] if book.shift else [book.low]
        return [[*flat, *(codes[-1] + (codes[-1] - codes[-2]) * np.linspace(-0.5, 1, 4))]]
    gaps = np.linspace(-1.5, 0.9, 7) + 0.7 * clipping
    ends = [(codes[-1], codes[-2]), (codes[0], codes[1])][: 1 + _is_lopsided(book)]
    return [[edge for end, inner in ends for edge in end + (end - inner) * gaps if edge * end > 0]]


def _around(numbers: Tensor, steps: range, count: int) -> Tensor:
    """[...] -> [steps, ...], all from 0 to below `count`."""
    return (numbers.clamp_(0, count - 1) + numbers.new_tensor(steps).view(-1, *[1] * numbers.ndim)).clamp_(0, count - 1)


def _larger(least: Tensor, most: Tensor) -> Tensor:
    return most.maximum(-least).copysign(most + least)


def _taken(candidates: Tensor, choice: Tensor) -> Tensor:
    return candidates.gather(0, choice[None])[0]


def _half(values: Tensor) -> Tensor:
    return values.clamp(-_HALF_MAX, _HALF_MAX).half().float()
