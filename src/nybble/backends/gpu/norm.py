"""RMSNorm, which also brings activations into the type and order that a matmul wants."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Norm

CHUNK = 128  # columns: four units, which four neighbouring threads bring to the matrix units


@triton.jit(do_not_specialize=["counter_count"])
def _normalize(
    x: tl.tensor, x_stride: tl.tensor, norm: tl.tensor, eps: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor,
    out: tl.tensor, columns: tl.tensor, out_columns: tl.tensor, counters: tl.tensor, counter_count: tl.tensor,
    places: tl.tensor, scales: tl.tensor,
    COPIES: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (rows, blocks of columns). With a norm or scales, one block covers the row."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if norm is not None:
        weight = tl.load(norm + column, column < columns, 0.0)
    await_inputs(PTX)
    homes: tl.tuple = ()
    for copy in tl.static_range(COPIES):
        homes += (row if places is None else tl.load(places + row * COPIES + copy).to(tl.int64),)
    y = tl.load(x + row * x_stride + column, column < columns, 0.0).to(tl.float32)
    if norm is not None:
        y *= weight * tl.rsqrt(tl.sum(y * y) / columns + eps)
    if residual is not None:
        y += tl.load(residual + row * residual_stride + column, column < columns)
    if scales is not None:
        largest = tl.max(tl.abs(y))
        scale = tl.where((largest > 2**-4) & (largest < 2**15), 1.0, tl.maximum(largest / 2**14, 1e-30))
        tl.store(scales + row, scale)
        y *= 1 / scale
    y = y.to(out.dtype.element_ty)
    if RUN:
        y = tl.reshape(tl.permute(tl.reshape(y, (BLOCK // (4 * RUN), 4, RUN // 2, 2)), 0, 2, 1, 3), (BLOCK,))
    for copy in tl.static_range(COPIES):
        tl.store(out + homes[copy] * out_columns + column, y, column < out_columns)
    if counters is not None:  # noqa: SIM102 (the first test is settled at compile time)
        if row + tl.program_id(1) == 0:
            for first in range(0, counter_count, 128):
                index = first + tl.arange(0, 128)
                tl.store(counters + index, 0, index < counter_count)


def normalize(
    target: Target,
    x: Tensor,
    norm: Norm | None,
    dtype: torch.dtype = torch.float32,
    *,
    residual: Tensor | None = None,
    padded: tuple[int, int] | None = None,
    run: int = 0,
    places: Tensor | None = None,
    counters: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """norm(x) + residual, for x [T, K].

    `padded` is a larger shape, with zeros in its spare columns and its spare rows unwritten. With `run`, each four runs
    of that many columns take turns, two values at a time. With a schedule's `places`, a token's row is written once for
    each of its visits. `counters` is cleared on the way, which saves a launch. With `scales` [T], each row is divided
    by one that makes it fit float16's range, or by 1 if it does already.
    """
    out = torch.empty(padded or x.shape, dtype=dtype, device=x.device)
    block = power_of_two(out.shape[1]) if norm or scales is not None else 2048
    target.launch(
        _normalize, (len(x), ceil_div(out.shape[1], block)),
        x, x.stride(0), *(norm or (None, None)), residual, None if residual is None else residual.stride(0),
        out, x.shape[1], out.shape[1], counters, 0 if counters is None else len(counters),
        places, scales, 1 if places is None else len(places) // len(x),
        block, run, num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return out
