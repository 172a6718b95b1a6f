"""Random valid weights in any format, for tests and benchmarks."""

import numpy as np

from nybble.formats.codec import Blocks, decode, pack
from nybble.formats.format import Format, Plain


def random_blocks(format: Format, count: int, rng: np.random.Generator, std: float = 0.02) -> Blocks:
    """[count, block_bytes]. Scales differ from group to group; the weights have about zero mean and this spread."""
    if isinstance(format.code, Plain):
        values = rng.normal(0, std, (count, 1)).astype(np.float32)
        if format.code.dtype == "bfloat16":
            return np.ascontiguousarray(values.view(np.uint8)[:, 2:])
        return values.astype(format.code.dtype).view(np.uint8)

    fields = {name: rng.integers(1 << bits.shape[1], size=(count, len(bits))) for name, bits in format.fields.items()}
    if format.base3_bytes:
        fields["q"] = rng.integers(3, size=fields["q"].shape)
    if "d" not in fields:  # the group scales are floats themselves, and the codes' spread is near 6
        nearest = np.abs(np.log(format.scale.values[1:127] * 6 / std)).argmin() + 1
        fields["s"] = nearest + rng.integers(-1, 2, fields["s"].shape)
        return pack(format, fields)

    def with_scale(d: np.ndarray) -> Blocks:
        fields["d"] = d.astype(np.float16).view(np.uint16)
        middle = ((1 << format.fields["q"].shape[1]) - 1) / 2
        fields["m"] = (d * (middle if "t" in fields else -middle)).astype(np.float16).view(np.uint16)
        return pack(format, fields)

    if "t" in fields:  # offsets that about centre each group
        fields["t"] = fields["s"] ^ rng.integers(2, size=fields["s"].shape)
    d = rng.uniform(0.5, 1.5, (count, 1)) * (1 if "m" in fields else rng.choice([-1, 1], (count, 1)))
    return with_scale(d * std / decode(format, with_scale(d)[:256]).std())
