"""Qwen 2 and Qwen 3, dense or with experts."""

from nybble.models.decoder import Decoder


class Qwen2(Decoder):
    """Its biases need no code: any projection takes one that the file has."""


class Qwen3(Decoder):
    has_head_norms = True
