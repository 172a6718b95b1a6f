"""Attention's running softmax, from its start to the output.

Its state is a tuple: each row's weighted sum of values, its largest score in powers of two, and its total weight.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from nybble.backends.gpu.hadamard import transformed
from nybble.backends.gpu.job import sigmoid
from nybble.backends.gpu.shares import Share

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that a tile with no visible key gives no NaN


class Outputs(NamedTuple):
    """A kernel argument."""

    out: Any  # [T, heads, size]
    gate: Any
    sinks: Any
    partials: Any  # float32 [programs, used rows, padded + 4]: sums, largest score, total weight
    arrivals: Any  # int32 [programs], zero before and after


@triton.jit
def no_keys(ROWS: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    total = tl.full((ROWS,), 0, tl.float32)
    return tl.full((ROWS, G.padded), 0, tl.float32), total + NO_SCORE, total


@triton.jit
def repeated(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The matrix units take at least 16 rows. Before and after them, only the rows in use are worked on."""
    copies = tl.broadcast_to(tl.reshape(x, (1, x.numel)), (ROWS // x.shape[0], x.numel))
    return tl.reshape(copies, (ROWS, x.shape[-1]) if len(x.shape) > 1 else (ROWS,))


@triton.jit
def first_rows(x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    COPIES: tl.constexpr = x.shape[0] // ROWS
    copies = tl.where(tl.arange(0, COPIES)[:, None] == 0, tl.reshape(x, (COPIES, x.numel // COPIES)), 0.0)
    return x if COPIES == 1 else tl.reshape(tl.sum(copies, 0), (ROWS, x.shape[-1]) if len(x.shape) > 1 else (ROWS,))


@triton.jit
def emit(state: tl.tuple, outputs: Outputs, mine: Share, G: tl.constexpr) -> None:
    sums, largest, total = state
    index, column = tl.arange(0, sums.shape[0]), tl.arange(0, G.padded)[None, :]
    token = (mine.first_token + (mine.first_row + index) // G.group).to(tl.int64)
    head = mine.kv_head * G.group + (mine.first_row + index) % G.group
    live = (index < mine.count)[:, None] & (column < G.size)
    if outputs.sinks is not None:
        total += tl.exp2(tl.load(outputs.sinks + head) * LOG2_E - largest)
    y = transformed(sums * (1 / total)[:, None], G.hadamard)
    if outputs.gate.data is not None:
        start = token * outputs.gate.token_stride + head * outputs.gate.head_stride
        y *= sigmoid(tl.load(outputs.gate.data + start[:, None] + column, live, 0.0))
    tl.store(outputs.out + ((token * G.heads + head) * G.size)[:, None] + column, y, live)


@triton.jit
def merge(state: tl.tuple, outputs: Outputs, mine: Share, splits: tl.tensor, G: tl.constexpr, T: tl.constexpr) -> None:
    """Leaves this split's state. The last of the `splits` to arrive joins them all, in a fixed order, and emits."""
    WIDTH: tl.constexpr = G.padded + 4
    STRIDE: tl.constexpr = G.kv_heads * T.used_rows * WIDTH  # from a split to the next
    AT_ONCE: tl.constexpr = max(min(2048 * T.warps // (T.used_rows * G.padded), T.most_splits), 1)
    leader, column = tl.program_id(0) - mine.split * G.kv_heads, tl.arange(0, G.padded)
    rows = outputs.partials + (leader * T.used_rows + tl.arange(0, T.used_rows)) * WIDTH
    own = rows + mine.split * STRIDE
    tl.store(own[:, None] + column, state[0])
    tl.store(own + G.padded, state[1])
    tl.store(own + G.padded + 1, state[2])
    tl.debug_barrier()
    if tl.atomic_add(outputs.arrivals + leader, 1, sem="acq_rel") == splits - 1:
        tl.store(outputs.arrivals + leader, 0)
        every = tl.arange(0, T.most_splits)[:, None]
        peaks = tl.load(rows[None, :] + every * STRIDE + G.padded, every < splits, NO_SCORE)
        totals = tl.load(rows[None, :] + every * STRIDE + G.padded + 1, every < splits, 0.0)
        sums, largest = tl.zeros(state[0].shape, tl.float32), tl.max(peaks, 0)
        total = tl.sum(totals * tl.exp2(peaks - largest[None, :]), 0)
        for first in tl.range(0, splits, AT_ONCE, num_stages=1):
            split = first + tl.arange(0, AT_ONCE)[:, None]
            theirs, live = rows[None, :] + split * STRIDE, split < splits
            their_sums = tl.load(theirs[:, :, None] + column, live[:, :, None], 0.0)
            weights = tl.exp2(tl.load(theirs + G.padded, live, NO_SCORE) - largest[None, :])
            sums += tl.sum(their_sums * weights[:, :, None], 0)
        emit((sums, largest, total), outputs, mine, G)
