"""The architectures: one shared decoder, and a short file for each that holds its differences."""

from nybble.architectures import ARCHITECTURES
from nybble.models.adapted import adapt
from nybble.models.loader import load, outline, tensors_for, used_tensors
from nybble.models.model import Model
from nybble.nn import State

__all__ = ["ARCHITECTURES", "Model", "State", "adapt", "load", "outline", "tensors_for", "used_tensors"]
