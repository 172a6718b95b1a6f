"""From projections to what attention multiplies: norms over a head, rotation, and the append to the cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import records
from nybble.backends.gpu.cache import store_rows
from nybble.backends.gpu.hadamard import transformed
from nybble.backends.gpu.streams import Streams
from nybble.backends.gpu.target import power_of_two
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Norm

PAGE = tl.constexpr(records.PAGE)


@dataclass(frozen=True)
class Geometry:
    heads: int
    kv_heads: int
    size: int
    pairs: int  # of dimensions that are rotated
    rotate_halves: bool
    hadamard: int  # the transform's size; 1 for none

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def padded(self) -> int:
        return max(power_of_two(self.size), 16)  # the matrix units multiply no fewer


class Heads(NamedTuple):
    """A kernel argument: a view [T, heads, size], and its norm."""

    data: Any
    token_stride: Any
    head_stride: Any
    norm: Any
    eps: Any


class Inputs(NamedTuple):
    """A kernel argument: everything that a step brings to attention."""

    q: Any
    k: Any  # has no data, like v, when the cache already holds this step
    v: Any
    rotations: Any
    positions: Any
    owners: Any
    starts: Any
    pages: Any
    pages_stride: Any


def heads_argument(x: Tensor | None, norm: Norm | None = None) -> Heads:
    strides = (None, None) if x is None else x.stride()[:2]
    return Heads(x, *strides, *(norm or (None, None)))


@triton.jit
def _partners(G: tl.constexpr) -> tl.tuple:
    """For each column: whether it is the second of its pair, the pair, the other's column, and whether it turns."""
    column = tl.arange(0, G.padded)[None, :]
    if G.rotate_halves:
        second, pair, partner = column >= G.pairs, column % G.pairs, (column + G.pairs) % (2 * G.pairs)
    else:
        second, pair, partner = column % 2 == 1, column // 2, column ^ 1
    return second, pair, partner, column < 2 * G.pairs


@triton.jit
def load_angles(rotations: tl.tensor, token: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """What each column and its partner are multiplied by, or nothing."""
    angles: tl.tuple = ()
    if G.pairs:
        second, pair, _, turned = _partners(G)
        angle = rotations + token.to(tl.int64) * (2 * G.pairs) + pair
        angles = (tl.load(angle, turned, 1.0), tl.load(angle + G.pairs, turned, 0.0), tl.where(second, 1.0, -1.0))
    return angles


@triton.jit
def load_heads(source: Heads, token: tl.tensor, head: tl.tensor, ROTATE: tl.constexpr, G: tl.constexpr) -> tl.tuple:
    """One token's heads [n, 1], for `transform`. The two are apart so that all loads are in flight together."""
    start = source.data + token.to(tl.int64) * source.token_stride + head * source.head_stride
    column = tl.arange(0, G.padded)[None, :]
    values: tl.tuple = (tl.load(start + column, column < G.size, 0.0),)
    weights: tl.tuple = ()
    if source.norm is not None:
        weights = (tl.load(source.norm + column, column < G.size, 0.0),)
    if ROTATE and G.pairs > 0:
        _, _, partner, turned = _partners(G)
        values += (tl.load(start + partner, turned, 0.0),)
        if source.norm is not None:
            weights += (tl.load(source.norm + partner, turned, 0.0),)
    return values, weights


@triton.jit
def transform(source: Heads, loaded: tl.tuple, angles: tl.tuple, G: tl.constexpr) -> tl.tensor:
    """float32 [n, padded], ready to be multiplied or stored."""
    values, weights = loaded
    x = values[0] if source.norm is None else values[0] * weights[0]
    if len(values) > 1:
        partner = values[1] if source.norm is None else values[1] * weights[1]
        x = x * angles[0] + partner * angles[1] * angles[2]
    if source.norm is not None:
        x *= tl.rsqrt(tl.sum(values[0] * values[0], 1, keep_dims=True) / G.size + source.eps)
    return transformed(x, G.hadamard)


@triton.jit
def cache_row(inputs: Inputs, sequence: tl.tensor, position: tl.tensor, head: tl.tensor, G: tl.constexpr) -> tl.tensor:
    page = tl.load(inputs.pages + sequence * inputs.pages_stride + position // PAGE)
    return (page.to(tl.int64) * G.kv_heads + head) * PAGE + tl.cast(position, tl.uint32) % PAGE


@triton.jit
def append(
    inputs: Inputs, keys: Streams, values: Streams, token: tl.tensor, kv_head: tl.tensor, angles: tl.tuple,
    row: tl.tensor, live: tl.tensor, G: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Writes one token's keys and values to `row` of the cache, where that is `live`, and returns them as stored."""
    k, v = load_heads(inputs.k, token, kv_head, True, G), load_heads(inputs.v, token, kv_head, False, G)
    return (
        store_rows(keys, row, live, transform(inputs.k, k, angles, G), G.size),
        store_rows(values, row, live, transform(inputs.v, v, angles, G), G.size),
    )


@triton.jit
def prepare(
    inputs: Inputs, keys: Streams, values: Streams, queries: tl.tensor,
    G: tl.constexpr, ROWS: tl.constexpr, KV_ROWS: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program appends one token, and writes its part of queries [T, heads, size]. Spare rows repeat the last head."""
    token, column = tl.program_id(0), tl.arange(0, G.padded)[None, :]
    head, kv_head = tl.minimum(tl.arange(0, ROWS), G.heads - 1), tl.minimum(tl.arange(0, KV_ROWS), G.kv_heads - 1)
    head, kv_head = head[:, None], kv_head[:, None]
    row = cache_row(inputs, tl.load(inputs.owners + token), tl.load(inputs.positions + token), kv_head, G)
    await_inputs(PTX)
    angles, loaded = load_angles(inputs.rotations, token, G), load_heads(inputs.q, token, head, True, G)
    if inputs.k.data is not None:
        append(inputs, keys, values, token, kv_head, angles, row, kv_head >= 0, G)
    q = transform(inputs.q, loaded, angles, G)
    tl.store(queries + (token.to(tl.int64) * G.heads + head) * G.size + column, q, column < G.size)


@triton.jit
def rotations(
    positions: tl.tensor, frequencies: tl.tensor, magnitude: tl.tensor, out: tl.tensor, pairs: tl.tensor,
    BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """A program fills one token's part of out [T, 2, pairs]."""
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PTX)
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pair, pair < pairs, 0.0)
    tl.store(out + token * 2 * pairs + pair, tl.cos(angle) * magnitude, pair < pairs)
    tl.store(out + (token * 2 + 1) * pairs + pair, tl.sin(angle) * magnitude, pair < pairs)
