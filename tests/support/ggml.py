"""Runs one operation of ggml's CPU back end on float32 tensors, through its libraries in $NYBBLE_LLAMA_CPP_BIN."""

import os
from pathlib import Path

import torch

from benchmarks.ggml import Ggml


def ggml(operation, *arguments, dtype=torch.float32):
    """The flat result of ggml_OPERATION(context, *arguments). Numbers are passed as 64-bit words."""
    with Ggml(Path(os.environ["NYBBLE_LLAMA_CPP_BIN"])) as library:
        copies = (library.tensor(it.numpy(), it.shape) if isinstance(it, torch.Tensor) else it for it in arguments)
        compute, result = library.graph(operation, *copies)
        compute()
        return torch.frombuffer(library.read(result), dtype=dtype)
