"""Fast kernels and an inference engine for GGUF language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nybble.errors import Error, FormatError, InputError, ResourceError, UnsupportedError

if TYPE_CHECKING:
    from nybble import ops as ops
    from nybble.file import open as open
    from nybble.tensor import QTensor as QTensor

# Each name is imported on first use, so that `import nybble` loads neither PyTorch nor a compiler.
_HOMES = {
    "QTensor": "nybble.tensor",
    "open": "nybble.file",
}

__all__ = ["Error", "FormatError", "InputError", "ResourceError", "UnsupportedError", "ops"]
__all__ += _HOMES.keys() - {"open"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in ("formats", "ops"):
        return import_module(f"nybble.{name}")
    raise AttributeError(f"module 'nybble' has no attribute {name!r}")
