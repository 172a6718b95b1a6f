"""Attention over the paged cache.

A row is one query head of one token. Its softmax advances a page at a time, and pages start at fixed positions, so a
row's arithmetic is the same in a prompt, in a batch and alone. Rows that share a KV head go through a page together.
"""

from math import gcd, inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, Record, Variable, local, loop, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.pages import FloatPages, pages_of
from nybble.backends.cpu.runtime import empty, run
from nybble.backends.cpu.values import (
    F32,
    I32,
    Value,
    clamp,
    concat,
    constant,
    external,
    fma,
    maximum,
    minimum,
    vector,
    where,
)
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache

_MOST_ROWS = 32  # in a task: their queries and sums stay in the first-level cache, beside a page
_NO_SCORE = -1e30  # finite, so that a page that a row cannot see leaves it as it was


def allocate_cache(isa: Isa, pages: int, heads: int, head_size: int, type: CacheType) -> KVCache:
    shape = pages, heads, pages_of(isa, type, head_size).page_bytes
    return KVCache(type, tuple(torch.empty(shape, dtype=torch.uint8, device="cpu") for _ in "kv"))


def rotations(isa: Isa, positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    out = empty(len(positions), 2, len(frequencies))
    run(isa, [Launch(isa, _rotations, len(positions), positions, frequencies, float(magnitude), out)])
    return out


def _rotations(isa: Isa, token: Value, positions: Array, frequencies: Array, magnitude: Value, out: Array) -> None:
    for pair in loop(frequencies.shape[0]):
        angle = positions[token].to(F32) * frequencies[pair]
        for index, function in enumerate(("cosf", "sinf")):
            out[token, index, pair] = external(function, F32, angle) * magnitude


def attention(
    isa: Isa,
    heads: tuple[Tensor, Tensor, Tensor],
    spec: Attention,
    cache: KVCache,
    batch: Batch,
    rotations: Tensor | None,
    gate: Tensor | None,
    append: bool,
) -> Tensor:
    (tokens, query_heads, size), kv_heads, sequences = heads[0].shape, heads[1].shape[1], len(batch.starts) - 1
    pages, tensors = pages_of(isa, cache.type, size), list(cache.tensors)
    queries, out = empty(tokens, query_heads, pages.width), empty(tokens, query_heads, size)

    norms, pairs = [spec.q_norm, spec.k_norm, spec.v_norm], 0 if rotations is None else rotations.shape[2]
    rope = _Rope(rotations, Fixed(pairs), spec.rotate_halves) if pairs else None
    arguments = list(heads), norms, rope, float(spec.scale), queries, tensors if append else None, batch, Fixed(pages)
    prepare = Launch(isa, _prepare, tokens * kv_heads, *arguments)

    rows = max(1, batch.longest) * (query_heads // kv_heads)
    tile = min(isa.tile, rows)
    tiles = -(-rows // tile)
    share = tile * max(1, min(_MOST_ROWS // tile, tiles, tiles * kv_heads * sequences // torch.get_num_threads()))
    work = _Work(Fixed(pages), Fixed(tile), share, -(-rows // share), spec.window or 2**31, spec.sinks, gate)
    attend = Launch(isa, _attend, kv_heads * work.shares * sequences, queries, tensors, batch, work, out)
    run(isa, [prepare], [attend])
    return out.flatten(1)


class _Rope(NamedTuple):
    rotations: Tensor | None
    pairs: Fixed
    halves: bool


class _Work(NamedTuple):
    pages: Fixed
    tile: Fixed  # rows in registers
    share: int  # rows in a task
    shares: int  # tasks for a KV head of the longest sequence
    window: int
    sinks: Tensor | None
    gate: Tensor | None


def _prepare(
    isa: Isa,
    task: Value,
    heads: list[Array],
    norms: list[Record],
    rope: Record,
    scale: Value,
    queries: Array,
    cache: list[Array] | None,
    batch: Record,
    pages: FloatPages,
) -> None:
    """For one token and KV head: brings the queries into the cache's basis, and appends the key and the value."""
    kv_heads = heads[1].shape[1]
    token, kv_head, group = task // kv_heads, task % kv_heads, queries.shape[1] // kv_heads

    def prepared(kind: int, head: Value) -> Value:
        x = maths.normalized(heads[kind][token, head, Lanes(0, pages.size)], norms[kind])
        return pages.rotated(x if rope is None or kind == 2 else _rotate(x, rope, token)).resized(pages.width)

    whole = Lanes(0, pages.width)
    for head in loop(kv_head * group, (kv_head + 1) * group):
        queries[token, head, whole] = prepared(0, head) * scale
    if cache is not None:
        position, new = batch.positions[token], local(pages.width)
        page = batch.pages[batch.owners[token], position // PAGE]
        for kind, write in enumerate((pages.write_key, pages.write_value)):
            new[whole] = prepared(1 + kind, kv_head)
            write(cache[kind][page, kv_head].pointer, position % PAGE, new)


def _rotate(x: Value, rope: Record, token: Value) -> Value:
    pairs = rope.pairs
    cos, sin = (rope.rotations[token, index, Lanes(0, pairs)] for index in range(2))
    first, second = (x[:pairs], x[pairs : 2 * pairs]) if rope.halves else (x[: 2 * pairs : 2], x[1 : 2 * pairs : 2])
    turned = concat([first * cos - second * sin, first * sin + second * cos])
    if not rope.halves:
        turned = turned[[lane // 2 + lane % 2 * pairs for lane in range(2 * pairs)]]
    return concat([turned, x[2 * pairs :]]) if 2 * pairs < x.lanes else turned


class _Rows:
    """A task's rows, and the state of their softmaxes."""

    def __init__(self, width: int) -> None:
        self.queries, self.outputs = local(_MOST_ROWS, width), local(_MOST_ROWS, width)
        self.largest, self.totals = local(_MOST_ROWS), local(_MOST_ROWS, WIDE)
        self.positions = local(_MOST_ROWS, dtype=I32)


def _attend(isa: Isa, task: Value, queries: Array, cache: list[Array], batch: Record, work: Record, out: Array) -> None:
    pages, sequences, group = work.pages, batch.starts.shape[0] - 1, queries.shape[1] // cache[0].shape[1]
    # Sequences vary fastest, so that a run of tasks holds its part of a long prompt and no more.
    sequence, share, kv_head = task % sequences, task // sequences % work.shares, task // sequences // work.shares
    start, first = batch.starts[sequence], share * work.share
    count = minimum((batch.starts[sequence + 1] - start) * group - first, work.share)
    rows, whole = _Rows(pages.width), Lanes(0, pages.width)

    def place(row: Value) -> tuple[Value, Value]:
        return start + (first + row) // group, kv_head * group + (first + row) % group

    with when(count > 0):
        for row in loop((count + work.tile - 1) // work.tile * work.tile):
            token, head = place(minimum(row, count - 1))  # the last tile is filled with copies
            rows.queries[row, whole], rows.positions[row] = queries[token, head, whole], batch.positions[token]
            rows.outputs[row, whole] = 0
            rows.largest[row] = _NO_SCORE if work.sinks is None else maximum(work.sinks[head], _NO_SCORE)
            rows.totals[row, Lanes()] = 0 if work.sinks is None else 1 / WIDE

        last = rows.positions[count - 1] // PAGE
        for index in loop(maximum(rows.positions[0] - work.window + 1, 0) // PAGE, last + 1):
            page, following = (batch.pages[sequence, at] for at in (index, minimum(index + 1, last)))
            here, ahead = ([tensor[at, kv_head].pointer for tensor in cache] for at in (page, following))
            for row in loop(0, count, work.tile):
                _Tile(isa, work, rows, row, index * PAGE).visit(here, ahead)

        for row in loop(count):
            (token, head), head_lanes = place(row), Lanes(0, pages.size)
            y = pages.rotated(rows.outputs[row, head_lanes] * (1 / maths.total(rows.totals[row, Lanes()])))
            out[token, head, head_lanes] = (
                y if work.gate is None else y * maths.sigmoid(work.gate[token, head, head_lanes])
            )


class _Tile:
    """Some rows at one page. A slot that a row cannot see may hold anything, so it is left out, not given weight 0."""

    def __init__(self, isa: Isa, work: Record, rows: _Rows, first: Value, page_start: Value) -> None:
        self.work, self.rows, self.first, self.page_start = work, rows, first, page_start
        self.pages: FloatPages = work.pages
        self.members = range(work.tile)
        self.strips = 1 << (isa.tile // work.tile).bit_length() - 1  # fewer rows leave registers for more columns
        self.weights, self.decays = local(work.tile, PAGE), local(work.tile)

    def visit(self, page: list[Pointer], following: list[Pointer]) -> None:
        (start, _), (_, stop) = self._visible(0), self._visible(self.members[-1])
        with when(start < stop):
            self._score(page[0], following[0], start, stop)
            self._weigh()
            self._mix(page[1], following[1], start, stop)

    def _visible(self, member: Any) -> tuple[Value, Value]:
        """The range of slots that a row sees."""
        stop = self.rows.positions[self.first + member] + 1 - self.page_start
        return clamp(stop - self.work.window, 0, PAGE), clamp(stop, 0, PAGE)

    def _score(self, page: Pointer, following: Pointer, start: Value, stop: Value) -> None:
        pages, strips = self.pages, gcd(self.strips, PAGE // WIDE)
        step_bytes = pages.page_bytes * strips * WIDE * WIDE // (PAGE * pages.width)
        for strip in loop(start // (WIDE * strips) * strips, (stop + WIDE - 1) // WIDE, strips):
            sums = [Variable(constant(0, F32, WIDE * strips)) for _ in self.members]
            for first in loop(0, pages.width, WIDE):
                (following + (strip // strips * (pages.width // WIDE) + first // WIDE) * step_bytes).prefetch(
                    step_bytes
                )
                queries = self.rows.queries[self.first].pointer + 4 * first
                for step in range(WIDE):
                    keys = concat([pages.keys(page, strip + index, first, step) for index in range(strips)])
                    for member, total in enumerate(sums):
                        total.value = fma(keys, queries.load(F32, at=4 * (member * pages.width + step)), total.value)
            for member, total in enumerate(sums):
                self.weights[member, Lanes(strip * WIDE, WIDE * strips)] = total.value

    def _weigh(self) -> None:
        """Turns scores into weights, relative to the largest score so far."""
        rows, slots = self.rows, vector(range(PAGE), I32)
        for member in loop(len(self.members)):
            row, (start, stop) = self.first + member, self._visible(member)
            with when(stop - start < PAGE):
                seen = (slots >= start) & (slots < stop)
                self.weights[member, Lanes(0, PAGE)] = where(seen, self.weights[member, Lanes(0, PAGE)], -inf)
            largest = maximum(rows.largest[row], maths.fold(self.weights[member, Lanes(0, PAGE)], maximum)[0])
            self.decays[member] = decay = maths.exp(rows.largest[row] - largest)
            rows.largest[row], total = largest, rows.totals[row, Lanes()] * decay
            for first in range(0, PAGE, WIDE):
                self.weights[member, Lanes(first)] = weights = maths.exp(self.weights[member, Lanes(first)] - largest)
                total += weights
            rows.totals[row, Lanes()] = total

    def _mix(self, page: Pointer, following: Pointer, start: Value, stop: Value) -> None:
        pages, strips = self.pages, gcd(self.strips, self.pages.width // WIDE)
        step_bytes = pages.page_bytes * strips * WIDE // (PAGE * pages.width)
        ranges = [self._visible(member) for member in self.members]
        common = where(ranges[-1][0] > start, start, maximum(ranges[0][1], start))  # all rows see start to here
        for strip in loop(0, pages.width // WIDE, strips):
            outputs = [(self.first + member, Lanes(strip * WIDE, WIDE * strips)) for member in self.members]
            sums = [Variable(self.rows.outputs[at] * self.decays[member]) for member, at in enumerate(outputs)]
            for ragged, bounds in enumerate(((start, common), (common, stop))):
                for slot in loop(*bounds):
                    (following + (strip // strips * PAGE + slot) * step_bytes).prefetch(step_bytes)
                    values = concat([pages.values(page, strip + index, slot) for index in range(strips)])
                    for member, (total, (low, high)) in enumerate(zip(sums, ranges, strict=True)):
                        more = fma(values, self.weights[member, slot], total.value)
                        total.value = where((slot >= low) & (slot < high), more, total.value) if ragged else more
            for at, total in zip(outputs, sums, strict=True):
                self.rows.outputs[at] = total.value
