"""The matmul cases that the tests check, the kernel benchmark times, and the docs' support matrix lists."""

from itertools import cycle
from typing import NamedTuple

from nybble import formats
from nybble.formats import Format

TOKENS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 63, 64, 200, 4096)
REGIME_TOKENS = (1, 16, 64, 4096)  # one in each regime of `linear`
COLUMNS = (576, 896, 2880, 96, 14336)  # 200 tokens meet the fourth, which keeps the interpreter quick
WHOLE_BLOCK_COLUMNS = (256, 768, 2560, 14336)  # for formats whose blocks divide none of the others
TIMED_SHAPE = (28672, 4096)


class Case(NamedTuple):
    format: Format
    tokens: int
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.format.name}-{self.tokens}x{self.rows}x{self.columns}"


def columns_for(format: Format) -> list[int]:
    return [k for k in (COLUMNS if format.block_size < 256 else WHOLE_BLOCK_COLUMNS) if k % format.block_size == 0]


def checked() -> list[Case]:
    """Every format meets every width it allows and every regime; two formats meet every token count."""
    cases = []
    for format in formats.WEIGHTS:
        *narrow, widest = columns_for(format)
        counts = TOKENS if format.name in ("Q4_K", "Q5_0") else (1, 3, 17, 200)
        cases += [Case(format, tokens, 37, columns) for tokens, columns in zip(counts, cycle(narrow))]
        cases.append(Case(format, 1, 5, widest))
    return cases


def timed() -> list[Case]:
    return [Case(format, tokens, *TIMED_SHAPE) for format in formats.WEIGHTS for tokens in REGIME_TOKENS]
