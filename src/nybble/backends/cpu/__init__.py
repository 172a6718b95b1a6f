"""Vector kernels for the CPU, written in Python and compiled by LLVM."""

# The back end needs PyTorch, which takes longer to import than `search` takes for a small model.
__lazy_modules__ = ["nybble.backends.cpu.backend"]

from nybble.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
