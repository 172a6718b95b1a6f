"""Fast kernels and an inference engine for GGUF language models."""

from nybble.errors import Error, FormatError, InputError, ResourceError, UnsupportedError

__all__ = ["Error", "FormatError", "InputError", "ResourceError", "UnsupportedError"]
