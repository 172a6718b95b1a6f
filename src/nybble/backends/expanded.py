"""PyTorch's own matrix products, on weights that are expanded a bounded piece at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nybble.backends.base import Backend
from nybble.backends.records import Matrix

# On a CPU a piece should still be in the cache when it is multiplied.
CPU_BYTES, GPU_BYTES = 4 << 20, 256 << 20


def multiply(backend: Backend, x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    """Fills out [T, N], which has the type of x [T, K] or is float32."""
    for columns, weights in _pieces(backend, matrix, 0, x.dtype, out):
        if out.dtype == x.dtype:
            torch.mm(x, weights.T, out=columns)
        else:
            torch.mm(x, weights.T, out.dtype, out=columns)
    return out


def multiply_transposed(backend: Backend, y: Tensor, matrix: Matrix, expert: int = 0) -> Tensor:
    """[T, N] -> [T, K], in the type of y: y times one expert's weights, and not their transpose."""
    narrows = not y.is_cpu and backend.precision in ("fast", "bf16")
    operand, total = y.to(torch.bfloat16 if narrows else torch.float32), None
    for columns, weights in _pieces(backend, matrix, expert, operand.dtype, operand):
        product = torch.mm(columns, weights, out=operand.new_empty(0))  # autocast leaves this form alone
        total = product if total is None else total.float().add_(product)
    return y.new_zeros(len(y), matrix.columns) if total is None else total.to(y.dtype)


def _pieces(
    backend: Backend, matrix: Matrix, expert: int, dtype: torch.dtype, wide: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Some columns of wide [T, N], and those rows of the weights."""
    fitting = (CPU_BYTES if wide.is_cpu else GPU_BYTES) // max(matrix.columns * dtype.itemsize, 1)
    step = fitting // 256 * 256 or 64  # whole tiles of the library's
    for first in range(0, matrix.rows, step):
        rows = range(first, min(first + step, matrix.rows))
        columns = wide if step >= matrix.rows else wide[:, first : rows.stop]
        yield columns, backend.dequantize_rows(matrix, expert, rows, dtype)
