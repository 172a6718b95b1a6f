"""A model's tensors in their new types, a few rows at a time. Reading, encoding and the caller's writing overlap."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nybble import gguf
from nybble.backends.encoder import Search
from nybble.encoding.rows import check_range, normalized, row_ranges
from nybble.errors import FormatError
from nybble.formats import Format
from nybble.gguf import TensorInfo
from nybble.quantizer.importance import ImportanceMatrix
from nybble.quantizer.source import check_stored, floats

Bytes = NDArray[np.uint8]
Job = Callable[[], Bytes]

_MOST_AHEAD = 1 << 28  # weights that are read and not yet written; nor are there more than the largest tensor has


def encoded(
    source: gguf.File,
    tensors: Sequence[TensorInfo],
    importance: ImportanceMatrix | None,
    finished: dict[str, Bytes],
    search: Search,
    threads: int,
) -> Iterator[Bytes]:
    """The bytes of `tensors`, in order. Those in `finished` are taken out of it."""
    weights_ahead = min(_MOST_AHEAD, max(tensor.numel for tensor in tensors))
    ahead = min(2 * threads, max(1, weights_ahead // search.weights_at_once))
    pending: deque[tuple[str, Future[Bytes]]] = deque()

    def oldest() -> Bytes:
        name, future = pending.popleft()
        piece = future.result()
        if not pending or pending[0][0] != name:
            source.release(name)
        return piece

    with ThreadPoolExecutor(threads) as pool:
        for tensor in tensors:
            ready = finished.pop(tensor.name, None)
            for job in _jobs(source, tensor, importance, search) if ready is None else [ready.view]:
                pending.append((tensor.name, pool.submit(job)))
                if len(pending) > ahead:
                    yield oldest()
        while pending:
            yield oldest()


def _jobs(source: gguf.File, tensor: TensorInfo, importance: ImportanceMatrix | None, search: Search) -> Iterator[Job]:
    if not tensor.numel:
        return
    stored, width = source.tensors[tensor.name].format, tensor.shape[-1]
    columns = importance.columns(tensor) if importance else None
    columns = np.ones((1, width), np.float32) if columns is None else columns
    matrices = source.data(tensor.name).reshape(len(columns), -1, stored.row_bytes(width))
    for matrix, w in zip(matrices, map(normalized, columns), strict=True):
        for rows in row_ranges(search, len(matrix), width):
            yield partial(_encode, search, tensor, matrix[rows], stored, w)


def _encode(search: Search, tensor: TensorInfo, rows: Bytes, stored: Format, w: NDArray[np.float32]) -> Bytes:
    if stored is tensor.format:
        check_stored(tensor, rows)
        return rows.copy()  # the file's pages may be released before this is written
    with np.errstate(invalid="ignore", over="ignore"):
        x = floats(rows, stored)
    check_range(f"tensor {tensor.name!r}", x, tensor.format, FormatError)
    return search.encode(tensor.format, x, w)
