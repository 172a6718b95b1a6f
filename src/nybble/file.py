"""A GGUF file whose tensors load as `QTensor`s."""

from pathlib import Path
from typing import TYPE_CHECKING

from nybble import gguf
from nybble.errors import InputError

if TYPE_CHECKING:
    from nybble.backends import Device
    from nybble.tensor import QTensor


class File(gguf.File):
    def load(self, name: str, device: "Device" = "cpu") -> "QTensor":
        from nybble.tensor import QTensor  # reading metadata needs no PyTorch

        if name not in self.tensors:
            raise InputError(f"{self.path} has no tensor {name!r}")
        info = self.tensors[name]
        tensor = QTensor.from_bytes(self.data(name), info.format, info.shape, device)
        self.release(name)
        return tensor


def open(path: str | Path) -> File:
    """Maps a GGUF file, or all its shards, and reads the metadata."""
    return File(path)
