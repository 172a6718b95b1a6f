"""Flash attention over the paged cache.

A tile's rows are (token, head) pairs that share a KV head, so keys are read once for the group. Programs may split a
tile's keys: see `shares`. The last to arrive merges their results in a fixed order.
When each sequence brings one token, this one launch also rotates and appends it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.cache_codes import FLOAT_TYPES, rotation_size
from nybble.backends.gpu import cache as paged
from nybble.backends.gpu import heads, shares, softmax, unpacking
from nybble.backends.gpu.heads import Geometry, Inputs, cache_row, heads_argument
from nybble.backends.gpu.shares import Share
from nybble.backends.gpu.softmax import LOG2_E, Outputs, first_rows, repeated
from nybble.backends.gpu.streams import Streams
from nybble.backends.gpu.target import Target, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Attention, Batch, KVCache

_OPERANDS = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Pages(NamedTuple):
    """A kernel argument."""

    k: Streams
    v: Streams
    copiers: Any  # of both, or None


@triton.jit
def _sweep(
    state: tl.tuple, q: tl.tensor, position: tl.tensor, inputs: Inputs, pages: Pages,
    mine: Share, begin: tl.tensor, end: tl.tensor, scale: tl.tensor, window: tl.tensor,
    MASK: tl.constexpr, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Folds the keys from `begin` to `end` into each row's weighted sum, largest score and total weight."""
    sums, largest, total = state
    # After a copied sweep, few keys are left to mask, and stages of their own would take more shared memory.
    for start in tl.range(begin, end, T.keys, num_stages=1 if MASK and pages.copiers is not None else None):
        row = cache_row(inputs, mine.sequence, start, mine.kv_head, G)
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
    inputs: Inputs, pages: Pages, mine: Share, position: tl.tensor, scale: tl.tensor,
    appends: tl.tensor, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The queries, and the state to start from. A program that `appends` counts the new key from its registers."""
    sequence, token, index = mine.sequence, mine.first_token, tl.arange(0, T.used_rows)[:, None]
    kv_head = mine.kv_head + 0 * index  # in the queries' shape, so that nothing moves between threads
    head, row = kv_head * G.group + tl.minimum(index, G.group - 1), cache_row(inputs, sequence, position, kv_head, G)
    await_inputs(PTX, T.release)
    angles, q = heads.load_angles(inputs.rotations, token, G), heads.load_heads(inputs.q, token, head, True, G)
    sums, largest, total = softmax.no_keys(T.used_rows, G)
    if inputs.k.data is not None and appends:
        k, sums = heads.append(inputs, pages.k, pages.v, token, kv_head, angles, row, index == 0, G)
        query = heads.transform(inputs.q, q, angles, G)
        largest, total = tl.sum(query * k, 1) * scale, total + 1
    else:
        query = heads.transform(inputs.q, q, angles, G)
    return repeated(query, T.rows), (repeated(sums, T.rows), repeated(largest, T.rows), repeated(total, T.rows))


@triton.jit(do_not_specialize=["sequences", "wanted"])
def _attend(
    inputs: Inputs, pages: Pages, queries: tl.tensor, outputs: Outputs, sequences: tl.tensor, wanted: tl.tensor,
    scale: tl.tensor, window: tl.tensor, OPERAND: tl.constexpr, G: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The batch's tensors are older than the last kernel."""
    APPENDS: tl.constexpr = T.single and inputs.k.data is not None
    mine, index = shares.find(inputs, sequences, wanted, window, G, T), tl.arange(0, T.rows)
    kv_head, _, first_token, first_row, count, split, _ = mine
    start_position = tl.load(inputs.positions + first_token, count > 0, 0)
    first_position = start_position + first_row // G.group
    position = start_position + (first_row + tl.minimum(index, count - 1)) // G.group
    begin = 0 if window is None else tl.maximum(first_position - window + 1, 0) // T.keys * T.keys
    end = start_position + (first_row + count - 1) // G.group + (0 if APPENDS else 1)
    splits = 1
    if T.most_splits > 1:
        share = tl.cdiv(tl.maximum(tl.cdiv(end - begin, mine.splits), T.least_keys), T.keys) * T.keys
        splits = tl.maximum(tl.cdiv(end - begin, share), 1)
        begin += split * share
        end = tl.minimum(end, begin + share)

    if (count > 0) & (split < splits):
        if T.single:
            is_last = split == splits - 1  # it has the fewest keys
            q, state = _begin_single(inputs, pages, mine, start_position, scale, is_last, G, T, PTX)
        else:
            await_inputs(PTX, False)
            token, column = (first_token + (first_row + index) // G.group).to(tl.int64), tl.arange(0, G.padded)[None, :]
            head = token * G.heads + kv_head * G.group + (first_row + index) % G.group
            q = tl.load(queries + head[:, None] * G.size + column, (index < count)[:, None] & (column < G.size), 0.0)
            state = softmax.no_keys(T.rows, G)
        q = q.to(OPERAND)

        if T.skip_masks and window is None:
            middle = tl.maximum(begin, tl.minimum(first_position + 1, end) // T.keys * T.keys)
            state = _sweep(state, q, position, inputs, pages, mine, begin, middle, scale, None, False, G, T, PTX)
            begin = middle
        state = _sweep(state, q, position, inputs, pages, mine, begin, end, scale, window, True, G, T, PTX)
        state = [first_rows(part, T.used_rows) for part in state]
        if splits == 1:
            softmax.emit(state, outputs, mine, G)
        elif T.most_splits > 1:
            softmax.merge(state, outputs, mine, splits, G, T)
    elif tl.program_id(0) == 0:  # a launch with no work must not end before the last, as the next waits only for it
        await_inputs(PTX, False)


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

    def attend(inputs: Inputs, queries: Tensor | None, cache: KVCache, batch: Batch, apart: bool = False) -> None:
        tiles, programs, wanted = shares.tiling(target, g, batch, cache, operand, deterministic, apart)
        partials = q.new_empty(programs, tiles.used_rows, g.padded + 4) if tiles.most_splits > 1 else None
        outputs = Outputs(out, heads_argument(gate), spec.sinks, partials, cache.scratch)
        copiers = paged.as_copiers(cache, tiles.keys) if tiles.copied and spec.window is None else None
        target.launch(
            _attend, (programs,),
            inputs, Pages(*paged.as_arguments(cache), copiers), queries, outputs, len(batch.starts) - 1, wanted,
            spec.scale * LOG2_E.value, spec.window, _OPERANDS[operand], g, tiles,
            num_warps=tiles.warps, num_stages=tiles.stages, resident=tiles.resident,
        )  # fmt: skip

    if shares.is_single(batch, deterministic):
        attend(inputs, None, cache, batch)
        return
    queries, rows = q.new_empty(q.shape, dtype=operand), (power_of_two(g.heads), power_of_two(g.kv_heads))
    warps = min(max(rows[0] * g.padded // 512, 1), 16)
    target.launch(heads.prepare, (len(q),), inputs, *paged.as_arguments(cache), queries, g, *rows, num_warps=warps)
    if exact or deterministic or not unpacking.is_worthwhile(cache, batch, g):
        attend(inputs, queries, cache, batch)
        return
    if apart := len(batch.pages) > 2:  # the second sequence may be only padding
        appended = inputs._replace(k=heads_argument(None), v=heads_argument(None))
        attend(appended, None, cache, batch._replace(longest=1), apart)
    attend(inputs, queries, unpacking.unpacked(target, inputs, cache, g, spec.window, 1 + apart), batch, apart)
