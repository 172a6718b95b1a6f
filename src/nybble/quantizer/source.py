"""What the quantiser reads: a GGUF file, or a safetensors checkpoint that passes for one."""

import os

from nybble import gguf, hub


def open_source(model: str | os.PathLike[str]) -> gguf.File:
    path = hub.resolve(model)
    if not path.is_dir():
        return gguf.open(path)
    from nybble.quantizer.convert import Checkpoint

    return Checkpoint(path)
