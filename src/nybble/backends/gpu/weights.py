"""Weights on the device: the reorder into streams, and the kernel that expands rows of them."""

from collections.abc import Callable
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.decode import weights
from nybble.backends.gpu.streams import Constant, Streams, load_units
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.tuples import stack
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Matrix
from nybble.formats import Format, Plain, codec
from nybble.formats.layout import NIBBLE_WISE, UNIT, Layout, float_layout, reorder

_BYTES_AT_ONCE = 32 << 20  # bounds the reorder's temporaries, which are about 16 times this
_ELEMENTS = {1: torch.uint8, 2: torch.int16}  # by a unit's or block's bytes; otherwise words


@cache
def layout_of(format: Format) -> Layout:
    if isinstance(format.code, Plain):
        return float_layout(format)
    layout = reorder(format, NIBBLE_WISE).layout
    # With a power of two for the code of zero, scale * zero needs no rounding.
    lift = power_of_two(int(layout.zero)) - int(layout.zero) if layout.table else 0
    table = tuple(code + lift for code in layout.table)
    return layout._replace(zero=layout.zero + lift, largest=layout.largest + lift, table=table)


def is_small(format: Format) -> bool:
    """Whether a unit's codes fit four registers."""
    return layout_of(format).low_bytes + layout_of(format).high_bytes <= 16


def units_of(matrix: Matrix) -> int:
    return ceil_div(matrix.columns, UNIT)


def empty_streams(format: Format, rows: tuple[int, ...], columns: int, device: torch.device) -> tuple[Tensor, ...]:
    """Those of the four streams that the format has, each [*rows, elements]."""
    layout = layout_of(format)
    blocks = ceil_div(columns, UNIT) // layout.block_units
    dtypes = [_ELEMENTS.get(size, torch.int32) for size in layout[1:5]]
    return tuple(
        torch.empty((*rows, blocks * size // dtype.itemsize), dtype=dtype, device=device)
        for size, dtype in zip(layout.stream_bytes, dtypes, strict=True)
        if size
    )


def as_argument(format: Format, streams: tuple[Tensor, ...]) -> Streams:
    sizes, grid, layout = _constants(format, streams[0].device)
    present = iter(streams)
    return Streams._make([*(next(present) if size else None for size in sizes), grid, layout])


@cache
def _constants(format: Format, device: torch.device) -> tuple[tuple[int, ...], Tensor | None, Any]:
    layout = layout_of(format)
    words = torch.tensor(_grid_words(format), device=device) if layout.kind == "grid" else None
    return layout.stream_bytes, words, Constant(layout)


def _grid_words(format: Format) -> npt.NDArray[np.int32]:
    layout, nibbles = layout_of(format), reorder(format, NIBBLE_WISE).grid
    assert nibbles is not None
    if layout.low_bytes == 4:
        return nibbles.view(np.int32)
    codes = np.array(layout.table, np.uint8)[nibbles[:, None] >> 4 * np.arange(4) & 15]
    return np.frombuffer(codes, np.int32)


def store(data: npt.NDArray[Any], format: Format, shape: tuple[int, ...], device: torch.device) -> Matrix:
    streams = empty_streams(format, shape[:-1], shape[-1], device)
    if data.size:
        rows = data.reshape(-1, data.shape[-1])
        step = ceil_div(_BYTES_AT_ONCE, rows.shape[1])
        for first in range(0, len(rows), step):
            chunk = torch.tensor(rows[first : first + step], device=device)
            for stream, part in zip(streams, _split(chunk, format), strict=True):
                stream.view(torch.uint8).view(len(rows), -1)[first : first + step] = part.reshape(len(chunk), -1)
    # Kernels read weights without waiting for the work before them.
    torch.get_device_module(device).synchronize(device)
    return Matrix(format, shape, streams)


def _split(rows: Tensor, format: Format) -> list[Tensor]:
    if isinstance(format.code, Plain):
        return [torch.nn.functional.pad(rows, (0, -rows.shape[1] % (UNIT * format.block_bytes)))]
    constant = partial(torch.as_tensor, device=rows.device)
    plan = reorder(format, NIBBLE_WISE)
    joined = plan.forward(codec.normalize(format, rows.view(-1, format.block_bytes), constant), constant)
    return list(torch.split(joined.to(torch.uint8), [size for size in plan.layout.stream_bytes if size], 1))


def fetch(matrix: Matrix) -> npt.NDArray[Any]:
    format, shape = matrix.format, (*matrix.shape[:-1], matrix.format.row_bytes(matrix.columns))
    if not prod(shape):
        return np.empty(shape, np.uint8)
    streams = [stream.view(torch.uint8) for stream in matrix.streams]
    if isinstance(format.code, Plain):
        return streams[0][..., : shape[-1]].to("cpu", copy=True).numpy()
    plan, constant = reorder(format, NIBBLE_WISE), partial(torch.as_tensor, device=streams[0].device)
    blocks = prod(matrix.shape) // format.block_size
    chunks = zip(
        *(torch.split(stream.view(blocks, -1), _BYTES_AT_ONCE // format.block_bytes) for stream in streams), strict=True
    )
    normal = [plan.backward(torch.cat(chunk, 1), constant).to(torch.uint8).cpu().numpy() for chunk in chunks]
    return np.reshape(codec.denormalize(format, np.concatenate(normal)), shape)


@triton.jit(do_not_specialize=["first_row", "count", "rows"])
def _expand(
    w: Streams, ids: tl.tensor, out: tl.tensor, first_row: tl.tensor, count: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, scale: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """out [count, columns] takes the rows `ids`, or those from `first_row`. A program owns ROWS x LANES units."""
    units = tl.cdiv(columns, 32)
    tiles = tl.cdiv(units, LANES)
    first, first_unit = (tl.program_id(0) // tiles).to(tl.int64) * ROWS, tl.program_id(0) % tiles * LANES
    unit, row = first_unit + tl.arange(0, LANES)[None, :], tl.arange(0, ROWS)[:, None]
    if ids is None:
        source = first_row + first
    else:
        await_inputs(PTX)
        source = tl.load(ids + first).to(tl.int64)
    live = (first + row < count) & (source >= 0) & (source < rows) & (unit < units)
    values = stack(weights(w, load_units(w, source * units, row * units + unit, 0, live), tl.float32, PTX))
    values = tl.reshape((values * scale).to(out.dtype.element_ty), (ROWS, LANES * 32))
    if ids is None:
        await_inputs(PTX)
    column = first_unit * 32 + tl.arange(0, LANES * 32)[None, :]
    tl.store(out + first * columns + row * columns + column, values, (column < columns) & (first + row < count))


def expand(
    target: Target, matrix: Matrix, out: Tensor, *, first_row: int = 0, ids: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """Fills out [count, K] with the rows `ids`, or with those from `first_row` on, counted through all experts."""
    target.launch(_expand, *_expand_arguments(matrix, out, first_row, ids, scale))
    return out


def expansion(target: Target, matrix: Matrix, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Each call gives all of a matrix [N, K] in a new tensor, for much less of the host's time than `expand` takes."""
    empty = partial(torch.empty, matrix.shape, dtype=dtype, device=target.device)
    grid, w, _, out, *sizes = _expand_arguments(matrix, empty(), 0, None, 1.0)
    launch = target.prepare(_expand, grid, w, None, out, *sizes)

    def expanded() -> Tensor:
        launch(w, None, out := empty(), *sizes)
        return out

    return expanded


def _expand_arguments(matrix: Matrix, out: Tensor, first_row: int, ids: Tensor | None, scale: float) -> tuple[Any, ...]:
    """The grid comes first."""
    rows, lanes = (8, 32) if ids is None else (1, 128)
    grid = (ceil_div(len(out), rows) * ceil_div(units_of(matrix), lanes),)
    w = as_argument(matrix.format, matrix.streams)
    return grid, w, ids, out, first_row, len(out), prod(matrix.shape[:-1]), matrix.columns, scale, rows, lanes
