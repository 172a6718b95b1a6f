"""What a quantised KV cache holds, on every back end.

Each head's vector is rotated by `hadamard`, in blocks of `rotation_size`, which spreads an outlier over its block.
Queries are rotated alike, so scores are unchanged, and the output is rotated back. Then each 32 values share a
float16 scale. The one of largest magnitude is mapped to each of `reaches` times `levels[0]` in turn, and all take their
nearest levels. The try whose least-squares scale leaves the least error is kept: 7 to 10% less than ggml's rounding.
"""

import torch

from nybble import formats

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_NON_LINEAR = formats.named("IQ4_NL").code
assert isinstance(_NON_LINEAR, formats.Table)

LEVELS: dict[str, tuple[int, ...]] = {
    "q8_0": tuple(range(-127, 128)),
    "q5_0": tuple(range(-16, 16)),
    "q4_0": tuple(range(-8, 8)),
    "iq4_nl": _NON_LINEAR.values,
}


def code_bits(type: str) -> int:
    return (len(LEVELS[type]) - 1).bit_length()


def reaches(bits: int) -> tuple[float, ...]:
    """Levels are lopsided, so the other sign often fits better. Eight bits leave too little error to be worth it."""
    return (1.0, 0.95) if bits == 8 else (1.0, 0.95, 1.05, -0.92)


def rotation_size(head_size: int) -> int:
    """The largest power of two that divides the head, up to 128."""
    return min(head_size & -head_size, 128)
