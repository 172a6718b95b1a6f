"""Llama, Mistral and Mixtral."""

from nybble.models.decoder import Decoder


class Llama(Decoder):
    rotate_halves = False  # converters interleave the rows of Q and K
