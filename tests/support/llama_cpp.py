"""llama.cpp's float32 logits for a GGUF file, through its C library in $NYBBLE_LLAMA_CPP_BIN."""

import ctypes as c
import os
import subprocess
import sys
from pathlib import Path

import numpy as np


def llama_cpp_logits(path, tokens, context=512, lora=""):
    """[tokens, vocabulary]. It runs in a process of its own, since llama.cpp aborts on what it dislikes."""
    command = [sys.executable, "-P", __file__, str(path), str(context), str(lora), *map(str, tokens)]
    result = subprocess.run(command, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return np.frombuffer(result.stdout, np.float32).reshape(len(tokens), -1).copy()


class _ModelParams(c.Structure):
    _fields_ = (("all", c.c_uint64 * 64),)


class _ContextParams(c.Structure):
    _fields_ = (
        ("n_ctx", c.c_uint32),
        ("batch_sizes", c.c_uint32 * 6),
        ("threads", c.c_int32 * 2),
        ("kinds", c.c_int32 * 4),
        ("flash_attn_type", c.c_int32),
        ("rope", c.c_float * 8),
        ("callback", c.c_void_p * 2),
        ("cache_types", c.c_int32 * 2),
        ("rest", c.c_uint64 * 64),
    )


class _Batch(c.Structure):
    _fields_ = (("n_tokens", c.c_int32), ("token", c.c_void_p), ("defaults", c.c_void_p * 4), ("logits", c.c_void_p))


def _main(path, context, lora, *tokens):
    folder = Path(os.environ["NYBBLE_LLAMA_CPP_BIN"])
    library = c.CDLL(str(next(folder.glob("libllama.*"))))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return function(*arguments)

    def handle(name, *arguments):
        pointer = call(name, c.c_void_p, *arguments)
        assert pointer, f"llama_{name} failed"
        return c.c_void_p(pointer)

    call("backend_init", None)
    model = handle("model_load_from_file", os.fsencode(path), call("model_default_params", _ModelParams))
    params = call("context_default_params", _ContextParams)
    assert (*params.cache_types, params.flash_attn_type) == (1, 1, -1), "llama_context_params has another layout"
    params.n_ctx, params.threads, params.flash_attn_type, params.cache_types = int(context), (1, 1), 0, (0, 0)
    session = handle("init_from_model", model, params)
    if lora:
        adapter, scale = handle("adapter_lora_init", model, os.fsencode(lora)), c.c_float(1)
        assert call("set_adapters_lora", c.c_int32, session, c.byref(adapter), c.c_size_t(1), c.byref(scale)) == 0

    ids, wanted = np.array(tokens, np.int32), np.ones(len(tokens), np.int8)
    assert call("decode", c.c_int32, session, _Batch(len(ids), ids.ctypes.data, logits=wanted.ctypes.data)) == 0
    size = call("vocab_n_tokens", c.c_int32, handle("model_get_vocab", model))
    sys.stdout.buffer.write(c.string_at(handle("get_logits", session), 4 * size * len(ids)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
