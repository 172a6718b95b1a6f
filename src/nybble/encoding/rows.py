"""Encodes some rows of a matrix on a device. On the CPU that needs no PyTorch."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from nybble import backends
from nybble.backends import Device
from nybble.backends.encoder import HALF_MAX, Search
from nybble.errors import Error
from nybble.formats import Format
from nybble.formats.bits import Array, Gather
from nybble.formats.codec import normalize

_LEAST_IMPORTANCE = 1e-6  # of the mean: a column that no input ever reached still keeps its rough value
_ROWS = 16  # that the CPU encodes at once


def search_on(device: Device) -> Search:
    if not backends.is_surely_host(device):
        return backends.resolve(device).search()
    from nybble.backends.cpu.search import CpuSearch

    return CpuSearch()


def row_ranges(search: Search, rows: int, columns: int) -> Iterator[slice]:
    step = max(1, search.weights_at_once // columns // _ROWS) * _ROWS
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def check_range(name: str, x: Array, format: Format, error: type[Error]) -> None:
    """A format's scales are float16 or smaller, so weights of more than about that range would be cut off."""
    largest = _largest(x) if isinstance(x, np.ndarray) else float(x.abs().max())
    if not largest < np.inf:
        raise error(f"{name} holds NaN or infinite weights")
    if format.name not in ("F32", "BF16") and largest > HALF_MAX:
        raise error(f"{name} holds a weight of {largest:.3g}, which is too large for {format.name}")


def halves_of(format: Format, data: npt.NDArray[np.uint8]) -> npt.NDArray[np.float16]:
    """A file's bytes -> [blocks, 2]: d and m, or d twice."""
    gather = Gather.of(np.vstack([format.fields["d"], format.fields.get("m", format.fields["d"])]))
    bits = gather(normalize(format, data.reshape(-1, format.block_bytes)))
    return np.ascontiguousarray(bits, np.uint16).view(np.float16)


def normalized(importance: npt.NDArray[np.floating]) -> npt.NDArray[np.float32]:
    """[K] -> positive, and at most about 1."""
    shares = importance.astype(np.float64) / importance.max() if importance.any() else np.ones(len(importance))
    return np.asarray(shares + _LEAST_IMPORTANCE * shares.mean(), np.float32)


def _largest(x: npt.NDArray[np.generic]) -> float:
    """In magnitude. NumPy is slow at 16-bit floats, but floats of one sign order as their bits do, with NaN last."""
    signed, unsigned = x.view(f"i{x.itemsize}"), x.view(f"u{x.itemsize}")
    bits = max(int(signed.max()), int(unsigned.max()) & np.iinfo(f"i{x.itemsize}").max)
    if x.dtype == np.int16:
        return float(np.uint32(bits << 16).view(np.float32))
    return float(np.array(bits, unsigned.dtype).view(x.dtype))
