"""PyTorch modules with packed weights."""

from nybble.nn.loading import load_gguf
from nybble.nn.modules import Embedding, Experts, Linear

__all__ = ["Embedding", "Experts", "Linear", "load_gguf"]
