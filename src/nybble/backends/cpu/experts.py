"""Mixtures of experts: choosing them, grouping the visits to each, and adding up what they return."""

from typing import NamedTuple

import torch
from torch import Tensor

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Record, Variable, loop, repeat, strips
from nybble.backends.cpu.launch import Launch
from nybble.backends.cpu.runtime import empty, run
from nybble.backends.cpu.values import F32, I32, I64, Value, constant, fma, maximum, minimum, where
from nybble.backends.records import Routing


class Schedule(NamedTuple):
    """Visits in order of their expert. Ids out of range count as one more expert. All are int32."""

    visits: Tensor  # [T * k]: the place in `ids`, which is the row of the output
    tokens: Tensor  # [T * k]: the row of the input
    blocks: Tensor  # [blocks, 3]: expert, first visit, count. Their number depends on shapes alone, so some are empty
    ends: Tensor  # [E + 1]: where each expert's visits end


def schedule(isa: Isa, ids: Tensor, experts: int, inputs: int, block: int) -> tuple[Schedule, Launch]:
    """A token has `inputs` rows of input: one that its visits share, or one for each."""
    visits = ids.numel()
    shapes = (visits,), (visits,), (min(visits, experts + 1 + visits // block), 3), (experts + 1,)
    result = Schedule(*(empty(*shape, dtype=torch.int32) for shape in shapes))
    return result, Launch(isa, _schedule, 1, ids, result, inputs, block)


def _schedule(isa: Isa, task: Value, ids: Array, schedule: Record, inputs: Value, block: Value) -> None:
    """A counting sort."""
    (tokens, top), ends, blocks = ids.shape, schedule.ends, schedule.blocks
    experts = ends.shape[0] - 1

    def expert_at(token: Value, choice: Value) -> Value:
        expert = ids[token, choice]
        return where((expert >= 0) & (expert < experts), expert, experts)

    for expert in loop(experts + 1):
        ends[expert] = 0
    for token in loop(tokens):
        for choice in loop(top):
            ends[expert_at(token, choice)] += 1

    # Blocks are filled from the last. With the empty ones first, the short runs of tasks at the end even out real work.
    left, empty_blocks = Variable(tokens * top), Variable(blocks.shape[0])
    for later in loop(experts + 1):
        expert = experts - later
        ends[expert] = start = left.value - ends[expert]
        for _ in repeat(lambda: left.value > start):  # noqa: B023 (called at once)
            count = (left.value - start) // ((left.value - start + block - 1) // block)
            left.value -= count
            empty_blocks.value -= 1
            for column, value in enumerate((expert, left.value, count)):
                blocks[empty_blocks.value, column] = value
    for unused in loop(empty_blocks.value):
        for column in range(3):
            blocks[unused, column] = 0

    for token in loop(tokens):
        for choice in loop(top):
            expert = expert_at(token, choice)
            place = ends[expert]
            schedule.visits[place], schedule.tokens[place] = token * top + choice, token * inputs + choice % inputs
            ends[expert] = place + 1


def route(isa: Isa, logits: Tensor, top: int) -> Routing:
    ids, weights = empty(len(logits), top, dtype=torch.int32), empty(len(logits), top)
    run(isa, [Launch(isa, _route, len(logits), logits, ids, weights)])
    return Routing(ids, weights)


def _route(isa: Isa, token: Value, logits: Array, ids: Array, weights: Array) -> None:
    """Ranks are integers, all different, that order as the logits do with NaN first. Each pass finds the next."""
    lowest, last_id = -(2**63), 2**32 - 1
    previous, total = Variable(constant(2**63 - 1, I64)), Variable(constant(0, F32))
    for choice in loop(ids.shape[1]):
        best = Variable(constant(lowest, I64))
        for expert in loop(logits.shape[1]):
            bits = logits[token, expert].view(I32)
            magnitude = bits & 0x7FFFFFFF
            rank = minimum(where((bits < 0) & (magnitude <= 0x7F800000), -magnitude, magnitude), 0x7FC00000)
            rank = rank.to(I64) << 32 | last_id - expert
            best.value = maximum(best.value, where(rank < previous.value, rank, lowest))
        previous.value = best.value
        ids[token, choice] = last_id - (best.value & last_id)
        weights[token, choice] = maths.exp(logits[token, ids[token, choice]] - logits[token, ids[token, 0]])
        total.value += weights[token, choice]
    for choice in loop(ids.shape[1]):
        weights[token, choice] /= total.value


def combine(isa: Isa, y: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    out = empty(len(y), y.shape[2])
    run(isa, [Launch(isa, _combine, len(y), y, weights, residual, out)])
    return out


def _combine(isa: Isa, token: Value, y: Array, weights: Array, residual: Array | None, out: Array) -> None:
    for part in strips(out.shape[1]):
        total = Variable(constant(0, F32, WIDE))
        for choice in loop(y.shape[1]):
            total.value = fma(y[token, choice, part], weights[token, choice], total.value)
        out[token, part] = total.value if residual is None else total.value + residual[token, part]
