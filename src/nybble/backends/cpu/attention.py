"""Attention over the paged cache.

A row is one query head of one token. Its softmax advances a page at a time, and pages start at fixed positions, so a
row's arithmetic is the same in a prompt, in a batch and alone. Rows that share a KV head go through a page together.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nybble.backends.cpu import maths
from nybble.backends.cpu.coded_tile import CodedTile
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Record, local, loop, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.pages import KEYS, VALUES, CodedPages, FloatPages, pages_of
from nybble.backends.cpu.runtime import empty, run
from nybble.backends.cpu.softmax import MOST_ROWS, Rows, Tile
from nybble.backends.cpu.values import (
    F32,
    Value,
    concat,
    external,
    maximum,
    minimum,
    where,
)
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache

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
    tiles = -(-rows // isa.tile)
    tile = isa.tile if batch.longest > 1 else -(-rows // tiles)  # prompts of all lengths share a kernel
    share = tile * max(1, min(MOST_ROWS // tile, tiles, tiles * kv_heads * sequences // torch.get_num_threads()))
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
        queries[token, head, whole] = pages.query(prepared(0, head) * scale)
    if cache is not None:
        position, new = batch.positions[token], local(pages.width)
        page = batch.pages[batch.owners[token], position // PAGE]
        for kind in (KEYS, VALUES):
            new[whole] = prepared(1 + kind, kv_head)
            pages.write(kind, cache[kind][page, kv_head].pointer, position % PAGE, new)


def _rotate(x: Value, rope: Record, token: Value) -> Value:
    pairs = rope.pairs
    cos, sin = (rope.rotations[token, index, Lanes(0, pairs)] for index in range(2))
    first, second = (x[:pairs], x[pairs : 2 * pairs]) if rope.halves else (x[: 2 * pairs : 2], x[1 : 2 * pairs : 2])
    turned = concat([first * cos - second * sin, first * sin + second * cos])
    if not rope.halves:
        turned = turned[[lane // 2 + lane % 2 * pairs for lane in range(2 * pairs)]]
    return concat([turned, x[2 * pairs :]]) if 2 * pairs < x.lanes else turned


def _attend(isa: Isa, task: Value, queries: Array, cache: list[Array], batch: Record, work: Record, out: Array) -> None:
    pages, sequences, group = work.pages, batch.starts.shape[0] - 1, queries.shape[1] // cache[0].shape[1]

    def parts(task: Value) -> tuple[Value, Value, Value]:
        """Sequences vary fastest, so that a run of tasks holds its part of a long prompt and no more."""
        return task % sequences, task // sequences % work.shares, task // sequences // work.shares

    (sequence, share, kv_head), (next_sequence, _, next_head) = parts(task), parts(task + 1)
    start, first = batch.starts[sequence], share * work.share
    count = minimum((batch.starts[sequence + 1] - start) * group - first, work.share)
    rows, whole = Rows(pages.width), Lanes(0, pages.width)
    kind_of_tile = CodedTile if isinstance(pages, CodedPages) else Tile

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
            page, goes_on = batch.pages[sequence, index], index < last  # or else the next task's first page follows
            following = batch.pages[where(goes_on, sequence, next_sequence), where(goes_on, index + 1, 0)]
            here = [pages.read(kind, cache[kind][page, kv_head].pointer) for kind in (KEYS, VALUES)]
            ahead = [tensor[following, where(goes_on, kv_head, next_head)].pointer for tensor in cache]
            for row in loop(0, count, work.tile):
                kind_of_tile(isa, work, rows, row, index * PAGE).visit(here, ahead)

        for row in loop(count):
            (token, head), head_lanes = place(row), Lanes(0, pages.size)
            y = pages.rotated(rows.outputs[row, head_lanes] * (1 / maths.total(rows.totals[row, Lanes()])))
            out[token, head, head_lanes] = (
                y if work.gate is None else y * maths.sigmoid(work.gate[token, head, head_lanes])
            )
