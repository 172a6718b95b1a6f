"""Each row's largest logit. Many programs share a row: one alone takes several percent of a small model's step."""

import triton
import triton.language as tl

from nybble.backends.gpu.vendor import await_inputs

# Token t is in group t % GROUPS, which spreads the likely tokens: a vocabulary has them near its start.
GROUPS = tl.constexpr(1024)
PARTS = tl.constexpr(32)  # programs for a row
_LANES = tl.constexpr(GROUPS.value // PARTS.value)
_DEPTH = tl.constexpr(128)


@triton.jit
def ordered(values: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats, with NaN the largest. Comparing them needs no special cases."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    return tl.where(values != values, 0x7FFFFFFF, bits ^ bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _unordered(keys: tl.tensor) -> tl.tensor:
    """The float in a key's upper half."""
    bits = (keys >> 32).to(tl.int32)
    return (bits ^ bits >> 31 & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def scan_part(logits: tl.tensor, columns: tl.tensor, winners: tl.tensor, maxima: tl.tensor, PTX: tl.constexpr) -> None:
    """For one row, and this program's part of its groups. Fills int64 winners [PARTS], and any maxima [GROUPS]."""
    group = tl.program_id(1) * _LANES + tl.arange(0, _LANES)
    await_inputs(PTX)
    best = tl.full((_LANES,), -(2**63), tl.int64)
    for first in range(0, columns, _DEPTH * GROUPS):
        token = first + tl.arange(0, _DEPTH)[:, None] * GROUPS + group[None, :]
        values = tl.load(logits + token, token < columns, -float("inf"))
        best = tl.maximum(best, tl.max(ordered(values).to(tl.int64) << 32 | 0x7FFFFFFF - token, 0))
    tl.store(winners + tl.program_id(1), tl.max(best))
    if maxima is not None:
        tl.store(maxima + group, _unordered(best))


@triton.jit
def winner(winners: tl.tensor) -> tl.tuple:
    """A row's largest logit, and the first token that has it."""
    best = tl.max(tl.load(winners + tl.arange(0, PARTS)))
    return _unordered(best), 0x7FFFFFFF - best.to(tl.int32)
