"""ggml's tensor formats: one declaration each, and everything that follows from it. Nothing here needs PyTorch."""

from nybble.formats.catalog import BY_ID, BY_NAME, FLOATS, QUANTIZED, WEIGHTS, named
from nybble.formats.codec import decode, pack, unpack
from nybble.formats.format import Format, Grid, Integer, Plain, Scale, Table
from nybble.formats.sample import random_blocks

__all__ = [
    "BY_ID",
    "BY_NAME",
    "FLOATS",
    "QUANTIZED",
    "WEIGHTS",
    "Format",
    "Grid",
    "Integer",
    "Plain",
    "Scale",
    "Table",
    "decode",
    "named",
    "pack",
    "random_blocks",
    "unpack",
]
