"""Fast kernels and an inference engine for GGUF language models."""

# These are imported on first use, so that `import nybble` loads neither PyTorch nor a compiler.
__lazy_modules__ = [
    "nybble",
    "nybble.encoding.tensors",
    "nybble.engine.options",
    "nybble.engine.request",
    "nybble.file",
    "nybble.interop.adapters",
    "nybble.interop.causal_lm",
    "nybble.llm",
    "nybble.loading",
    "nybble.quantizer.pipeline",
    "nybble.source",
    "nybble.tensor",
]

from nybble import formats, nn, ops
from nybble.encoding.tensors import quantize
from nybble.engine.options import Sampling
from nybble.engine.request import Completion
from nybble.errors import Error, FormatError, InputError, ResourceError, UnsupportedError
from nybble.file import open as open  # not in `__all__`, where it would hide the built-in
from nybble.interop.adapters import export_lora
from nybble.interop.causal_lm import to_transformers
from nybble.llm import LLM
from nybble.loading import load
from nybble.quantizer.pipeline import quantize_model
from nybble.source import load_tokenizer
from nybble.tensor import QTensor

__all__ = [
    "LLM",
    "Completion",
    "Error",
    "FormatError",
    "InputError",
    "QTensor",
    "ResourceError",
    "Sampling",
    "UnsupportedError",
    "export_lora",
    "formats",
    "load",
    "load_tokenizer",
    "nn",
    "ops",
    "quantize",
    "quantize_model",
    "to_transformers",
]
