"""Turns a Hugging Face safetensors checkpoint into a GGUF file that llama.cpp loads too."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from nybble import gguf
from nybble.cache_folder import cache_dir
from nybble.errors import FormatError, InputError, ResourceError
from nybble.progress import progress
from nybble.quantizer.convert.checkpoint import Checkpoint, model_name
from nybble.quantizer.recipes import find_recipe, plan

__all__ = ["Checkpoint", "cached_gguf", "convert"]

_TYPES = ("F32", "F16", "BF16", "Q8_0")
_WEIGHTS_AT_ONCE = 1 << 20
_SOURCES = (".safetensors", ".json", ".jinja", ".model")


def convert(folder: str | os.PathLike[str], out: str | os.PathLike[str], type: str = "Q8_0") -> None:
    """Matrices take `type`, except that MXFP4 ones stay as they are. The file appears whole or not at all."""
    if type not in _TYPES:
        raise InputError(f"type is {type!r}, and must be one of {', '.join(_TYPES)}")
    checkpoint, recipe = Checkpoint(folder), find_recipe(type)
    packed = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.format.block_size > 1}
    tensors = [packed.get(item.name, item) for item in plan(recipe, checkpoint.metadata, checkpoint.tensors.values())]
    metadata = checkpoint.metadata | {"general.file_type": recipe.file_type, "general.quantization_version": 2}

    def pieces(advance: Callable[[float], None]) -> Iterator[NDArray[Any]]:
        for tensor in tensors:
            yield from [checkpoint.data(tensor.name)] if tensor.name in packed else _encoded(checkpoint, tensor)
            advance(tensor.numel)

    with progress(f"Converting {model_name(checkpoint.path)} to {type}", sum(t.numel for t in tensors)) as advance:
        gguf.write(out, metadata, tensors, pieces(advance))


def _encoded(checkpoint: Checkpoint, tensor: gguf.TensorInfo) -> Iterator[NDArray[Any]]:
    from gguf import GGMLQuantizationType, quantize

    columns = tensor.shape[-1]
    largest = torch.finfo(torch.float32 if tensor.format.name in ("F32", "BF16") else torch.float16).max
    for rows in torch.split(checkpoint.values(tensor.name).view(-1, columns), max(1, _WEIGHTS_AT_ONCE // columns)):
        if not rows.abs().max().item() <= largest:
            raise FormatError(f"tensor {tensor.name!r} holds a NaN, or a weight too large for {tensor.format.name}")
        yield quantize(rows.float().numpy(), GGMLQuantizationType(tensor.type_id))


def cached_gguf(folder: Path, type: str = "Q8_0", write: Callable[[Path, Path, str], object] = convert) -> Path:
    """The result of `write(folder, out, type)`. It is made again, and replaced, when the folder or nybble changes."""
    folder, cache = folder.resolve(), cache_dir() / "models"
    name = re.sub(r"[^\w.-]", "_", f"{model_name(folder):.40}-{type}")
    home = cache / f"{name}-{_digest(folder)}"
    try:
        sources = [(path.name, _identity(path)) for path in sorted(folder.iterdir()) if path.suffix in _SOURCES]
        packages = (Path(__file__).parents[2] / name for name in ("quantizer", "encoding"))
        code = [path.read_bytes() for package in packages for path in sorted(package.rglob("*.py"))]
        out = home / f"{name}-{_digest((sources, code))}.gguf"
        if not out.exists():
            home.mkdir(parents=True, exist_ok=True)
            write(folder, out, type)
            for stale in set(home.glob("*.gguf")) - {out}:
                stale.unlink(missing_ok=True)
    except OSError as error:
        raise ResourceError(f"cannot convert {folder}: {error.filename}: {error.strerror}") from error
    return out


def _identity(path: Path) -> tuple[int, ...]:
    """Changes with any write, and costs no read. Unlike mtime, ctime cannot be set back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
