"""The delta rule for prompts, a chunk of tokens at a time on the matrix units.

Within a chunk, with g the running sum of log decays and S the memory before it, the rows written to the memory are
U = (I + A)^-1 beta (V - exp(g) K S), where A[i, j] = beta[i] k[i].k[j] exp(g[i] - g[j]) for j < i.
`_solve` inverts for all chunks at once, which leaves `_scan` a few products a chunk.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from nybble.backends.gpu.job import sigmoid
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs, drain_dots
from nybble.backends.records import Batch

CHUNK = tl.constexpr(64)


class Rule(NamedTuple):
    """A kernel argument: what the recurrence reads and writes."""

    mixed: Any  # [T, channels]: queries, keys and values after the convolution
    channels: Any
    key_heads: Any
    decay: Any  # [T, heads]
    decay_stride: Any
    beta: Any  # [T, heads]
    beta_stride: Any
    rates: Any
    biases: Any
    memories: Any  # [slots, heads, key size, value size]
    out: Any  # [T, heads, value size]


@triton.jit
def log_decay(rule: Rule, head: tl.tensor, raw: tl.tensor) -> tl.tensor:
    raw += tl.load(rule.biases + head)
    return tl.load(rule.rates + head) * tl.where(raw > 20, raw, tl.log(1 + tl.exp(raw)))


@triton.jit
def _load_keys(
    rule: Rule, token: tl.tensor, live: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tuple:
    """Queries and keys, each [CHUNK, PADDED]."""
    column = tl.arange(0, PADDED)[None, :]
    start, live = rule.mixed + token[:, None] * rule.channels + column, live[:, None] & (column < SIZE)
    start += head % rule.key_heads * SIZE
    return tl.load(start, live, 0.0), tl.load(start + rule.key_heads * SIZE, live, 0.0)


@triton.jit
def _solve(
    rule: Rule, starts: tl.tensor, solved: tl.tensor, sums: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (chunks, heads, sequences). sums [T, heads] takes g.

    solved [T, heads, 2, CHUNK] takes the rows of (I + A)^-1 beta, and of the queries' decayed products with the keys.
    """
    head, heads, index = tl.program_id(1), tl.num_programs(1), tl.arange(0, CHUNK)
    await_inputs(PTX)
    first, end = tl.load(starts + tl.program_id(2)) + tl.program_id(0) * CHUNK, tl.load(starts + tl.program_id(2) + 1)
    if first < end:
        token, live = (first + index).to(tl.int64), first + index < end
        q, k = _load_keys(rule, token, live, head, SIZE, PADDED)
        q, k = q.to(tl.float16), k.to(tl.float16)  # unit vectors
        g = tl.cumsum(log_decay(rule, head, tl.load(rule.decay + token * rule.decay_stride + head, live, 0.0)))
        beta = sigmoid(tl.load(rule.beta + token * rule.beta_stride + head, live, 0.0))
        i, j = index[:, None], index[None, :]
        decays = tl.exp(tl.where(j <= i, g[:, None] - g[None, :], -float("inf")))
        a = tl.dot(k, tl.trans(k)) * decays * beta[:, None]
        # Blocks on the diagonal double in size. Unlike a power series, this has no large terms that cancel.
        inverse = tl.where(i == j, 1.0, 0.0) - tl.where((i ^ j) == 1, a, 0.0)
        for level in tl.static_range(1, 6):
            half, corner = inverse.to(tl.float16), tl.where((i ^ j) >> level == 1, a, 0.0).to(tl.float16)
            inverse -= tl.dot(tl.dot(half, corner).to(tl.float16), half)
        rows = solved + (token[:, None] * heads + head) * (2 * CHUNK) + j
        tl.store(rows, inverse * beta[None, :], live[:, None])
        tl.store(rows + CHUNK, tl.dot(q, tl.trans(k)) * decays, live[:, None])
        tl.store(sums + token * heads + head, g, live)


@triton.jit
def memory_of(
    rule: Rule, batch: Batch, key: tl.tensor, value: tl.tensor, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr
) -> tl.tuple:
    """For a grid of (sequences, heads, ...): the tokens, where these entries of the memory lie, and their values."""
    sequence, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    begin, end = tl.load(batch.starts + sequence), tl.load(batch.starts + sequence + 1)
    slot = tl.load(batch.slots + sequence).to(tl.int64)
    place = rule.memories + ((slot * heads + head) * KEY_SIZE + key) * VALUE_SIZE + value
    live = (key < KEY_SIZE) & (value < VALUE_SIZE) & (begin < end)
    return begin, end, place, live, tl.load(place, live & (tl.load(batch.positions + begin, begin < end, 0) > 0), 0.0)


@triton.jit
def _scan(
    rule: Rule, batch: Batch, solved: tl.tensor, sums: tl.tensor,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns BLOCK value columns of one head's memory for one sequence."""
    NARROW: tl.constexpr = solved.dtype.element_ty
    head, heads, index = tl.program_id(1), tl.num_programs(1), tl.arange(0, CHUNK)
    value = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_inputs(PTX)
    begin, end, place, kept, memory = memory_of(rule, batch, tl.arange(0, PADDED)[:, None], value, KEY_SIZE, VALUE_SIZE)
    for first in range(begin, end, CHUNK):
        token, live = (first + index).to(tl.int64), first + index < end
        row, values_live = (token * heads + head)[:, None], live[:, None] & (value < VALUE_SIZE)
        q, k = _load_keys(rule, token, live, head, KEY_SIZE, PADDED)
        v_at = 2 * rule.key_heads * KEY_SIZE + head * VALUE_SIZE + value
        v = tl.load(rule.mixed + token[:, None] * rule.channels + v_at, values_live, 0.0)
        inverse = tl.load(solved + row * (2 * CHUNK) + index, live[:, None], 0.0)
        products = tl.load(solved + row * (2 * CHUNK) + CHUNK + index, live[:, None], 0.0)
        last = tl.load(sums + tl.cast(tl.minimum(first + CHUNK, end) - 1, tl.int64) * heads + head)
        g = tl.load(sums + row, live[:, None], 0.0)

        k, before = k.to(NARROW), memory.to(NARROW)
        written = tl.dot(inverse, (v - tl.exp(g) * tl.dot(k, before)).to(NARROW))
        y = tl.dot(products, written.to(NARROW), tl.exp(g) * tl.dot(q.to(NARROW), before))
        tl.store(rule.out + row * VALUE_SIZE + value, y * KEY_SIZE**-0.5, values_live)
        memory = tl.dot(tl.trans(k), (written * tl.exp(last - g)).to(NARROW), memory * tl.exp(last))
        drain_dots(PTX)
    tl.store(place, memory, kept)


def run(target: Target, rule: Rule, batch: Batch, longest: int) -> None:
    (tokens, _), (_, heads, key_size, value_size) = rule.mixed.shape, rule.memories.shape
    sequences, padded, block = len(batch.slots), max(power_of_two(key_size), 16), 32
    solved = rule.mixed.new_empty((tokens, heads, 2, CHUNK.value), dtype=target.narrow)
    sums = rule.mixed.new_empty((tokens, heads), dtype=torch.float32)
    grid = (ceil_div(longest, CHUNK.value), heads, sequences)
    target.launch(_solve, grid, rule, batch.starts, solved, sums, key_size, padded)
    grid = (sequences, heads, ceil_div(value_size, block))
    stages = 2 if target.shared_memory > 200 << 10 else 1
    target.launch(_scan, grid, rule, batch, solved, sums, key_size, value_size, padded, block, num_stages=stages)
