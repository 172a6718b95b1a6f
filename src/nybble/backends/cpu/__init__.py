"""Vector kernels for the CPU, written in Python and compiled by LLVM."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nybble.backends.cpu.backend import CpuBackend as CpuBackend
else:

    def __getattr__(name: str) -> type:
        """The back end needs PyTorch, which takes longer to import than `search` takes for a small model."""
        if name != "CpuBackend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from nybble.backends.cpu.backend import CpuBackend

        return CpuBackend
