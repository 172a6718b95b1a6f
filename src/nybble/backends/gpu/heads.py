"""From projections to what attention multiplies: norms over a head, rotation, and the append to the cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import records
from nybble.backends.gpu.cache import store_rows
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
def hadamard(x, SIZE: tl.constexpr):
    """The orthonormal transform of each SIZE columns of x [rows, columns]."""
    for level in tl.static_range(7):
        if SIZE >> level > 1:
            pairs = tl.reshape(x, (x.numel >> level + 1, 2, 1 << level))
            both = tl.sum(pairs, 1, keep_dims=True)
            x = tl.reshape(both - 2.0 * tl.arange(0, 2)[None, :, None] * pairs, x.shape) * 0.7071067811865476
    return x


@triton.jit
def load_heads(source, token, head, live, rotations, G: tl.constexpr):
    """One token's heads [n, 1] as float32 [n, padded], ready to be multiplied or stored."""
    column = tl.arange(0, G.padded)[None, :]
    start = source.data + token.to(tl.int64) * source.token_stride + head * source.head_stride
    x = tl.load(start + column, live & (column < G.size), 0.0)
    if source.norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / G.size + source.eps)
        x *= scale * tl.load(source.norm + column, column < G.size, 0.0)
    if rotations is not None:
        if G.rotate_halves:
            second, pair, partner = column >= G.pairs, column % G.pairs, (column + G.pairs) % (2 * G.pairs)
        else:
            second, pair, partner = column % 2 == 1, column // 2, column ^ 1
        turned = column < 2 * G.pairs
        other = tl.load(start + partner, live & turned, 0.0)
        if source.norm is not None:
            other *= scale * tl.load(source.norm + partner, turned, 0.0)
        angle = rotations + token.to(tl.int64) * (2 * G.pairs) + pair
        cos, sin = tl.load(angle, turned, 1.0), tl.load(angle + G.pairs, turned, 0.0)
        x = x * cos + other * tl.where(second, sin, -sin)
    return hadamard(x, G.hadamard)


@triton.jit
def cache_row(inputs, sequence, position, head, G: tl.constexpr):
    page = tl.load(inputs.pages + sequence * inputs.pages_stride + position // PAGE)
    return (page.to(tl.int64) * G.kv_heads + head) * PAGE + tl.cast(position, tl.uint32) % PAGE


@triton.jit
def append(inputs, keys, values, token, head, row, live, G: tl.constexpr):
    """Stores one token's KV heads [n, 1] in these rows of the cache, and returns them as stored."""
    k = load_heads(inputs.k, token, head, head < G.kv_heads, inputs.rotations, G)
    v = load_heads(inputs.v, token, head, head < G.kv_heads, None, G)
    return store_rows(keys, row, live, k, G.size), store_rows(values, row, live, v, G.size)


@triton.jit
def prepare(
    inputs, keys, values, queries, G: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PTX: tl.constexpr
):
    """A program appends one token, and writes its part of queries [T, heads, size]."""
    token, head, column = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, G.padded)[None, :]
    await_inputs(PTX)
    q = load_heads(inputs.q, token, head, head < G.heads, inputs.rotations, G)
    tl.store(queries + (token.to(tl.int64) * G.heads + head) * G.size + column, q, (head < G.heads) & (column < G.size))
    if inputs.k.data is not None:
        kv_head = tl.arange(0, KV_HEADS)[:, None]
        row = cache_row(inputs, tl.load(inputs.owners + token), tl.load(inputs.positions + token), kv_head, G)
        append(inputs, keys, values, token, kv_head, row, kv_head < G.kv_heads, G)


@triton.jit
def rotations(positions, frequencies, magnitude, out, pairs, BLOCK: tl.constexpr, PTX: tl.constexpr):
    """A program fills one token's part of out [T, 2, pairs]."""
    token, pair = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PTX)
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pair, pair < pairs, 0.0)
    tl.store(out + token * 2 * pairs + pair, tl.cos(angle) * magnitude, pair < pairs)
    tl.store(out + (token * 2 + 1) * pairs + pair, tl.sin(angle) * magnitude, pair < pairs)
