"""The architectures: one shared decoder, and a short file for each that holds its differences.

Only `reader` and `adapted` import PyTorch, so that a file which cannot run is refused before that is loaded.
"""

from nybble.architectures import ARCHITECTURES
from nybble.layers import State
from nybble.models.loader import check_memory, load, outline, survey, tensors_for, used_tensors
from nybble.models.model import Holding, Model

__all__ = [
    "ARCHITECTURES",
    "Holding",
    "Model",
    "State",
    "check_memory",
    "load",
    "outline",
    "survey",
    "tensors_for",
    "used_tensors",
]
