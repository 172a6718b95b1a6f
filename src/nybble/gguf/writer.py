"""Writes a GGUF file tensor by tensor, in the form that llama.cpp reads."""

import os
import secrets
import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nybble.errors import InputError, ResourceError
from nybble.gguf.header import DEFAULT_ALIGNMENT, MAX_NAME_BYTES, VALUE_TYPES, TensorInfo

# These describe how some earlier file was laid out, not the model.
_LAYOUT_KEYS = {"general.alignment", "split.no", "split.count", "split.tensors.count"}


def write(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorInfo] = (),
    data: Iterable[NDArray[Any]] = (),
    *,
    types: Mapping[str, str] | None = None,
) -> None:
    """Writes one file, which appears whole or not at all.

    `data` gives each tensor's bytes in order, as one array of any dtype and shape or as several in a row, and is
    consumed lazily. A key takes its type from `types` (see `File.types`), else from a NumPy value's dtype, else as
    llama.cpp expects: uint32 for an int, int32 for a list of them, float32 for floats. Empty lists are left out.
    """
    path = Path(path)
    with _whole_or_nothing(path, sum(tensor.nbytes for tensor in tensors)) as partial, partial.open("wb") as stream:
        stream.writelines(_header(metadata, types or {}, tensors))
        _write_data(stream, tensors, iter(data))


def check_destination(path: str | os.PathLike[str], inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Refuses a path that cannot be written, or that is one of `inputs` under any name."""
    path = Path(path)
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"cannot write {path}: it is one of the inputs")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder is read-only")


@contextmanager
def _whole_or_nothing(path: Path, size: int) -> Iterator[Path]:
    check_destination(path)
    if size > (free := shutil.disk_usage(path.parent).free):
        raise ResourceError(f"cannot write {path}: it needs {size / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise ResourceError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if partial.exists():
            partial.unlink()


def _header(metadata: Mapping[str, Any], types: Mapping[str, str], tensors: Sequence[TensorInfo]) -> Iterator[bytes]:
    """The `gguf` package takes ten times as long over a vocabulary."""
    kept = {
        key: value
        for key, value in metadata.items()
        if key not in _LAYOUT_KEYS and (not _is_array(value) or len(value))
    }
    yield struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(kept))
    for key, value in kept.items():
        kind = (types.get(key) or _usual_type(value)).lower()
        if kind == "array":
            raise InputError(f"the key {key!r} holds nested arrays, which llama.cpp refuses")
        yield _strings([key])
        if _is_array(value):
            yield struct.pack("<IIQ", VALUE_TYPES.index("array"), VALUE_TYPES.index(kind), len(value))
        else:
            yield struct.pack("<I", VALUE_TYPES.index(kind))
        items = value if _is_array(value) else [value]
        yield _strings(items) if kind == "string" else np.array(items, np.dtype(kind).newbyteorder("<")).tobytes()
    offset = 0
    for tensor in tensors:
        if len(tensor.name.encode()) >= MAX_NAME_BYTES:
            raise InputError(f"the tensor name {tensor.name!r} is longer than llama.cpp's {MAX_NAME_BYTES - 1} bytes")
        rank = len(tensor.shape)
        yield _strings([tensor.name]) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], tensor.type_id, offset)
        offset += tensor.nbytes + -tensor.nbytes % DEFAULT_ALIGNMENT


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _strings(items: Iterable[str | bytes]) -> bytes:
    encoded = (item.encode("utf-8", "surrogateescape") if isinstance(item, str) else item for item in items)
    return b"".join([len(item).to_bytes(8, "little") + item for item in encoded])


def _usual_type(value: Any) -> str:
    match value:
        case str() | bytes():
            return "string"
        case np.ndarray() | np.generic():
            return str(value.dtype.name)
        case bool():
            return "bool"
        case int():
            return "uint32" if 0 <= value < 1 << 32 else "int32" if -(1 << 31) <= value < 0 else "int64"
        case float():
            return "float32"
        case [list() | tuple(), *_]:
            return "array"
        case [first, *_] if type(first) is int:
            return "int32" if all(isinstance(item, int) for item in value) else "float32"
        case [first, *_]:
            return _usual_type(first)
    raise TypeError(f"GGUF metadata cannot hold {value!r:.40}")


def _write_data(stream: BinaryIO, tensors: Sequence[TensorInfo], pieces: Iterator[NDArray[Any]]) -> None:
    stream.write(bytes(-stream.tell() % DEFAULT_ALIGNMENT))
    for tensor in tensors:
        written = 0
        while written < tensor.nbytes and (piece := next(pieces, None)) is not None:
            written += stream.write(np.ascontiguousarray(piece).data)
        if written != tensor.nbytes:
            raise ValueError(f"tensor {tensor.name!r} takes {tensor.nbytes} bytes, but {written} were given")
        stream.write(bytes(-written % DEFAULT_ALIGNMENT))
    if any(piece.size for piece in pieces):
        raise ValueError("more data was given than the tensors take")
