"""Float weights to blocks, for one tensor at a time."""

from nybble.encoding.tensors import quantize

__all__ = ["quantize"]
