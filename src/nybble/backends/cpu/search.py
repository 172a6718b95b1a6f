"""The encoders on the CPU. They take NumPy's arrays, and need no PyTorch."""

import ctypes
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import numpy.typing as npt

from nybble.backends.cpu import tiles
from nybble.backends.cpu.compiler import Routine, address_of
from nybble.backends.cpu.isa import Isa, supported
from nybble.backends.cpu.language import WIDE
from nybble.formats import Format, Plain
from nybble.formats.bits import Array
from nybble.formats.codec import denormalize, normal_bytes

_LEAST_SHARE = 1 << 16  # weights: fewer take less time than waking a thread


class CpuSearch:
    """A `Search` that divides the rows of each call among `threads`."""

    def __init__(self, threads: int = 1, isa: Isa | None = None) -> None:
        self.threads, self.isa, self.weights_at_once = threads, isa or supported()[0], threads << 20
        self._pool = ThreadPoolExecutor(threads)

    def encode(self, format: Format, x: Array, w: Array, shared: Array = None) -> npt.NDArray[np.uint8]:
        x, w = np.ascontiguousarray(x), np.ascontiguousarray(w)
        (rows, columns), dtype = x.shape, "bfloat16" if x.dtype == np.int16 else x.dtype.name
        out = np.empty((rows, columns // format.block_size * normal_bytes(format)), np.uint8)
        if isinstance(format.code, Plain):
            self._run(tiles.convert, (dtype, format.code.dtype), [x, out], columns)
            return out
        given = x if shared is None else np.ascontiguousarray(shared)
        self._run(tiles.encode, (format, dtype, shared is not None), [x, given, out], w.ctypes, columns)
        if format.base3_bytes:
            out = denormalize(format, out.reshape(-1, normal_bytes(format))).reshape(rows, -1)
        return out

    def approximate(self, format: Format, x: Array, w: Array, shared: Array = None) -> npt.NDArray[np.float32]:
        x, w = np.ascontiguousarray(x), np.ascontiguousarray(w)
        given, out = x if shared is None else np.ascontiguousarray(shared), np.empty(x.shape, np.float32)
        self._run(tiles.approximate, (format, shared is not None), [x, given, out], w.ctypes)
        return out

    def _run(
        self, kernel: Routine, constants: Sequence[Hashable], arrays: Sequence[npt.NDArray[Any]], *others: Any
    ) -> None:
        """The kernel takes a count of rows, where they start in each of `arrays`, and `others`."""
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (1 + len(arrays) + len(others)))
        function, rows = signature(address_of(kernel, self.isa, *constants)), len(arrays[0])
        shares = max(1, min(self.threads, arrays[0].size // _LEAST_SHARE))
        step = -(-rows // (shares * WIDE)) * WIDE

        def share(first: int) -> None:
            function(min(step, rows - first), *(array[first:].ctypes for array in arrays), *others)

        futures = [self._pool.submit(share, first) for first in range(step, rows, step)]
        share(0)
        for future in futures:
            future.result()
