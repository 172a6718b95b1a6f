"""Around the matmuls of a mixture: choosing experts, grouping the visits to each, and adding up their results."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nybble.backends.gpu.argmax import ordered
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Routing


class Schedule(NamedTuple):
    """A kernel argument. Its size follows from shapes alone, so it replays in a graph; spare tiles are empty."""

    visits: Any  # int32 [T * k]: indices into the flattened ids, sorted by expert
    places: Any  # int32 [T * k]: where each index is among those
    tiles: Any  # int32 [tiles, 3]: an expert (E for ids out of range), its first entry of `visits`, and a count


@triton.jit
def _route(
    logits: tl.tensor, stride: tl.tensor, ids: tl.tensor, weights: tl.tensor, experts: tl.tensor,
    TOP: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """One warp picks one token's experts."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PTX)
    values = tl.load(logits + token * stride + expert, expert < experts, -float("inf"))
    keys = ordered(values)  # a warp finds the largest integer in one instruction
    rank = tl.full((BLOCK,), TOP, tl.int32)
    for place in range(TOP):
        free = (rank == TOP) & (expert < experts)
        best = tl.max(tl.where(free, keys, -(2**31)))
        rank = tl.where(expert == tl.min(tl.where(free & (keys == best), expert, BLOCK)), place, rank)
    shares = tl.exp(values - tl.max(values))
    tl.store(ids + token * TOP + rank, expert, rank < TOP)
    tl.store(weights + token * TOP + rank, shares / tl.sum(shares * (rank < TOP)), rank < TOP)


def route(target: Target, logits: Tensor, top: int) -> Routing:
    tokens, experts = logits.shape
    ids, weights = logits.new_empty((tokens, top), dtype=torch.int32), logits.new_empty((tokens, top))
    target.launch(
        _route, (tokens,), logits, logits.stride(0), ids, weights, experts, top, power_of_two(experts), num_warps=1
    )
    return Routing(ids, weights)


@triton.jit
def _load_ids(ids: tl.tensor, visit: tl.tensor, visits: tl.tensor, experts: tl.tensor) -> tl.tensor:
    chosen = tl.load(ids + visit, visit < visits, 0)
    return tl.where(visit < visits, tl.where((chosen >= 0) & (chosen < experts), chosen, experts), experts + 1)


@triton.jit(do_not_specialize=["visits"])
def _schedule(
    ids: tl.tensor, visits: tl.tensor, experts: tl.tensor, schedule: Schedule,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns an expert. Its tiles start at first visit // TOKENS + expert, past all that earlier ones need."""
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PTX)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, visits, BLOCK):
        earlier += (_load_ids(ids, start + lane, visits, experts) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, visits, BLOCK):
        mine = _load_ids(ids, start + lane, visits, experts) == expert
        place = end + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(schedule.visits + place, start + lane, mine)
        tl.store(schedule.places + start + lane, place, mine)
        end += tl.sum(mine.to(tl.int32))
    owned = end // TOKENS - first // TOKENS + 1
    for start in range(0, owned, 128):
        tile = start + tl.arange(0, 128)
        entry = schedule.tiles + (first // TOKENS + expert + tile) * 3
        tl.store(entry, expert, tile < owned)
        tl.store(entry + 1, first + tile * TOKENS, tile < owned)
        tl.store(entry + 2, tl.minimum(end - first - tile * TOKENS, TOKENS), tile < owned)


@triton.jit
def read_tile(schedule: Schedule, tile: tl.tensor) -> tl.tuple:
    entry = schedule.tiles + tile * 3
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


def schedule(target: Target, routing: Routing, experts: int, tokens: int) -> Schedule:
    """Groups the visits into tiles of up to `tokens`, once for all the matmuls of a layer."""
    if routing.schedule is None or routing.schedule[0] != (experts, tokens):
        ids, visits = routing.ids, routing.ids.numel()
        made = Schedule(ids.new_empty(visits), ids.new_empty(visits), ids.new_empty(visits // tokens + experts + 1, 3))
        block = 512 if visits <= 1024 else 4096
        target.launch(_schedule, (experts + 1,), ids, visits, experts, made, tokens, block, num_warps=8)
        routing.schedule = (experts, tokens), made
    return routing.schedule[1]  # type: ignore[no-any-return]


@triton.jit
def _combine(
    y: tl.tensor, token_stride: tl.tensor, visit_stride: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor,
    residual: tl.tensor, residual_stride: tl.tensor, out: tl.tensor, columns: tl.tensor,
    TOP: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PTX)
    total = tl.zeros((BLOCK,), tl.float32)
    for visit in tl.static_range(TOP):
        values = tl.load(y + token * token_stride + visit * visit_stride + column, column < columns)
        total += values * tl.load(weights + token * weight_stride + visit)
    if residual is not None:
        total += tl.load(residual + token * residual_stride + column, column < columns)
    tl.store(out + token * columns + column, total, column < columns)


def combine(target: Target, y: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    tokens, top, columns = y.shape
    out, block = y.new_empty(tokens, columns), 512
    target.launch(
        _combine, (tokens, ceil_div(columns, block)), y, *y.stride()[:2], weights, weights.stride(0),
        residual, None if residual is None else residual.stride(0), out, columns, top, block,
    )  # fmt: skip
    return out
