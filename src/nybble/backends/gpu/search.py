"""The encoders on a GPU: kernels for the steps that visit every weight. A program has a tile [groups, n]."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import codebook, encoder
from nybble.backends.codebook import Codebook
from nybble.backends.encoder import Line, Sums
from nybble.backends.gpu.target import Target, ceil_div
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.reference.search import ReferenceSearch
from nybble.formats import Format, Grid, Table
from nybble.formats.bits import Array

LEAST_SCALE, NEIGHBOURS = tl.constexpr(codebook.LEAST_SCALE), tl.constexpr(codebook.NEIGHBOURS)
LEAST_SPREAD, ROUNDER = tl.constexpr(encoder.LEAST_SPREAD), tl.constexpr(encoder.ROUNDER)

_TILE = 1024  # weights, so that each thread of four warps has one grid vector


class Book(NamedTuple):
    """A `Codebook` as a kernel argument. Formats that differ only in its tensors and numbers share their kernels."""

    low: Any
    high: Any
    first_number: Any
    codes: Any  # a table's codes, or a grid's levels, in rising order
    numbers: Any  # those that are stored for them
    vectors: Any
    neighbours: Any
    LEVELS: Any  # 0 for integers
    WIDTH: Any  # 0 without a grid
    SPAN: Any
    SHIFT: Any
    PARITY: Any


class GpuSearch(ReferenceSearch):
    """While one thread's kernels run, others copy their weights to pinned memory, or wait for their results."""

    def __init__(self, target: Target, download: Callable[[Tensor], Callable[[], Tensor]]) -> None:
        super().__init__(target.device)
        self.target, self.download, self._launching = target, download, threading.Lock()

    def encode(self, format: Format, x: Array, w: Array, shared: Array = None) -> npt.NDArray[np.uint8]:
        x, w = self.placed(x), self.placed(w)
        with self._launching:  # so that each kernel is compiled once, and there is one set of temporaries
            result = self.download(self.blocks(format, x, w, shared))
        return result().numpy()

    def placed(self, values: Array) -> Tensor:
        if isinstance(values, Tensor):
            return values
        dtype = getattr(torch, values.dtype.name)
        staged = torch.empty(values.shape, dtype=dtype, device="cpu", pin_memory=self.device.type != "cpu")
        np.copyto(staged.numpy(), values)
        return staged.to(self.device, non_blocking=True)

    def best_candidate(self, book: Codebook, x: Tensor, w: Tensor, lines: Line, refit: bool) -> tuple[Tensor, Sums]:
        choice, sums = x.new_empty(len(x), dtype=torch.int32), x.new_empty(3 if lines.offset is None else 6, len(x))
        self._launch(_best_candidate, book, x, w, lines, len(lines.scale), float(refit), choice, sums)
        return choice, Sums(*sums)

    def round_to_codes(self, book: Codebook, x: Tensor, w: Tensor, line: Line) -> tuple[Tensor, Tensor]:
        numbers, codes = torch.empty_like(x, dtype=torch.int32), torch.empty_like(x)
        self._launch(_round_to_codes, book, x, w, line, numbers, codes)
        return numbers, codes

    def _launch(self, kernel: Any, book: Codebook, x: Tensor, w: Tensor, line: Line, *rest: Any) -> None:
        scales, offsets = (None if part is None else part.contiguous() for part in line)
        groups, size = x.shape
        tile = _TILE // size
        self.target.launch(
            kernel, (ceil_div(groups, tile),),
            _argument(book, self.device), x, w, groups, len(w), scales, offsets, *rest, tile, size,
        )  # fmt: skip


@cache
def _argument(book: Codebook, device: torch.device) -> Book:
    code = book.format.code
    tables: list[Any] = [np.array([*book.numbers], "f4"), np.array([*book.numbers.values()], "i4"), [0], [0]]
    traits = [len(book.numbers) if isinstance(code, Grid | Table) else 0, 0, 0, 0, False]
    if isinstance(code, Grid):
        tables[2:] = book.vectors, book.neighbours
        traits[1:] = book.vectors.shape[1], book.span, book.shift, book.parity
    ends = map(float, (book.low, book.high, book.numbers[book.low]))
    return Book(*ends, *(torch.tensor(table, device=device) for table in tables), *map(tl.constexpr, traits))


@triton.jit(do_not_specialize=["groups", "period", "candidates"])
def _best_candidate(
    book: Book, weights: tl.tensor, importance: tl.tensor, groups: tl.tensor, period: tl.tensor, scales: tl.tensor,
    offsets: tl.tensor, candidates: tl.tensor, refit: tl.tensor, choices: tl.tensor, sums: tl.tensor,
    TILE: tl.constexpr, SIZE: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    group, x, w = _load(weights, importance, groups, period, TILE, SIZE)
    one, zero = tl.sum(w, 1), tl.zeros([TILE], tl.float32)
    least, choice = zero, tl.zeros([TILE], tl.int32)
    best_rr, best_rc, best_cc, best_r, best_c = zero, zero, zero, zero, zero
    for candidate in range(candidates):
        at = candidate * groups.to(tl.int64) + group
        scale, centred = tl.load(scales + at), x
        if offsets is not None:
            centred -= tl.load(offsets + at)[:, None]
        codes = _rounded(book, centred, w, scale)[1]
        errors = centred - scale[:, None] * codes
        rr, rc, cc = tl.sum(w * errors * errors, 1), tl.sum(w * errors * codes, 1), tl.sum(w * codes * codes, 1)
        r, c = zero, zero
        if offsets is not None:
            r, c = tl.sum(w * errors, 1), tl.sum(w * codes, 1)
        # As `Sums.least_error`.
        spread, along = cc - c / one * c, rc - c / one * r
        usable = spread > LEAST_SPREAD * cc
        error = rr - refit * (r / one * r + tl.where(usable, along, 0.0) / tl.where(usable, spread, 1.0) * along)
        better = (error < least) | (candidate == 0)
        least, choice = tl.where(better, error, least), tl.where(better, candidate, choice)
        best_rr, best_rc = tl.where(better, rr, best_rr), tl.where(better, rc, best_rc)
        best_cc, best_r = tl.where(better, cc, best_cc), tl.where(better, r, best_r)
        best_c = tl.where(better, c, best_c)
    tl.store(choices + group, choice)
    results = best_rr, best_rc, best_cc, best_r, best_c, one
    for i in tl.static_range(3 if offsets is None else 6):
        tl.store(sums + i * groups.to(tl.int64) + group, results[i])


@triton.jit(do_not_specialize=["groups", "period"])
def _round_to_codes(
    book: Book, weights: tl.tensor, importance: tl.tensor, groups: tl.tensor, period: tl.tensor, scales: tl.tensor,
    offsets: tl.tensor, numbers: tl.tensor, codes: tl.tensor, TILE: tl.constexpr, SIZE: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(PTX)
    group, x, w = _load(weights, importance, groups, period, TILE, SIZE)
    if offsets is not None:
        x -= tl.load(offsets + group)[:, None]
    number, code = _rounded(book, x, w, tl.load(scales + group))
    places = group[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(numbers + places, number)
    tl.store(codes + places, code)


@triton.jit
def _load(
    weights: tl.tensor, importance: tl.tensor, groups: tl.tensor, period: tl.tensor, TILE: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Rows past the end repeat the last group."""
    group = tl.minimum(tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), groups - 1)
    x = tl.load(weights + group[:, None] * SIZE + tl.arange(0, SIZE))
    return group, x, tl.load(importance + group[:, None] % period * SIZE + tl.arange(0, SIZE))


@triton.jit
def _rounded(book: Book, x: tl.tensor, w: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The stored numbers, and the codes that they stand for."""
    usable = tl.abs(scale) > LEAST_SCALE
    targets = x * tl.where(usable, 1 / tl.where(usable, scale, 1.0), 0.0)[:, None]
    if book.WIDTH > 0:
        SPANS: tl.constexpr = (x.numel // book.SPAN, book.SPAN)
        numbers, codes = _round_to_grid(book, tl.reshape(targets, SPANS), tl.reshape(w, SPANS))
        numbers, codes = tl.reshape(numbers, x.shape), tl.reshape(codes, x.shape)
    elif book.LEVELS > 0:
        rank, codes = _nearest_level(book, targets)
        numbers = tl.load(book.numbers + rank)
    else:
        steps = tl.minimum(tl.maximum(targets, book.low), book.high) - book.low + ROUNDER - ROUNDER
        numbers, codes = (steps + book.first_number).to(tl.int32), steps + book.low
    return numbers, codes


@triton.jit
def _nearest_level(book: Book, targets: tl.tensor) -> tl.tuple:
    """Its rank, and its value."""
    below = tl.load(book.codes)
    rank, code = tl.zeros(targets.shape, tl.int32), tl.zeros(targets.shape, tl.float32) + below
    for level in tl.static_range(1, book.LEVELS):
        above = tl.load(book.codes + level)
        passed = targets > (below + above) * 0.5
        rank, code, below = tl.where(passed, level, rank), tl.where(passed, above, code), above
    return rank, code


@triton.jit
def _round_to_grid(book: Book, targets: tl.tensor, w: tl.tensor) -> tl.tuple:
    """For spans [count, SPAN]."""
    if book.SHIFT != 0:
        clear, codes = _nearest_vectors(book, targets, w)
        other, shifted = _nearest_vectors(book, targets - book.SHIFT, w)
        shifted += book.SHIFT
        near, far = targets - shifted, targets - codes
        sign = (tl.sum(w * (near * near - far * far), 1) < 0)[:, None]
        numbers, codes = tl.where(sign, 2 * other + 1, 2 * clear), tl.where(sign, shifted, codes)
    else:
        signs = (targets < 0).to(tl.int32)
        if book.PARITY:  # if a sign has to be wrong, it is the one that costs least
            sizes = tl.abs(targets)
            cheapest = tl.argmin(w * sizes * (tl.maximum(sizes, 2 * book.low) + 2 * book.low), 1)
            signs ^= tl.where(cheapest[:, None] == tl.arange(0, book.SPAN), tl.sum(signs, 1)[:, None] & 1, 0)
        indices, codes = _nearest_vectors(book, tl.where(signs == 1, -targets, targets), w)
        numbers, codes = 2 * indices + signs, tl.where(signs == 1, -codes, codes)
    return numbers, codes


@triton.jit
def _nearest_vectors(book: Book, spans: tl.tensor, importance: tl.tensor) -> tl.tuple:
    """Each weight's vector and code, from among the neighbours of its cell."""
    COUNT: tl.constexpr = spans.numel // book.WIDTH
    targets, w = tl.reshape(spans, (COUNT, book.WIDTH)), tl.reshape(importance, (COUNT, book.WIDTH))
    place = tl.arange(0, book.WIDTH)
    digits = _nearest_level(book, targets)[0]
    for later in tl.static_range(1, book.WIDTH):
        digits *= tl.where(place < later, book.LEVELS, 1)
    neighbours = book.neighbours + tl.sum(digits, 1) * NEIGHBOURS
    least, best = tl.full([COUNT], float("inf"), tl.float32), tl.zeros([COUNT], tl.int32)
    for rank in range(NEIGHBOURS):
        index = tl.load(neighbours + rank).to(tl.int32)
        gap = tl.load(book.vectors + index[:, None] * book.WIDTH + place).to(tl.float32) - targets
        distance = tl.sum(w * gap * gap, 1)
        best, least = tl.where((distance < least) | (rank == 0), index, best), tl.minimum(distance, least)
    codes = tl.load(book.vectors + best[:, None] * book.WIDTH + place).to(tl.float32)
    return tl.reshape(tl.broadcast_to(best[:, None], codes.shape), spans.shape), tl.reshape(codes, spans.shape)
