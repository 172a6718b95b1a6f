"""ggml's CPU back end, through the libraries of a llama.cpp build."""

import ctypes as c
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SILENCE = c.CFUNCTYPE(None, c.c_int, c.c_char_p, c.c_void_p)(lambda level, text, data: None)


class _Arena(c.Structure):
    _fields_ = (("size", c.c_size_t), ("memory", c.c_void_p), ("no_alloc", c.c_bool))


class Ggml(ExitStack):
    """Calling it calls ggml_NAME, with integers as 64-bit words. What it has made is freed on exit."""

    def __init__(self, folder: Path, threads: int = 1) -> None:
        super().__init__()
        self.library = c.CDLL(str(next(folder.glob("libggml-cpu.*"))))
        self("log_set", _SILENCE, 0)
        self.backend = self._owned("backend_free", self("backend_cpu_init"))
        self("backend_cpu_set_n_threads", self.backend, threads)

    def __call__(self, name: str, *arguments: Any) -> int:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c.c_bool if "supports" in name else c.c_int64
        return function(*(c.c_int64(value) if isinstance(value, int) else value for value in arguments))

    def tensor(self, data: NDArray[Any], shape: tuple[int, ...], type: int = 0, buffer_type: int = 0) -> int:
        """Or 0, if that type of buffer cannot multiply such weights."""
        context = self._context()
        tensor = self("new_tensor_4d", context, type, *[*reversed(shape), 1, 1, 1, 1][:4])
        self._allocate(context, buffer_type)
        if not buffer_type or self._multiplies(tensor, shape[-1]):
            self("backend_tensor_set", tensor, np.ascontiguousarray(data).ctypes, 0, data.nbytes)
            return tensor
        return 0

    def weights(self, data: NDArray[Any], shape: tuple[int, int], type: int) -> int:
        """As llama.cpp loads them: repacked, where ggml has quicker kernels for that."""
        address = self("backend_reg_get_proc_address", self("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
        extras = c.CFUNCTYPE(c.POINTER(c.c_int64), c.c_int64)(address)(self("backend_get_device", self.backend))
        buffer_types = [*takewhile(bool, (extras[index] for index in count())), 0]
        return next(filter(None, (self.tensor(data, shape, type, buffer_type) for buffer_type in buffer_types)))

    def graph(self, operation: str, *arguments: Any) -> tuple[Callable[[], object], int]:
        """What computes ggml_OPERATION(context, *arguments), and the tensor that it fills."""
        context = self._context()
        result, graph = self(operation, context, *arguments), self("new_graph", context)
        self("build_forward_expand", graph, result)
        self._allocate(context)
        return lambda: self("backend_graph_compute", self.backend, graph), result

    def read(self, tensor: int) -> bytearray:
        return bytearray(c.string_at(self("get_data", tensor), self("nbytes", tensor)))

    def _multiplies(self, weights: int, columns: int) -> bool:
        context = self._context()
        product = self("mul_mat", context, weights, self("new_tensor_2d", context, 0, columns, 1))
        return bool(self("backend_supports_op", self.backend, product))

    def _context(self) -> int:
        return self._owned("free", self("init", _Arena(1 << 20, None, True)))

    def _allocate(self, context: int, buffer_type: int = 0) -> None:
        buffer_type = buffer_type or self("backend_cpu_buffer_type")
        self._owned("backend_buffer_free", self("backend_alloc_ctx_tensors_from_buft", context, buffer_type))

    def _owned(self, free: str, address: int) -> int:
        self.callback(self, free, address)
        return address
