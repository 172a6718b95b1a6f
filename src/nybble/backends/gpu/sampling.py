"""Picks a token from each row of logits without sorting.

After `_find_peaks`, the filters become a cutoff, whose bits are searched for a hexadecimal digit at a time. With top-k,
`_collect` lists the few tokens that may pass, and `_cut` searches that list. Top-p alone may keep most tokens, so
`_narrow` goes over all of them for each digit. `_weigh` sums what is kept, by blocks, and `_pick` finds a draw's block
and then its token. Weights are summed as integers, so the order in which programs run changes nothing.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import records
from nybble.backends.gpu.argmax import GROUPS, PARTS, scan_part, winner
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs

FULL_WEIGHT = tl.constexpr(records.FULL_WEIGHT)
BLOCK = tl.constexpr(2048)
_COLDNESS, _TOP_K, _TOP_P, _MIN_P, _UNIFORM, _FIELDS = map(tl.constexpr, range(len(records.Draw._fields) + 1))
_LISTED, _CUTOFF, _MASSES, _TALLIES = map(tl.constexpr, (0, 1, 16, 128))  # 16 masses for each digit
_DIGITS = tl.constexpr(7)
_LIGHTEST = tl.constexpr(0x3F800001)  # the bits of the float after 1; the digits lead from here to FULL_WEIGHT


class Rows(NamedTuple):
    """A kernel argument. The grid's first axis is the row. What a kind of picking does without is None."""

    logits: Any
    stride: Any
    columns: Any
    draws: Any  # [R, fields of Draw]
    winners: Any  # int64 [R, PARTS]
    sums: Any  # int64 [R, blocks]
    maxima: Any  # [R, GROUPS]
    listed: Any  # [R, columns]: weights
    tallies: Any  # int64 [R, _TALLIES]


@triton.jit
def _row(first: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return first + tl.program_id(0).to(tl.int64) * stride


@triton.jit
def _setting(rows: Rows, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(_row(rows.draws, _FIELDS) + FIELD)


@triton.jit
def _weights(rows: Rows, logits: tl.tensor) -> tl.tensor:
    return tl.exp((logits - winner(_row(rows.winners, PARTS))[0]) * _setting(rows, _COLDNESS)) * FULL_WEIGHT


@triton.jit
def _block(rows: Rows, block: tl.tensor) -> tl.tensor:
    token = block * BLOCK + tl.arange(0, BLOCK)
    return _weights(rows, tl.load(_row(rows.logits, rows.stride) + token, token < rows.columns, -float("inf")))


@triton.jit
def _kept(rows: Rows, block: tl.tensor) -> tl.tensor:
    """A block's whole weights, and zeros for the tokens that a filter drops."""
    cutoff = _setting(rows, _MIN_P) * FULL_WEIGHT
    if rows.tallies is not None:
        cutoff = tl.maximum(cutoff, _as_float(tl.load(_row(rows.tallies, _TALLIES) + _CUTOFF)))
    weights = _block(rows, block)
    return tl.where(weights >= cutoff, weights, 0.0).to(tl.int64)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _share(total: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    parts = (fraction * 2.0**24).to(tl.int64)
    return (total >> 24) * parts + ((total & 0xFFFFFF) * parts >> 24)


@triton.jit
def _find_peaks(rows: Rows, PTX: tl.constexpr) -> None:
    logits, winners = _row(rows.logits, rows.stride), _row(rows.winners, PARTS)
    if rows.maxima is None:
        scan_part(logits, rows.columns, winners, None, PTX)
    else:
        scan_part(logits, rows.columns, winners, _row(rows.maxima, GROUPS), PTX)
        tl.store(_row(rows.tallies, _TALLIES) + tl.arange(0, _TALLIES), 0)


@triton.jit
def _collect(rows: Rows, PTX: tl.constexpr) -> None:
    await_inputs(PTX)
    if _setting(rows, _TOP_K) > 0:
        top_k, weights = _setting(rows, _TOP_K), _block(rows, tl.program_id(1))
        # If there are k groups or more, k tokens reach the least of their maxima.
        maxima, floor = tl.load(_row(rows.maxima, GROUPS) + tl.arange(0, GROUPS)), -float("inf")
        for fold in tl.static_range(0, 5, 2):
            least = tl.min(tl.max(tl.reshape(maxima, (1 << fold, GROUPS >> fold)), 0))
            floor = tl.where(top_k <= GROUPS >> fold, least, floor)
        passes = (weights >= _weights(rows, floor)) & (weights > 1)
        tallies, places = _row(rows.tallies, _TALLIES), tl.cumsum(passes.to(tl.int32), 0)
        first = tl.atomic_add(tallies + _LISTED, tl.max(places).to(tl.int64), sem="relaxed")
        tl.store(_row(rows.listed, rows.columns) + first + places - 1, weights, passes)


@triton.jit
def _measure(listed: tl.tensor, count: tl.tensor, bounds: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """How many listed tokens reach each of 16 bounds, or how much they weigh. A warp takes a bound."""
    sums = tl.zeros((16, 128), tl.int64 if BY_WEIGHT else tl.int32)
    for first in tl.range(0, count, 128, loop_unroll_factor=4):
        index = tl.broadcast_to(first + tl.arange(0, 128)[None, :], (16, 128))
        weights = tl.load(listed + index, index < count, 0.0)
        sums += tl.where(weights >= _as_float(bounds)[:, None], weights.to(tl.int64) if BY_WEIGHT else 1, 0)
    return tl.sum(sums, 1)


@triton.jit
def _bounds(bound: tl.tensor, digit: tl.tensor) -> tl.tensor:
    return bound + (tl.arange(0, 16) << 24 - 4 * digit)


@triton.jit
def _search(listed: tl.tensor, count: tl.tensor, goal: tl.tensor, BY_WEIGHT: tl.constexpr) -> tl.tensor:
    """The bits of the highest bound whose measure reaches the goal, a digit at a time."""
    bound = tl.full((), _LIGHTEST, tl.int32)
    for digit in range(_DIGITS):
        bounds = _bounds(bound, digit)
        bound = tl.max(tl.where(_measure(listed, count, bounds, BY_WEIGHT) >= goal, bounds, bound))
    return bound


@triton.jit
def _narrowed(rows: Rows, digits: tl.tensor) -> tl.tensor:
    """The bound that the masses of the first `digits` digits lead to."""
    tallies, digit, value = _row(rows.tallies, _TALLIES), tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    masses = tl.load(tallies + _MASSES + 16 * digit + value, digit < digits, -1)
    reached = masses >= _share(tl.load(tallies + _MASSES), _setting(rows, _TOP_P))
    return tl.sum(tl.max(tl.where(reached, value, 0) << tl.maximum(24 - 4 * digit, 0), 1)) + _LIGHTEST


@triton.jit(do_not_specialize=["digit"])
def _narrow(rows: Rows, digit: tl.tensor, PTX: tl.constexpr) -> None:
    await_inputs(PTX)
    if (_setting(rows, _TOP_K) == 0) & (_setting(rows, _TOP_P) < 1):
        weights, bounds = _block(rows, tl.program_id(1))[None, :], _bounds(_narrowed(rows, digit), digit)
        masses = tl.sum(tl.where(weights >= _as_float(bounds)[:, None], weights.to(tl.int64), 0), 1)
        places = _row(rows.tallies, _TALLIES) + _MASSES + 16 * digit + tl.arange(0, 16)
        tl.atomic_add(places, masses, masses > 0, sem="relaxed")


@triton.jit
def _cut(rows: Rows, PTX: tl.constexpr) -> None:
    await_inputs(PTX)
    top_k, top_p, tallies = _setting(rows, _TOP_K), _setting(rows, _TOP_P), _row(rows.tallies, _TALLIES)
    if top_k > 0:
        listed, count = _row(rows.listed, rows.columns), tl.load(tallies + _LISTED).to(tl.int32)
        cutoff = _search(listed, count, top_k.to(tl.int32), False)
        if top_p < 1:
            total = tl.max(_measure(listed, count, tl.zeros((16,), tl.int32) + cutoff, True))
            cutoff = tl.maximum(cutoff, _search(listed, count, _share(total, top_p), True))
        tl.store(tallies + _CUTOFF, cutoff)
    elif top_p < 1:
        tl.store(tallies + _CUTOFF, _narrowed(rows, _DIGITS))


@triton.jit
def _weigh(rows: Rows, PTX: tl.constexpr) -> None:
    await_inputs(PTX)
    if _setting(rows, _COLDNESS) > 0:
        tl.store(_row(rows.sums, tl.num_programs(1)) + tl.program_id(1), tl.sum(_kept(rows, tl.program_id(1))))


@triton.jit
def _pick(rows: Rows, peaks: tl.tensor, tokens: tl.tensor, BLOCKS: tl.constexpr, PTX: tl.constexpr) -> None:
    await_inputs(PTX)
    peak, token = winner(_row(rows.winners, PARTS))
    if rows.sums is not None:  # noqa: SIM102 (the first condition is decided at compile time)
        if _setting(rows, _COLDNESS) > 0:
            blocks, index = tl.cdiv(rows.columns, BLOCK), tl.arange(0, BLOCKS)
            totals = tl.cumsum(tl.load(_row(rows.sums, blocks) + index, index < blocks, 0), 0)
            target = _share(tl.max(totals), _setting(rows, _UNIFORM))
            block, before = tl.sum((totals <= target).to(tl.int32)), tl.max(tl.where(totals <= target, totals, 0))
            offset = tl.sum((tl.cumsum(_kept(rows, block), 0) <= target - before).to(tl.int32))
            token = tl.minimum(block * BLOCK + offset, rows.columns - 1)
    tl.store(peaks + tl.program_id(0), peak)
    tl.store(tokens + tl.program_id(0), token)


def pick(
    target: Target, logits: Tensor, draws: Tensor, peaks: Tensor, tokens: Tensor, picking: records.Picking
) -> None:
    (count, columns), blocks = logits.shape, ceil_div(logits.shape[1], BLOCK.value)

    def scratch(width: int, dtype: torch.dtype, wanted: bool = True) -> Tensor | None:
        return logits.new_empty(count, width, dtype=dtype) if wanted else None

    draws_any, ranks = picking != "greedy", picking in ("ranked", "nucleus")
    rows = Rows(
        logits, logits.stride(0), columns, draws,
        scratch(PARTS.value, torch.int64), scratch(blocks, torch.int64, draws_any),
        scratch(GROUPS.value, torch.float32, ranks), scratch(columns, torch.float32, ranks),
        scratch(_TALLIES.value, torch.int64, ranks),
    )  # fmt: skip
    warps = 256 // target.warp
    target.launch(_find_peaks, (count, PARTS.value), rows, num_warps=warps)
    for digit in range(_DIGITS.value) if picking == "nucleus" else ():
        target.launch(_narrow, (count, blocks), rows, digit, num_warps=warps // 2)
    if ranks:
        target.launch(_collect, (count, blocks), rows, num_warps=warps)
        target.launch(_cut, (count,), rows, num_warps=2 * warps)
    if draws_any:
        target.launch(_weigh, (count, blocks), rows, num_warps=warps)
    target.launch(_pick, (count,), rows, peaks, tokens, power_of_two(blocks), num_warps=warps if draws_any else 1)
