"""A checkpoint's files: its JSON, and tensors that are described now and read later."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nybble.errors import FormatError, UnsupportedError

MAX_JSON_BYTES = 256 << 20  # the largest tokenizers take about 35 MB


@dataclass(frozen=True)
class Source:
    shape: tuple[int, ...]
    type: str  # as safetensors and GGUF name it
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(tuple(values.shape), "F32", values.float)

    @classmethod
    def stacked(cls, parts: Sequence["Source"]) -> Self:
        return cls((len(parts), *parts[0].shape), parts[0].type, lambda: torch.stack([part.load() for part in parts]))

    def map(self, function: Callable[[Tensor], Tensor], **changes: Any) -> Self:
        return replace(self, load=lambda: function(self.load()), **changes)

    def rows(self, axis: int, part: slice) -> Self:
        shape = (*self.shape[:axis], len(range(self.shape[axis])[part]), *self.shape[axis + 1 :])
        return self.map(lambda values: values[(slice(None),) * axis + (part,)], shape=shape)

    def read(self) -> Tensor:
        try:
            return self.load().contiguous()
        finally:
            _open.cache_clear()  # so that the file's pages go when the tensor does


def read_json(path: Path) -> dict[str, Any]:
    """An empty object if there is no such file."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_JSON_BYTES:
        raise FormatError(f"{path.name} is larger than {MAX_JSON_BYTES >> 20} MiB")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FormatError(f"{path.name} does not hold a JSON object")
    return value


def read_tensors(folder: Path, files: Sequence[Path] = ()) -> dict[str, Source]:
    """By the checkpoint's own names, with FP8 weights multiplied out."""
    tensors: dict[str, Source] = {}
    for path in files or _weight_files(folder):
        file = _open(path)
        for name in file.keys():  # noqa: SIM118 (it is not a mapping)
            if name in tensors:
                raise FormatError(f"tensor {name!r:.100} is in two files, one of them {path.name}")
            record = file.get_slice(name)
            tensors[name] = Source(tuple(record.get_shape()), record.get_dtype(), partial(_read, path, name))
    _open.cache_clear()
    for name in [name for name in tensors if tensors[name].type.startswith("F8") and f"{name}_scale_inv" in tensors]:
        scales = tensors.pop(f"{name}_scale_inv")
        tensors[name] = tensors[name].map(partial(_scaled, name, scales), type="F32")
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    """A folder may hold a second copy of the weights under other names."""
    index = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(index, dict) and not (folder / "model.safetensors").exists():
        return sorted({folder / Path(str(name)).name for name in index.values()})
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))
    if not paths:
        raise FormatError("there is no .safetensors file")
    return [folder / "model.safetensors"] if folder / "model.safetensors" in paths else paths


@lru_cache(maxsize=1)
def _open(path: Path) -> Any:
    if not path.is_file():
        raise FormatError(f"{path.name} is missing")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise FormatError(f"{path.name} is truncated, damaged or a Git LFS pointer: {error}") from error


def _read(path: Path, name: str) -> Tensor:
    values: Tensor = _open(path).get_tensor(name)
    return values


def _scaled(name: str, scales: Source, codes: Tensor) -> Tensor:
    """One scale for the matrix, or one for each tile of it."""
    factors = scales.load().float()
    for axis, (size, tiles) in enumerate(zip(codes.shape, scales.shape, strict=False)):
        if not tiles or size % tiles:
            raise UnsupportedError(f"the scales of tensor {name!r:.100} do not tile it evenly")
        factors = factors.repeat_interleave(size // tiles if tiles > 1 else 1, axis)
    return codes.float().mul_(factors)
