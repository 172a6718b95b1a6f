"""Importance matrices, in llama.cpp's GGUF form and its older .dat form."""

import io
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nybble import gguf
from nybble.errors import FormatError, InputError
from nybble.gguf import TensorInfo
from nybble.gguf.header import MAX_RECORDS

Floats = NDArray[np.float32]


class Entry(NamedTuple):
    sums: Floats  # [experts, columns]: of each input's squares. A .dat file has all experts in one row
    counts: Floats  # [experts, 1]: how many inputs those were


@dataclass(frozen=True)
class ImportanceMatrix:
    entries: dict[str, Entry]  # by the weight's name
    datasets: list[str]
    chunk_count: int
    chunk_size: int

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        path = Path(path)
        if not path.is_file():
            raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        with path.open("rb") as stream:
            # The older form has no magic, but starts with a small count.
            is_legacy = 0 < int.from_bytes(stream.read(4), "little") <= MAX_RECORDS
        matrix = cls(*(_read_legacy(path) if is_legacy else _read_gguf(path)))
        for name, entry in matrix.entries.items():
            if not all((np.isfinite(values) & (values >= 0)).all() for values in entry):
                raise FormatError(f"{path}: the importance of {name!r:.80} is negative, NaN or infinite")
        return matrix

    def write(self, path: str | os.PathLike[str]) -> None:
        metadata = {
            "general.type": "imatrix",
            "imatrix.datasets": self.datasets,
            "imatrix.chunk_count": self.chunk_count,
            "imatrix.chunk_size": self.chunk_size,
        }
        arrays: dict[str, Floats] = {}
        for name, (sums, counts) in sorted(self.entries.items()):
            arrays |= {f"{name}.in_sum2": sums, f"{name}.counts": counts}
        records = [TensorInfo.of(name, "F32", values.shape) for name, values in arrays.items()]
        gguf.write(path, metadata, records, arrays.values())

    def columns(self, tensor: TensorInfo) -> Floats | None:
        """[experts, columns]: the mean square of each input, or ones for an expert that had none."""
        if tensor.name not in self.entries:
            return None
        sums, counts = self.entries[tensor.name]
        means: Floats = np.divide(sums, counts, out=np.ones_like(sums), where=counts > 0)
        return means.reshape(-1, tensor.shape[-1])

    def check(self, tensors: Iterable[TensorInfo]) -> None:
        """Refuses a matrix that was made for another model."""
        sizes = {tensor.name: math.prod(tensor.shape[:-2]) * tensor.shape[-1] for tensor in tensors}
        for name, entry in self.entries.items():
            # A tied model has no output of its own, so only the layers' entries must have a tensor.
            if (name in sizes or name.startswith("blk.")) and sizes.get(name) != entry.sums.size:
                has = f"needs {sizes[name]}" if name in sizes else "has no such tensor"
                raise InputError(
                    f"the importance matrix is for another model: it has {entry.sums.size} values for {name!r:.80}, "
                    f"and this model {has}"
                )
        if not sizes.keys() & self.entries.keys():
            raise InputError("the importance matrix is for another model: it names none of this model's tensors")


_Contents = tuple[dict[str, Entry], list[str], int, int]


def _read_gguf(path: Path) -> _Contents:
    file = gguf.open(path)
    entries = {}
    for name in [name.removesuffix(".in_sum2") for name in file.tensors if name.endswith(".in_sum2")]:
        parts = f"{name}.in_sum2", f"{name}.counts"
        sums, counts = (file.data(part) for part in parts)
        if any(file.tensors[part].format.name != "F32" for part in parts) or not counts.size or sums.size % counts.size:
            raise FormatError(f"{path}: the sums and counts of {name!r} do not fit together")
        entries[name] = Entry(*(part.view(np.float32).reshape(counts.size // 4, -1) for part in (sums, counts)))
    if not entries:
        raise FormatError(f"{path} is not an importance matrix")

    def value(key: str, default: Any) -> Any:
        found = file.metadata.get(f"imatrix.{key}")
        return found if type(found) is type(default) else default

    return entries, [str(name) for name in value("datasets", [])], value("chunk_count", 0), value("chunk_size", 0)


def _read_legacy(path: Path) -> _Contents:
    size = path.stat().st_size

    def take(stream: io.BufferedReader, count: int) -> bytes:
        if stream.tell() + count > size:
            raise FormatError(f"{path} is truncated, or is not an importance matrix")
        return stream.read(count)

    def number(stream: io.BufferedReader) -> int:
        return int.from_bytes(take(stream, 4), "little")

    def text(stream: io.BufferedReader) -> str:
        return take(stream, number(stream)).decode(errors="replace")

    with path.open("rb") as stream:
        entries = {}
        for _ in range(number(stream)):
            name, calls = text(stream), number(stream)
            sums = np.frombuffer(take(stream, 4 * number(stream)), np.float32)
            entries[name] = Entry(sums[None], np.full((1, 1), max(calls, 1), np.float32))
        chunk_count = number(stream) if stream.tell() < size else 0
        return entries, [text(stream)] if stream.tell() < size else [], chunk_count, 0
