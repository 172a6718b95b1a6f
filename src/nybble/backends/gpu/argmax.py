"""The greedy pick. For one row of a large vocabulary, PyTorch's own takes several percent of a small model's step."""

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.target import Target
from nybble.backends.gpu.vendor import await_inputs


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats, with NaN the largest. Comparing them needs no special cases."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return tl.where(values != values, 0x7FFFFFFF, bits ^ bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _argmax(
    logits: tl.tensor, stride: tl.tensor, columns: tl.tensor, peaks: tl.tensor, indices: tl.tensor,
    BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = logits + tl.program_id(0).to(tl.int64) * stride, tl.arange(0, BLOCK)
    await_inputs(PTX)
    best, where = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in tl.range(0, columns, BLOCK, loop_unroll_factor=2):
        values = tl.load(row + first + lane, first + lane < columns, -float("inf"))
        best, where = tl.maximum(best, values, tl.PropagateNan.ALL), tl.where(values > best, first, where)
    winners = ordered(best) == tl.max(ordered(best))
    index = tl.min(tl.where(winners, where + lane, columns))
    tl.store(peaks + tl.program_id(0), tl.sum(tl.where(where + lane == index, best, 0.0)))
    tl.store(indices + tl.program_id(0), index)


def run(target: Target, logits: Tensor, peaks: Tensor, indices: Tensor) -> None:
    rows, columns = logits.shape
    target.launch(
        _argmax, (rows,), logits, logits.stride(0), columns, peaks, indices, 8192, num_warps=512 // target.warp
    )
