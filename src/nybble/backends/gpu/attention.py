"""Flash attention over the paged cache.

A tile's rows are (token, head) pairs that share a KV head, so keys are read once for the group. With too few tiles
to fill the device, programs split the keys, and the last to arrive merges their results in a fixed order.
When each sequence brings one token, this one launch also rotates and appends it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cache_codes import FLOAT_TYPES, rotation_size
from nybble.backends.gpu import cache as paged
from nybble.backends.gpu import heads, softmax, unpacking
from nybble.backends.gpu.heads import Geometry, Inputs, cache_row, heads_argument
from nybble.backends.gpu.softmax import LOG2_E, Outputs, first_rows, repeated
from nybble.backends.gpu.streams import Streams
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import PAGE, Attention, Batch, KVCache

LEAST_KEYS = tl.constexpr(128)  # for a program, when they are split: fewer would not repay the merge
_OPERANDS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Pages(NamedTuple):
    """A kernel argument."""

    k: Streams
    v: Streams
    copiers: Any  # of both, or None


@dataclass(frozen=True)
class Tiling:
    single: bool  # one token a sequence, taken straight from the projections
    rows: int
    used_rows: int  # a power of two; no tile has more live rows
    keys: int  # in each turn of the loop
    split: bool  # whether several programs may share the keys of a tile
    skip_masks: bool  # where every row sees every key
    copied: bool  # whether the copy engine brings those keys
    warps: int
    stages: int
    release: bool  # whether the next kernel may start early: see `await_inputs`


def _is_single(batch: Batch, deterministic: bool) -> bool:
    return batch.longest == 1 and not deterministic


def tiling(
    target: Target, g: Geometry, batch: Batch, cache: KVCache, operand: torch.dtype, deterministic: bool
) -> tuple[Tiling, int, int]:
    """The tiles, how many there are for each KV head, and how many programs may share the keys of each."""
    single, most_rows = _is_single(batch, deterministic), power_of_two(batch.longest * g.group)
    tokens, sequences, row_bytes = len(batch.positions), len(batch.starts) - 1, g.padded * operand.itemsize
    # Queries and a tile each of keys and values fit in shared memory, and a thread has at most 128 sums.
    room = min(target.shared_memory // (4 * row_bytes), 16384 // g.padded, PAGE)
    keys = max(power_of_two(room + 1) // 2, 16) if operand.itemsize == 2 else 16  # float32 dots are unrolled in full
    rows = max(most_rows if single else keys if deterministic else min(most_rows, keys), 16)
    skip_masks, packed = rows >= 64 and not deterministic, cache.type not in FLOAT_TYPES
    plain = cache.tensors[0].dtype == operand and g.size == g.padded
    copied = skip_masks and plain and not single and target.copies_tiles
    if copied and g.padded == 256 and tokens * g.heads >= 128 * target.processors:
        rows = 128  # a processor has room for one program, so each of its two groups of warps needs 64 rows
    tiles = tokens if single else tokens * g.group // rows + sequences
    programs = tiles * g.kv_heads

    # Floats stream through shared memory, where the page table takes half of the stages, so five keep two tiles in
    # flight. Single tokens and packed rows do better with several programs on a processor, which cover each other.
    deep = not packed and (rows + 6 * keys) * row_bytes < target.shared_memory
    stages = 5 if deep and not single else 3 if deep or copied else 1
    wanted = (4 if packed else 3 if single else 1) * target.processors // programs
    splits = 1 if deterministic else max(1, min(wanted, ceil_div(batch.pages.shape[1] * PAGE, LEAST_KEYS.value)))
    sparse = single and not packed and programs * splits <= target.processors
    warps, release = 8 if rows * g.padded > 8192 or sparse else 4, sparse and row_bytes <= 256
    sizes = rows, min(rows, most_rows), keys
    return Tiling(single, *sizes, splits > 1, skip_masks, copied, warps, stages, release), tiles, splits


@triton.jit
def _find_rows(inputs: Inputs, sequences: tl.tensor, G: tl.constexpr, T: tl.constexpr) -> tl.tuple:
    """This program's sequence, its first token, and which of its (token, head) rows are the tile's."""
    if T.single:
        first_token = tl.program_id(0)
        sequence, first_row, count = tl.load(inputs.owners + first_token), 0, G.group
    else:
        # Sequence s starts at tile starts[s] * group // rows + s. Late tiles have most keys, so they go first.
        tile, sequence = tl.num_programs(0) - 1 - tl.program_id(0), -1
        for first in range(0, sequences, 128):
            s = first + tl.arange(0, 128)
            begun = tl.load(inputs.starts + s, s < sequences, 0) * G.group // T.rows + s <= tile
            sequence += tl.sum((begun & (s < sequences)).to(tl.int32))
        first_token, end = tl.load(inputs.starts + sequence), tl.load(inputs.starts + sequence + 1)
        first_row = (tile - first_token * G.group // T.rows - sequence) * T.rows
        count = tl.minimum((end - first_token) * G.group - first_row, T.rows)
    return sequence, first_token, first_row, count


@triton.jit
def _sweep(
    state: tl.tuple, q: tl.tensor, position: tl.tensor, inputs: Inputs, pages: Pages,
    sequence: tl.tensor, begin: tl.tensor, end: tl.tensor, scale: tl.tensor, window: tl.tensor,
    MASK: tl.constexpr, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds the keys from `begin` to `end` into each row's weighted sum, largest score and total weight."""
    sums, largest, total = state
    # After a copied sweep, few keys are left to mask, and stages of their own would take more shared memory.
    for start in tl.range(begin, end, T.keys, num_stages=1 if MASK and pages.copiers is not None else None):
        row = cache_row(inputs, sequence, start, tl.program_id(1), G)
        if MASK or pages.copiers is None:
            k = paged.load_rows(pages.k, row, end - start if MASK else None, T.keys, G.size, G.padded)
            v = paged.load_rows(pages.v, row, end - start if MASK else None, T.keys, G.size, G.padded)
        else:
            k, v = [copier.load([row.to(tl.int32), 0]) for copier in pages.copiers]
        scores = tl.dot(q, tl.trans(paged.as_tile(pages.k, k, q.dtype, PTX)), input_precision="ieee")
        if MASK:
            key = start + tl.arange(0, T.keys)[None, :]
            seen = key <= tl.minimum(position, end - 1)[:, None]
            if window is not None:
                seen &= key > position[:, None] - window
            scores = tl.where(seen, scores, -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - larger[:, None]), tl.exp2(largest - larger)
        v = paged.as_tile(pages.v, v, q.dtype, PTX)
        sums = tl.dot(weights.to(q.dtype), v, sums * fade[:, None], input_precision="ieee")
        largest, total = larger, total * fade + tl.sum(weights, 1)
    return sums, largest, total


@triton.jit
def _begin_single(
    inputs: Inputs, keys: Streams, values: Streams, sequence: tl.tensor, position: tl.tensor, scale: tl.tensor,
    appends: tl.tensor, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The queries, and the state to start from. A program that `appends` counts the new key from its registers."""
    token, index = tl.program_id(0), tl.arange(0, T.used_rows)[:, None]
    kv_head = tl.program_id(1) + 0 * index  # in the queries' shape, so that nothing moves between threads
    head, row = kv_head * G.group + tl.minimum(index, G.group - 1), cache_row(inputs, sequence, position, kv_head, G)
    await_inputs(PTX, T.release)
    angles, q = heads.load_angles(inputs.rotations, token, G), heads.load_heads(inputs.q, token, head, True, G)
    sums, largest, total = softmax.no_keys(T.used_rows, G)
    if inputs.k.data is not None and appends:
        k, sums = heads.append(inputs, keys, values, token, kv_head, angles, row, index == 0, G)
        query = heads.transform(inputs.q, q, angles, G)
        largest, total = tl.sum(query * k, 1) * scale, total + 1
    else:
        query = heads.transform(inputs.q, q, angles, G)
    return repeated(query, T.rows), (repeated(sums, T.rows), repeated(largest, T.rows), repeated(total, T.rows))


@triton.jit(do_not_specialize=["sequences"])
def _attend(
    inputs: Inputs, pages: Pages, queries: tl.tensor, outputs: Outputs, sequences: tl.tensor,
    scale: tl.tensor, window: tl.tensor, OPERAND: tl.constexpr, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of rows, KV heads, splits). The batch's tensors are older than the last kernel."""
    APPENDS: tl.constexpr = T.single and inputs.k.data is not None
    kv_head, split, index = tl.program_id(1), tl.program_id(2), tl.arange(0, T.rows)
    sequence, first_token, first_row, count = _find_rows(inputs, sequences, G, T)
    start_position = tl.load(inputs.positions + first_token, count > 0, 0)
    first_position = start_position + first_row // G.group
    position = start_position + (first_row + tl.minimum(index, count - 1)) // G.group
    begin = 0 if window is None else tl.maximum(first_position - window + 1, 0) // T.keys * T.keys
    end = start_position + (first_row + count - 1) // G.group + (0 if APPENDS else 1)
    splits = 1
    if T.split:
        share = tl.cdiv(tl.maximum(tl.cdiv(end - begin, tl.num_programs(2)), LEAST_KEYS), T.keys) * T.keys
        splits = tl.maximum(tl.cdiv(end - begin, share), 1)
        begin += split * share
        end = tl.minimum(end, begin + share)

    if (count > 0) & (split < splits):
        if T.single:
            is_last = split == splits - 1  # it has the fewest keys
            q, state = _begin_single(inputs, pages.k, pages.v, sequence, start_position, scale, is_last, G, T, PTX)
        else:
            await_inputs(PTX, False)
            token, column = (first_token + (first_row + index) // G.group).to(tl.int64), tl.arange(0, G.padded)[None, :]
            head = token * G.heads + kv_head * G.group + (first_row + index) % G.group
            q = tl.load(queries + head[:, None] * G.size + column, (index < count)[:, None] & (column < G.size), 0.0)
            state = softmax.no_keys(T.rows, G)
        q = q.to(OPERAND)

        if T.skip_masks and window is None:
            middle = tl.maximum(begin, tl.minimum(first_position + 1, end) // T.keys * T.keys)
            state = _sweep(state, q, position, inputs, pages, sequence, begin, middle, scale, None, False, G, T, PTX)
            begin = middle
        state = _sweep(state, q, position, inputs, pages, sequence, begin, end, scale, window, True, G, T, PTX)
        state = [first_rows(part, T.used_rows) for part in state]
        if splits == 1:
            softmax.emit(state, outputs, first_token, first_row, count, G)
        elif T.split:
            softmax.merge(state, outputs, first_token, first_row, count, splits, G, T)


def run(
    target: Target,
    projections: tuple[Tensor, Tensor, Tensor],
    spec: Attention,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    *,
    rotations: Tensor | None,
    gate: Tensor | None,
    append: bool,
    exact: bool,
    deterministic: bool,
) -> None:
    q, k, v = projections
    pairs = 0 if rotations is None else rotations.shape[2]
    hadamard = 1 if cache.type in FLOAT_TYPES else rotation_size(q.shape[2])
    g = Geometry(q.shape[1], k.shape[1], q.shape[2], pairs, spec.rotate_halves, hadamard)
    stored = target.narrow if cache.type == "bf16" else FLOAT_TYPES.get(cache.type, torch.float16)
    operand = torch.float32 if exact else stored
    new = heads_argument(k if append else None, spec.k_norm), heads_argument(v if append else None, spec.v_norm)
    inputs = Inputs(heads_argument(q, spec.q_norm), *new, rotations, *batch[:4], batch.pages.stride(0))

    queries = None
    if not _is_single(batch, deterministic):
        queries = q.new_empty(q.shape, dtype=operand)
        rows = power_of_two(g.heads), power_of_two(g.kv_heads)
        warps = min(max(rows[0] * g.padded // 512, 1), 16)
        target.launch(heads.prepare, (len(q),), inputs, *paged.as_arguments(cache), queries, g, *rows, num_warps=warps)
        may_unpack = cache.type not in FLOAT_TYPES and spec.window is None and not (exact or deterministic)
        if may_unpack and unpacking.is_worthwhile(cache, batch, g):
            cache = unpacking.unpacked(target, inputs, cache, g)

    tiles, count, splits = tiling(target, g, batch, cache, operand, deterministic)
    partials = q.new_empty(count, g.kv_heads, splits, tiles.used_rows, g.padded + 4) if splits > 1 else None
    outputs = Outputs(out, heads_argument(gate), spec.sinks, partials, cache.scratch)
    copiers = paged.as_copiers(cache, tiles.keys) if tiles.copied and spec.window is None else None
    target.launch(
        _attend, (count, g.kv_heads, splits),
        inputs, Pages(*paged.as_arguments(cache), copiers), queries, outputs, len(batch.starts) - 1,
        spec.scale * LOG2_E.value, spec.window, _OPERANDS[operand], g, tiles,
        num_warps=tiles.warps, num_stages=tiles.stages, resident=512 if tiles.copied and g.padded <= 64 else 0,
    )  # fmt: skip
