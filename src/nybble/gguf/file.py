"""A model's GGUF file, or its shards together, mapped into memory."""

import mmap
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.errors import FormatError, InputError, naming
from nybble.gguf.header import Header, TensorInfo, parse

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """The names of all the shards that `name` is one of, in order; just `name` if it is not named like a shard."""
    if match := _SHARD_NAME.fullmatch(name):
        stem, count, suffix = match.groups()
        return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]
    return [name]


@dataclass(frozen=True)
class _Shard:
    path: Path
    memory: mmap.mmap | bytes
    header: Header


class File:
    """The metadata and tensors of a GGUF file. Given any one shard of a split model, it holds them all.

    `metadata` holds plain Python values, and `types` the file's type for each key ("uint32", "string"; for an array,
    that of its elements). `path` is the first of `paths`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        shards = _with_siblings(_map(Path(path)))
        self.paths = [shard.path for shard in shards]
        self.path = self.paths[0]
        self.version = shards[0].header.version
        self.metadata: dict[str, Any] = shards[0].header.metadata
        self.types: dict[str, str] = shards[0].header.types
        self.tensors: dict[str, TensorInfo] = {}
        self._homes: dict[str, _Shard] = {}
        for shard in shards:
            for name, tensor in shard.header.tensors.items():
                if name in self.tensors:
                    raise FormatError(f"{shard.path}: tensor {name!r} is also in {self._homes[name].path.name}")
                self.tensors[name], self._homes[name] = tensor, shard
        expected = self.metadata.get("split.tensors.count", len(self.tensors))
        if len(shards) > 1 and expected != len(self.tensors):
            raise FormatError(f"{self.path}: the shards hold {len(self.tensors)} tensors, not {expected!r:.40}")

    def data(self, name: str) -> NDArray[np.uint8]:
        """The tensor's bytes as [*shape[:-1], row bytes]: a read-only view of the file, read as it is touched."""
        memory, start, tensor = self._locate(name)
        return np.frombuffer(memoryview(memory)[start : start + tensor.nbytes], np.uint8).reshape(tensor.byte_shape)

    def release(self, name: str) -> None:
        """Drops the tensor's pages from this process's memory. Views stay valid, and would read them again."""
        memory, start, tensor = self._locate(name)
        if isinstance(memory, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and tensor.nbytes:
            into_page = start % mmap.PAGESIZE
            memory.madvise(mmap.MADV_DONTNEED, start - into_page, tensor.nbytes + into_page)

    def _locate(self, name: str) -> tuple[mmap.mmap | bytes, int, TensorInfo]:
        if name not in self.tensors:
            raise FormatError(f"{self.path} has no tensor {name!r}")
        shard = self._homes[name]
        return shard.memory, shard.header.starts[name], self.tensors[name]


def open(path: str | os.PathLike[str]) -> File:
    """Reads and checks the header; no tensor data is touched."""
    return File(path)


def _map(path: Path) -> _Shard:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        with path.open("rb") as stream:
            memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        with naming(path):
            return _Shard(path, memory, parse(memory))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _with_siblings(given: _Shard) -> list[_Shard]:
    count = given.header.metadata.get("split.count", 1)
    if count in (0, 1):  # a merged file has 0
        return [given]
    paths = [given.path.with_name(name) for name in shard_names(given.path.name)]
    if len(paths) != count or given.path not in paths:
        raise FormatError(
            f"{given.path}: it is one of {count!r:.20} shards, but is not named like NAME-00001-of-0000N.gguf"
        )
    shards = []
    for index, path in enumerate(paths):
        if not path.exists():
            raise FormatError(f"shard {index + 1} of {count} is missing: {path}")
        shard = given if path == given.path else _map(path)
        if (shard.header.metadata.get("split.no"), shard.header.metadata.get("split.count")) != (index, count):
            raise FormatError(f"{path}: its metadata does not say that it is shard {index + 1} of {count}")
        shards.append(shard)
    return shards
