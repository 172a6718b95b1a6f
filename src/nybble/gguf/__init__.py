"""GGUF files: a memory-mapped reader and a streaming writer. Neither needs PyTorch."""

from nybble.gguf.file import File, open
from nybble.gguf.header import TensorInfo
from nybble.gguf.writer import check_destination, write

__all__ = ["File", "TensorInfo", "check_destination", "open", "write"]
