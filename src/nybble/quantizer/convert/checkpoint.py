"""A checkpoint seen as the GGUF file that it would become."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble import gguf, models
from nybble.backends.reference.weights import decode
from nybble.errors import InputError, naming
from nybble.gguf import TensorInfo
from nybble.quantizer.convert.families import find_family
from nybble.quantizer.convert.sources import Source, read_json, read_tensors
from nybble.quantizer.convert.vocabulary import tokenizer_metadata
from nybble.quantizer.recipes import is_quantisable


class Checkpoint(gguf.File):
    """`metadata` and `tensors` are in GGUF's terms, and checked as a model's are. Weights are read on demand."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder)
        if not (self.path / "config.json").is_file():
            raise InputError(f"{self.path} has no config.json, which a safetensors checkpoint needs")
        self.paths, self.types = [path for path in self.path.iterdir() if path.suffix != ".gguf"], {}
        with naming(self.path):
            family = find_family(read_json(self.path / "config.json"))
            self.metadata: dict[str, Any] = {
                "general.architecture": family.architecture,
                "general.type": "model",
                "general.name": model_name(self.path),
                **{f"{family.architecture}.{key}": value for key, value in family.settings().items()},
            }
            self._sources = {name: _widened(name, it) for name, it in family.tensors(read_tensors(self.path)).items()}
            offered = {name: TensorInfo.of(name, source.type, source.shape) for name, source in self._sources.items()}
            self.tensors = {tensor.name: tensor for tensor in models.used_tensors(self.metadata, offered)}
            self.metadata |= tokenizer_metadata(self.path, family, self.tensors["token_embd.weight"].shape[0])

    def data(self, name: str) -> NDArray[np.uint8]:
        """The tensor's bytes in its format, as [*shape[:-1], row bytes]."""
        return self._sources[name].read().view(torch.uint8).numpy()

    def values(self, name: str) -> Tensor:
        """The tensor as contiguous floats, which are as narrow as the checkpoint's."""
        stored = self._sources[name].read()
        return stored if stored.is_floating_point() else decode(stored, self.tensors[name].format)

    def release(self, name: str) -> None:
        """Nothing is kept."""


def _widened(name: str, source: Source) -> Source:
    """llama.cpp computes with norms, biases and routers only in F32."""
    is_matrix = is_quantisable(TensorInfo.of(name, source.type, source.shape))
    return source if is_matrix or source.type == "MXFP4" else source.map(Tensor.float, type="F32")


def model_name(folder: Path) -> str:
    """The Hub's cache keeps a model in models--ORG--NAME/snapshots/COMMIT."""
    folder = folder.resolve()
    return folder.parent.parent.name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
