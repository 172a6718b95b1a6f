"""Fast kernels and an inference engine for GGUF language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nybble.errors import Error, FormatError, InputError, ResourceError, UnsupportedError

if TYPE_CHECKING:
    from nybble import nn as nn
    from nybble import ops as ops
    from nybble.encoding.tensors import quantize as quantize
    from nybble.engine.options import Sampling as Sampling
    from nybble.engine.request import Completion as Completion
    from nybble.file import open as open
    from nybble.interop.adapters import export_lora as export_lora
    from nybble.interop.causal_lm import to_transformers as to_transformers
    from nybble.llm import LLM as LLM
    from nybble.loading import load as load
    from nybble.quantizer.pipeline import quantize_model as quantize_model
    from nybble.source import load_tokenizer as load_tokenizer
    from nybble.tensor import QTensor as QTensor

# Each name is imported on first use, so that `import nybble` loads neither PyTorch nor a compiler.
_HOMES = {
    "Completion": "nybble.engine.request",
    "LLM": "nybble.llm",
    "QTensor": "nybble.tensor",
    "quantize": "nybble.encoding.tensors",
    "quantize_model": "nybble.quantizer.pipeline",
    "Sampling": "nybble.engine.options",
    "export_lora": "nybble.interop.adapters",
    "to_transformers": "nybble.interop.causal_lm",
    "load": "nybble.loading",
    "load_tokenizer": "nybble.source",
    "open": "nybble.file",
}

__all__ = ["Error", "FormatError", "InputError", "ResourceError", "UnsupportedError", "ops"]
__all__ += _HOMES.keys() - {"open"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in ("formats", "nn", "ops"):
        return import_module(f"nybble.{name}")
    raise AttributeError(f"module 'nybble' has no attribute {name!r}")
