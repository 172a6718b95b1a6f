"""Turns a Hugging Face safetensors checkpoint into a GGUF file that llama.cpp loads too."""

import hashlib
import os
import re
from pathlib import Path

from nybble import formats
from nybble.cache_folder import cache_dir
from nybble.errors import ResourceError
from nybble.quantizer.convert.checkpoint import Checkpoint, model_name
from nybble.quantizer.pipeline import quantize_model

__all__ = ["Checkpoint", "cached_gguf", "convert"]

_SOURCES = (".safetensors", ".json", ".jinja", ".model")
_CODE = ("quantizer/**/*.py", "encoding/*.py", "backends/encoder.py", "backends/codebook.py")


def convert(folder: str | os.PathLike[str], out: str | os.PathLike[str], recipe: str = "Q8_0") -> None:
    """As `quantize_model`, except that MXFP4 matrices stay as they are."""
    source = Checkpoint(folder)
    packed = {f"^{re.escape(t.name)}$": t.format.name for t in source.tensors.values() if t.format in formats.QUANTIZED}
    quantize_model(source, out, recipe, overrides=packed)


def cached_gguf(folder: Path, recipe: str = "Q8_0") -> Path:
    """The converted file. It is made again, and replaced, when the folder or nybble changes."""
    folder, cache = folder.resolve(), cache_dir() / "models"
    name = re.sub(r"[^\w.-]", "_", f"{model_name(folder):.40}-{recipe}")
    home = cache / f"{name}-{_digest(folder)}"
    try:
        sources = [(path.name, _identity(path)) for path in sorted(folder.iterdir()) if path.suffix in _SOURCES]
        code = [path.read_bytes() for pattern in _CODE for path in sorted(Path(__file__).parents[2].glob(pattern))]
        out = home / f"{name}-{_digest((sources, code))}.gguf"
        if not out.exists():
            home.mkdir(parents=True, exist_ok=True)
            convert(folder, out, recipe)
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
