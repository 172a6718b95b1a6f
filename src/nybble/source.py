"""From what a user calls a model to its GGUF file. A GGUF source needs no PyTorch."""

import os

from nybble import gguf, hub
from nybble.text import Tokenizer


def open_model(model: str | os.PathLike[str]) -> gguf.File:
    """Downloads the model if need be, and converts a safetensors checkpoint once, by the recipe in its tag."""
    path = hub.resolve(model)
    if path.is_dir():
        from nybble.quantizer.convert import cached_gguf

        path = cached_gguf(path, (hub.tag_of(model) or "Q8_0").upper())
    return gguf.open(path)


def load_tokenizer(model: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of anything that `load` takes, or of a GGUF file that holds only a vocabulary."""
    return Tokenizer(open_model(model).metadata)
