"""What a format declaration consists of. Every weight is `scale * code + offset`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import numpy.typing as npt

from nybble.formats.bits import BitMap


@dataclass(frozen=True)
class Integer:
    """The code is the stored number less `zero`."""

    zero: float = 0


@dataclass(frozen=True)
class Table:
    """The code is one of 16 values."""

    values: tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """The stored number picks a vector of 4 or 8 levels, and a sign bit moves a level to the upper half of `values`."""

    name: str  # the type under which the `gguf` package keeps the vectors
    values: tuple[int, ...]

    @cached_property
    def levels(self) -> npt.NDArray[np.int32]:
        """[vectors, 4 or 8], each from 0 to 7."""
        import gguf

        source = getattr(gguf.quants, self.name)
        source.init_grid()
        return np.asarray(np.searchsorted(source.grid_map, source.grid[0, 0]), np.int32)


@dataclass(frozen=True)
class Plain:
    """No blocks: each element is a number of this PyTorch type."""

    dtype: str


ScaleCoding = Literal["integer", "e8m0", "ue4m3"]


@dataclass(frozen=True)
class Scale:
    """scale = factor * d * (s - zero), or factor times the small float s. offset = m, or -m * t."""

    factor: float = 1
    zero: float = 0
    coding: ScaleCoding = "integer"

    @cached_property
    def values(self) -> npt.NDArray[np.float32]:
        """The scale for each s when d is 1."""
        s = np.arange(256)
        if self.coding == "e8m0":
            values = 2.0 ** (s - 127)
        elif self.coding == "ue4m3":
            exponent, mantissa = s >> 3 & 15, s & 7
            values = np.where(exponent == 0, mantissa / 512, (8 + mantissa) * 2.0 ** (exponent - 10)) * (s != 0x7F)
        else:
            values = s - self.zero
        return (self.factor * values).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Format:
    """One of ggml's tensor types.

    `fields` holds those of these that the format has, each spread evenly over the block's weights:
      q     the stored numbers behind the codes, one for each weight or grid vector
      sign  a grid's sign bits. Where 7 stand for 8 weights, the eighth is their parity
      s, t  small numbers for each group, behind its scale and its offset
      d, m  float16 for the block, behind its scales and its offsets
    """

    name: str
    id: int
    block_size: int
    block_bytes: int
    code: Integer | Table | Grid | Plain = field(repr=False)
    fields: Mapping[str, BitMap] = field(default_factory=dict, repr=False)
    scale: Scale = field(default=Scale(), repr=False)
    signed: str | None = field(default=None, repr=False)  # the field in two's complement; it reads with 128 added
    base3_bytes: int = field(default=0, repr=False)  # leading bytes of 5 trits each; `fields` sees them as 2 bytes

    @property
    def group_size(self) -> int:
        """How many neighbouring weights share a scale."""
        return self.block_size // len(self.fields.get("s", [0]))

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.block_bytes / self.block_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes

    def __reduce__(self) -> tuple[object, ...]:
        """Formats compare by identity, so copies and pickles lead back to the declaration."""
        from nybble.formats.catalog import named

        return named, (self.name,)
