"""From a file's blocks to panels and back, and from panels to float rows."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends.cpu import products, words
from nybble.backends.cpu.coding import Coding
from nybble.backends.cpu.compiler import address_of
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import Array, Lanes, Pointer, Record, call, local, loop, scratch, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.operands import DECODED_BYTES
from nybble.backends.cpu.panels import ROWS, cell_widths, grid_of, reorder_of
from nybble.backends.cpu.runtime import aligned_bytes, empty, run
from nybble.backends.cpu.values import F32, I8, I16, I32, Value, minimum, size_of
from nybble.backends.records import Matrix
from nybble.formats import Format
from nybble.formats.codec import denormalize, normalize
from nybble.formats.layout import UNIT

Bytes = npt.NDArray[np.uint8]

_PIECE_BYTES = 1 << 22  # reordered at a time, so that temporaries stay in the cache
_MOST_CELLS = 128


class _Side(NamedTuple):
    """Where a block's cells are: at address + panel * panel_stride + block * block_stride + offset + row * stride."""

    address: int
    panel_stride: int
    block_stride: int
    cells: Tensor  # int32 [cells, 3]: width, offset, stride


def store(isa: Isa, data: npt.NDArray[Any], format: Format, shape: tuple[int, ...]) -> Matrix:
    """The one stream is uint8 [experts, panels, bytes]."""
    layout, count = reorder_of(format).layout, _blocks(format, shape)
    scales_bytes = words.scales_bytes(count) if layout.kind == "float" else 0
    resident = prod(shape[:-2]), -(-shape[-2] // ROWS), count * ROWS * sum(layout.stream_bytes) + scales_bytes
    stream = torch.from_numpy(aligned_bytes(prod(resident))).view(resident)
    if shape[-2] % ROWS:
        stream[:, -1] = 0
    for rows, panels in _pieces(data, stream):
        blocks = normalize(format, np.ascontiguousarray(rows).reshape(-1, format.block_bytes)).reshape(len(rows), -1)
        if padding := -blocks.shape[1] % reorder_of(format).file_bytes:
            blocks = np.pad(blocks, [(0, 0), (0, padding)])
        _reorder(isa, format, np.ascontiguousarray(blocks), panels, forward=True)
        if scales_bytes:
            run(isa, [Launch(isa, words.store_scales, len(panels), Fixed(layout), panels, count)])
    return Matrix(format, shape, (stream,))


def fetch(isa: Isa, matrix: Matrix) -> Bytes:
    format, file_bytes = matrix.format, reorder_of(matrix.format).file_bytes
    data = np.empty((*matrix.shape[:-1], format.row_bytes(matrix.columns)), np.uint8)
    for rows, panels in _pieces(data, matrix.streams[0]):
        blocks = np.empty((len(rows), _blocks(format, matrix.shape) * file_bytes), np.uint8)
        _reorder(isa, format, blocks, panels, forward=False)
        rows[:] = denormalize(format, blocks.reshape(-1, file_bytes)).reshape(len(rows), -1)[:, : rows.shape[1]]
    return data


def _blocks(format: Format, shape: tuple[int, ...]) -> int:
    return -(-shape[-1] // max(UNIT, format.block_size))


def _pieces(data: Bytes, stream: Tensor) -> Iterator[tuple[Bytes, Tensor]]:
    """Some rows of the file, and their panels."""
    if data.size:
        step = -(-_PIECE_BYTES // stream.shape[2])
        for rows, panels in zip(data if data.ndim == 3 else [data], stream, strict=True):
            for first in range(0, len(panels), step):
                yield rows[first * ROWS : (first + step) * ROWS], panels[first : first + step]


def _reorder(isa: Isa, format: Format, rows: Bytes, panels: Tensor, forward: bool) -> None:
    reorder, row_bytes = reorder_of(format), rows.shape[1]
    file_cells, panel_cells, moves = _tables(format, row_bytes, forward)
    file = _Side(rows.ctypes.data, ROWS * row_bytes, reorder.file_bytes, file_cells)
    resident = _Side(panels.data_ptr(), panels.shape[1], ROWS * sum(reorder.layout.stream_bytes), panel_cells)
    sides = (file, resident) if forward else (resident, file)
    run(isa, [Launch(isa, _move_bits, len(panels), *sides, moves, len(rows), row_bytes // reorder.file_bytes)])


@cache
def _tables(format: Format, row_bytes: int, forward: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The cells of both sides, and the reorder's moves between bytes merged into moves between cells."""
    reorder = reorder_of(format)
    in_file = [4] * (reorder.file_bytes // 4) + [width for width in (2, 1) if reorder.file_bytes & width]
    in_panel = cell_widths(reorder.layout)
    sources, targets = (
        [(cell, 8 * byte) for cell, width in enumerate(widths) for byte in range(width)]
        for widths in ((in_file, in_panel) if forward else (in_panel, in_file))
    )
    gather = reorder.forward if forward else reorder.backward
    masks: dict[tuple[int, int, int], int] = defaultdict(int)
    for move, byte in zip(*np.nonzero(gather.mask), strict=True):
        (source, source_bit), (target, target_bit) = sources[gather.byte[move, byte]], targets[byte]
        left = 16 - int(gather.shift[move, byte]) + target_bit - source_bit
        masks[source, target, left] |= int(gather.mask[move, byte]) << target_bit
    tables = (
        [(width, end - width, row_bytes) for width, end in zip(in_file, accumulate(in_file), strict=True)],
        [(width, ROWS * (end - width), width) for width, end in zip(in_panel, accumulate(in_panel), strict=True)],
        [(source, target, max(left, 0), max(-left, 0), mask) for (source, target, left), mask in masks.items()],
    )
    file_cells, panel_cells, moves = (torch.from_numpy(np.array(table).astype(np.int32)) for table in tables)
    return file_cells, panel_cells, moves


def _move_bits(
    isa: Isa, panel: Value, source: Record, target: Record, moves: Array, rows: Value, blocks: Value
) -> None:
    """One kernel for every format and both directions. It spreads cells over vectors, moves bits, and writes cells."""
    before, after = local(_MOST_CELLS, ROWS, dtype=I32), local(_MOST_CELLS, ROWS, dtype=I32)

    def places(side: Record, block: Value) -> Iterator[tuple[Value, Value, Pointer, Any]]:
        start = Pointer.of(side.address) + panel * side.panel_stride + block * side.block_stride
        for cell in loop(side.cells.shape[0]):
            width, offset, stride = (side.cells[cell, column] for column in range(3))
            for dtype in (I32, I16, I8):
                with when(width == size_of(dtype)):
                    for row in loop(minimum(rows - panel * ROWS, ROWS)):
                        yield cell, row, start + offset + row * stride, dtype

    for block in loop(blocks):
        for cell, row, place, dtype in places(source, block):
            before[cell, row] = place.load(dtype).widen(I32)
        for cell in loop(target.cells.shape[0]):
            after[cell, Lanes()] = 0
        for move in loop(moves.shape[0]):
            old, new, left, right, mask = (moves[move, column] for column in range(5))
            after[new, Lanes()] |= before[old, Lanes()] << left >> right & mask
        for cell, row, place, dtype in places(target, block):
            place.store(after[cell, row].to(dtype))


class _Decoder(NamedTuple):
    panels: Tensor
    grid: Tensor
    unpack: int


def _decoder(isa: Isa, matrix: Matrix) -> _Decoder:
    unpack = address_of(products.direct, isa, reorder_of(matrix.format).layout, Coding(), 0, 1)
    return _Decoder(matrix.streams[0], grid_of(matrix.format), unpack)


def dequantize(isa: Isa, matrix: Matrix) -> Tensor:
    experts, panels, _ = matrix.streams[0].shape
    out = empty(experts, matrix.rows, matrix.columns)
    run(isa, [Launch(isa, _dequantize, experts * panels, _decoder(isa, matrix), out)])
    return out.view(matrix.shape)


def some_rows(matrix: Matrix, expert: int, rows: range) -> Matrix:
    """A view; `rows` starts a panel."""
    panels = matrix.streams[0][expert, None, rows.start // ROWS : -(-rows.stop // ROWS)]
    return Matrix(matrix.format, (len(rows), matrix.columns), (panels,))


def embedding(isa: Isa, ids: Tensor, matrix: Matrix, scale: float) -> Tensor:
    out = empty(len(ids), matrix.columns)
    run(isa, [Launch(isa, _embedding, len(ids), _decoder(isa, matrix), ids, matrix.rows, float(scale), out)])
    return out


def _dequantize(isa: Isa, task: Value, decoder: Record, out: Array) -> None:
    expert, panel = task // decoder.panels.shape[1], task % decoder.panels.shape[1]
    for first, count, chunk in _chunks(decoder, decoder.panels[expert, panel], out.shape[2]):
        for row in loop(minimum(out.shape[1] - panel * ROWS, ROWS)):
            for column in loop(count):
                out[expert, panel * ROWS + row, first + column] = chunk[column, row]


def _embedding(isa: Isa, token: Value, decoder: Record, ids: Array, rows: Value, scale: Value, out: Array) -> None:
    row = ids[token]
    inside = (row >= 0) & (row < rows)
    with when(inside):
        for first, count, chunk in _chunks(decoder, decoder.panels[0, row // ROWS], out.shape[1]):
            for column in loop(count):
                out[token, first + column] = chunk[column, row % ROWS] * scale
    with when(~inside):
        for column in loop(out.shape[1]):
            out[token, column] = 0


def _chunks(decoder: Record, panel: Array, columns: Value) -> Iterator[tuple[Value, Value, Array]]:
    """The first column of each chunk, how many it has, and its weights [columns, 16]."""
    width, chunk = Coding().chunk * UNIT, scratch(DECODED_BYTES)
    for first in loop(0, columns, width):
        count = minimum(columns - first, width)
        call(
            decoder.unpack,
            panel.pointer,
            decoder.grid.pointer,
            first // UNIT,
            chunk,
            (count + UNIT - 1) // UNIT,
            0,
            0,
            0,
        )
        yield first, count, chunk.array(F32, width, ROWS)
