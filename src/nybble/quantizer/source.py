"""What the quantiser reads: a GGUF file, or a safetensors checkpoint that passes for one."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import formats, gguf, hub
from nybble.encoding.rows import check_range, halves_of
from nybble.errors import FormatError
from nybble.formats import Format

_VIEWS = {"F32": np.float32, "F16": np.float16, "BF16": np.int16}


def open_source(model: str | os.PathLike[str]) -> gguf.File:
    path = hub.resolve(model)
    if not path.is_dir():
        return gguf.open(path)
    from nybble.quantizer.convert import Checkpoint

    return Checkpoint(path)


def floats(rows: NDArray[np.uint8], stored: Format) -> NDArray[Any]:
    """A file's bytes [N, row bytes] -> weights [N, K], as a `Search` takes them."""
    if stored in formats.FLOATS:
        return rows.view(_VIEWS[stored.name])
    return np.reshape(formats.decode(stored, rows.reshape(-1, stored.block_bytes)), (len(rows), -1))


def check_stored(tensor: gguf.TensorInfo, rows: NDArray[np.uint8]) -> None:
    """Refuses NaN and infinite weights. In blocks, they come from a float16."""
    if rows.size and (tensor.format in formats.FLOATS or "d" in tensor.format.fields):
        values = floats(rows, tensor.format) if tensor.format in formats.FLOATS else halves_of(tensor.format, rows)
        check_range(f"tensor {tensor.name!r}", values, tensor.format, FormatError)


def check_weights(source: gguf.File) -> None:
    """Before a model is run, in which a NaN would first show in some other tensor's inputs."""
    for name, tensor in source.tensors.items():
        check_stored(tensor, source.data(name))
        source.release(name)
