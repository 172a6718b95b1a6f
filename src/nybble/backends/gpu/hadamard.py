"""The orthonormal Walsh-Hadamard transform, of a tile in registers and of rows in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.target import Target, ceil_div
from nybble.backends.gpu.vendor import await_inputs

_LEVELS = tl.constexpr(12)
_TILE = 1 << _LEVELS.value


@triton.jit
def transformed(x: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Of each SIZE columns of x [rows, columns]."""
    for level in tl.static_range(_LEVELS):
        if SIZE >> level > 1:
            pairs = tl.reshape(x, (x.numel >> level + 1, 2, 1 << level))
            both = tl.sum(pairs, 1, keep_dims=True)
            x = tl.reshape(both - 2.0 * tl.arange(0, 2)[None, :, None] * pairs, x.shape)
    return x * SIZE**-0.5


@triton.jit
def _hadamard(
    x: tl.tensor, out: tl.tensor, vectors: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Transforms the middle axis of x [-1, SIZE, STRIDE]. A program takes ROWS of those vectors."""
    vector = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = (vector // STRIDE * SIZE + tl.arange(0, SIZE)[None, :]) * STRIDE + vector % STRIDE
    await_inputs(PTX)
    tl.store(out + at, transformed(tl.load(x + at, vector < vectors, 0.0).to(tl.float32), SIZE), vector < vectors)


def hadamard(target: Target, x: Tensor) -> Tensor:
    """A row that is longer than a tile takes several passes, with float32 between them."""
    dtype, length = x.dtype, x.shape[1]
    for level in range(0, max(length.bit_length() - 1, 1), _LEVELS.value):
        size = min(length >> level, _TILE)
        out = torch.empty_like(x, dtype=dtype if size << level == length else torch.float32)
        vectors, rows = x.numel() // size, max(_TILE // 4 // size, 1)
        target.launch(_hadamard, (ceil_div(vectors, rows),), x, out, vectors, rows, size, 1 << level)
        x = out
    return x
