"""What the quantiser reads: a GGUF file, or a safetensors checkpoint that passes for one."""

import os
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble import gguf, hub
from nybble.backends.reference.weights import decode
from nybble.formats import Format


def open_source(model: str | os.PathLike[str]) -> gguf.File:
    path = hub.resolve(model)
    return _CheckpointFile(path) if path.is_dir() else gguf.open(path)


def floats(rows: NDArray[np.uint8], format: Format, device: torch.device) -> Tensor:
    """A file's bytes [..., row bytes] -> float32 [..., K]"""
    return decode(torch.from_numpy(rows.copy()).to(device), format)


class _CheckpointFile(gguf.File):
    def __init__(self, folder: Path) -> None:
        from nybble.quantizer.convert import Checkpoint

        self._checkpoint = Checkpoint(folder)
        self.path, self.paths = folder, list(folder.iterdir())
        self.metadata, self.types, self.tensors = self._checkpoint.metadata, {}, self._checkpoint.tensors

    def data(self, name: str) -> NDArray[np.uint8]:
        return self._checkpoint.data(name)

    def release(self, name: str) -> None:
        """Nothing is kept."""
