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
from nybble.backends.gpu import heads
from nybble.backends.gpu.heads import Geometry, Inputs, cache_row, heads_argument
from nybble.backends.gpu.job import sigmoid
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import PAGE, Attention, Batch, KVCache

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a tile with no visible key gives no NaN
LEAST_KEYS = tl.constexpr(256)  # for a program, when they are split: fewer would not repay the merge
_OPERANDS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class Tiling:
    single: bool  # one token a sequence, taken straight from the projections
    rows: int
    used_rows: int  # a power of two; no tile has more live rows
    keys: int  # in each turn of the loop
    split: bool  # whether several programs may share the keys of a tile
    skip_masks: bool  # where every row sees every key
    warps: int
    stages: int


class Outputs(NamedTuple):
    """A kernel argument."""

    out: Any  # [T, heads, size]
    gate: Any
    sinks: Any
    partials: Any  # float32 [tiles, KV heads, splits, used rows, padded + 4]: sums, largest score, total weight
    arrivals: Any  # int32 [tiles, KV heads], zero before and after


def tiling(target: Target, g: Geometry, batch: Batch, itemsize: int, deterministic: bool) -> tuple[Tiling, int, int]:
    """The tiles, how many there are for each KV head, and how many programs may share the keys of each."""
    single, most_rows = batch.longest == 1 and not deterministic, power_of_two(batch.longest * g.group)
    # Queries and a tile each of keys and values fit in shared memory, and a thread has at most 128 sums.
    room = min(target.shared_memory // (4 * g.padded * itemsize), 16384 // g.padded, PAGE)
    keys = max(power_of_two(room + 1) // 2, 16) if itemsize == 2 else 16  # float32 dots are unrolled in full
    rows = max(most_rows if single else keys if deterministic else min(most_rows, keys), 16)
    tokens, sequences = len(batch.positions), len(batch.starts) - 1
    tiles = tokens if single else tokens * g.group // rows + sequences
    programs, packed = tiles * g.kv_heads, g.hadamard > 1

    # Floats stream through shared memory, where the page table takes half of the stages, so five keep two tiles in
    # flight. Packed rows pass through registers, and three programs on a processor hide their latency instead.
    deep = not packed and (rows + 6 * keys) * g.padded * itemsize < target.shared_memory
    stages = 1 if not deep else 3 if single and programs > 3 * target.processors else 5
    splits = min(
        (3 if packed else 1) * target.processors // programs, ceil_div(batch.pages.shape[1] * PAGE, LEAST_KEYS.value)
    )
    splits = 1 if deterministic else max(splits, 1)
    warps = 8 if rows * g.padded > 8192 or (single and not packed and programs <= target.processors) else 4
    skip_masks = rows >= 64 and not deterministic
    return Tiling(single, rows, min(rows, most_rows), keys, splits > 1, skip_masks, warps, stages), tiles, splits


@triton.jit
def _no_keys(ROWS: tl.constexpr, G: tl.constexpr):
    """The state of a softmax: each row's weighted sum of values, its largest score, and its total weight."""
    return (
        tl.full((ROWS, G.padded), 0, tl.float32),
        tl.full((ROWS,), NO_SCORE, tl.float32),
        tl.full((ROWS,), 0, tl.float32),
    )


@triton.jit
def _repeated(x, ROWS: tl.constexpr):
    """The matrix units take at least 16 rows. Around them, only the rows in use are worked on."""
    COPIES: tl.constexpr = ROWS // x.shape[0]
    return tl.reshape(
        tl.broadcast_to(tl.reshape(x, (1, x.numel)), (COPIES, x.numel)),
        (ROWS, x.shape[-1]) if len(x.shape) > 1 else (ROWS,),
    )


@triton.jit
def _first_rows(x, ROWS: tl.constexpr):
    COPIES: tl.constexpr = x.shape[0] // ROWS
    if COPIES > 1:
        copies = tl.where(tl.arange(0, COPIES)[:, None] == 0, tl.reshape(x, (COPIES, x.numel // COPIES)), 0.0)
        first = tl.reshape(tl.sum(copies, 0), (ROWS, x.shape[-1]) if len(x.shape) > 1 else (ROWS,))
    else:
        first = x
    return first


@triton.jit
def _find_rows(inputs, sequences, G: tl.constexpr, T: tl.constexpr):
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
    state, q, position, inputs, keys, values, sequence, begin, end, scale, window,
    MASK: tl.constexpr, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `begin` to `end` into each row's weighted sum, largest score and total weight."""
    sums, largest, total = state
    for start in range(begin, end, T.keys):
        row = cache_row(inputs, sequence, start, tl.program_id(1), G)
        k = paged.load_rows(keys, row, end - start if MASK else None, T.keys, G.size, G.padded)
        v = paged.load_rows(values, row, end - start if MASK else None, T.keys, G.size, G.padded)
        scores = tl.dot(q, tl.trans(paged.as_tile(keys, k, q.dtype, PTX)), input_precision="ieee")
        if MASK:
            key = start + tl.arange(0, T.keys)[None, :]
            seen = key <= tl.minimum(position, end - 1)[:, None]
            if window is not None:
                seen &= key > position[:, None] - window
            scores = tl.where(seen, scores, -float("inf"))
        larger = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - larger[:, None]), tl.exp2(largest - larger)
        v = paged.as_tile(values, v, q.dtype, PTX)
        sums = tl.dot(weights.to(q.dtype), v, sums * fade[:, None], input_precision="ieee")
        largest, total = larger, total * fade + tl.sum(weights, 1)
    return sums, largest, total


@triton.jit
def _emit(state, outputs, first_token, first_row, count, G: tl.constexpr):
    sums, largest, total = state
    index, column = tl.arange(0, sums.shape[0]), tl.arange(0, G.padded)[None, :]
    token = (first_token + (first_row + index) // G.group).to(tl.int64)
    head = tl.program_id(1) * G.group + (first_row + index) % G.group
    live = (index < count)[:, None] & (column < G.size)
    if outputs.sinks is not None:
        total += tl.exp2(tl.load(outputs.sinks + head) * LOG2_E - largest)
    y = heads.hadamard(sums * (1 / total)[:, None], G.hadamard)
    if outputs.gate.data is not None:
        start = token * outputs.gate.token_stride + head * outputs.gate.head_stride
        y *= sigmoid(tl.load(outputs.gate.data + start[:, None] + column, live, 0.0))
    tl.store(outputs.out + ((token * G.heads + head) * G.size)[:, None] + column, y, live)


@triton.jit
def _merge(state, outputs, first_token, first_row, count, splits, G: tl.constexpr, T: tl.constexpr):
    WIDTH: tl.constexpr = G.padded + 4
    AT_ONCE: tl.constexpr = max(2048 * T.warps // (T.used_rows * G.padded), 1)
    tile, column = tl.program_id(0) * G.kv_heads + tl.program_id(1), tl.arange(0, G.padded)
    partials = outputs.partials + tile * tl.num_programs(2) * T.used_rows * WIDTH
    mine = partials + (tl.program_id(2) * T.used_rows + tl.arange(0, T.used_rows)) * WIDTH
    tl.store(mine[:, None] + column, state[0])
    tl.store(mine + G.padded, state[1])
    tl.store(mine + G.padded + 1, state[2])
    tl.debug_barrier()
    if tl.atomic_add(outputs.arrivals + tile, 1, sem="acq_rel") == splits - 1:
        tl.store(outputs.arrivals + tile, 0)
        sums, largest, total = _no_keys(T.used_rows, G)
        for first in tl.range(0, splits, AT_ONCE, num_stages=1):
            split = first + tl.arange(0, AT_ONCE)[None, :]
            theirs, live = partials + (split * T.used_rows + tl.arange(0, T.used_rows)[:, None]) * WIDTH, split < splits
            their_sums = tl.load(theirs[:, :, None] + column, live[:, :, None], 0.0, cache_modifier=".cg")
            their_largest = tl.load(theirs + G.padded, live, NO_SCORE, cache_modifier=".cg")
            their_total = tl.load(theirs + G.padded + 1, live, 0.0, cache_modifier=".cg")
            larger = tl.maximum(largest, tl.max(their_largest, 1))
            weights, fade = tl.exp2(their_largest - larger[:, None]), tl.exp2(largest - larger)
            sums = sums * fade[:, None] + tl.sum(their_sums * weights[:, :, None], 1)
            largest, total = larger, total * fade + tl.sum(their_total * weights, 1)
        _emit((sums, largest, total), outputs, first_token, first_row, count, G)


@triton.jit
def _begin_single(inputs, keys, values, sequence, position, scale, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr):
    """The queries, and the state to start from. The first split appends the new key, and counts it from registers."""
    index, kv_head, appends = tl.arange(0, T.used_rows)[:, None], tl.program_id(1), tl.program_id(2) == 0
    row = cache_row(inputs, sequence, position, kv_head + 0 * index, G)
    await_inputs(PTX, False)
    head, live = kv_head * G.group + tl.minimum(index, G.group - 1), (index == 0) & appends
    q, new = heads.query_and_append(inputs, keys, values, tl.program_id(0), head, kv_head + 0 * index, row, live, G)
    sums, largest, total = _no_keys(T.used_rows, G)
    if inputs.k.data is not None:
        sums, total = tl.where(appends, new[1], sums), tl.where(appends, 1.0, total)
        largest = tl.where(appends, tl.sum(q * new[0], 1) * scale, largest)
    return _repeated(q, T.rows), (_repeated(sums, T.rows), _repeated(largest, T.rows), _repeated(total, T.rows))


@triton.jit(do_not_specialize=["sequences"])
def _attend(
    inputs, keys, values, queries, outputs, sequences, scale, window,
    OPERAND: tl.constexpr, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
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
            q, state = _begin_single(inputs, keys, values, sequence, start_position, scale, G, T, PTX)
        else:
            await_inputs(PTX, False)
            token, column = (first_token + (first_row + index) // G.group).to(tl.int64), tl.arange(0, G.padded)[None, :]
            head = token * G.heads + kv_head * G.group + (first_row + index) % G.group
            q = tl.load(queries + head[:, None] * G.size + column, (index < count)[:, None] & (column < G.size), 0.0)
            state = _no_keys(T.rows, G)
        q = q.to(OPERAND)

        if T.skip_masks and window is None:
            middle = tl.maximum(begin, tl.minimum(first_position + 1, end) // T.keys * T.keys)
            state = _sweep(
                state, q, position, inputs, keys, values, sequence, begin, middle, scale, None, False, G, T, PTX
            )
            begin = middle
        state = _sweep(state, q, position, inputs, keys, values, sequence, begin, end, scale, window, True, G, T, PTX)
        state = (
            _first_rows(state[0], T.used_rows),
            _first_rows(state[1], T.used_rows),
            _first_rows(state[2], T.used_rows),
        )
        if splits == 1:
            _emit(state, outputs, first_token, first_row, count, G)
        elif T.split:
            _merge(state, outputs, first_token, first_row, count, splits, G, T)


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
    pairs, mixing = (
        0 if rotations is None else rotations.shape[2],
        1 if cache.type in FLOAT_TYPES else rotation_size(q.shape[2]),
    )
    g = Geometry(q.shape[1], k.shape[1], q.shape[2], pairs, spec.rotate_halves, mixing)
    operand = (
        torch.float32
        if exact
        else target.narrow
        if cache.type == "bf16"
        else FLOAT_TYPES.get(cache.type, torch.float16)
    )
    tiles, count, splits = tiling(target, g, batch, operand.itemsize, deterministic)
    new = heads_argument(k if append else None, spec.k_norm), heads_argument(v if append else None, spec.v_norm)
    inputs = Inputs(heads_argument(q, spec.q_norm), *new, rotations, *batch[:4], batch.pages.stride(0))
    keys, values = paged.as_arguments(cache)

    queries = None
    if not tiles.single:
        queries = q.new_empty(q.shape, dtype=operand)
        all_heads = power_of_two(g.heads)
        warps = min(max(all_heads * g.padded // 512, 1), 16)
        target.launch(
            heads.prepare,
            (len(q),),
            inputs,
            keys,
            values,
            queries,
            g,
            all_heads,
            power_of_two(g.kv_heads),
            num_warps=warps,
        )
    partials = q.new_empty(count, g.kv_heads, splits, tiles.used_rows, g.padded + 4) if splits > 1 else None
    outputs = Outputs(out, heads_argument(gate), spec.sinks, partials, cache.scratch)
    target.launch(
        _attend, (count, g.kv_heads, splits),
        inputs, keys, values, queries, outputs, len(batch.starts) - 1, spec.scale * LOG2_E.value, spec.window,
        _OPERANDS[operand], g, tiles, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
