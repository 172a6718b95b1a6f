"""Runs one operation of ggml's CPU back end on float32 tensors, through its libraries in $NYBBLE_LLAMA_CPP_BIN."""

import ctypes as c
import os
from pathlib import Path

import torch


class _Arena(c.Structure):
    _fields_ = (("size", c.c_size_t), ("memory", c.c_void_p), ("no_alloc", c.c_bool))


def ggml(operation, *arguments, dtype=torch.float32):
    """The flat result of ggml_OPERATION(context, *arguments). Numbers are passed as 64-bit words."""
    library = c.CDLL(str(next(Path(os.environ["NYBBLE_LLAMA_CPP_BIN"]).glob("libggml-cpu.*"))))

    def call(name, *values):
        function = getattr(library, f"ggml_{name}")
        function.restype = c.c_int64
        return function(*(c.c_int64(value) if isinstance(value, int) else value for value in values))

    def copied(values):
        tensor = call("new_tensor_4d", context, 0, *[*reversed(values.shape), 1, 1, 1, 1][:4])
        c.memmove(call("get_data", tensor), values.contiguous().numpy().tobytes(), values.nbytes)
        return tensor

    call("cpu_init")
    context = call("init", _Arena(16 << 20))
    result = call(operation, context, *(copied(it) if isinstance(it, torch.Tensor) else it for it in arguments))
    graph = call("new_graph", context)
    call("build_forward_expand", graph, result)
    call("graph_compute_with_ctx", context, graph, 1)
    data = bytearray(c.string_at(call("get_data", result), call("nbytes", result)))
    call("free", context)
    return torch.frombuffer(data, dtype=dtype)
