"""Quantised pages, decoded once for a long prompt. Otherwise each tile of its rows would decode them again."""

import torch
import triton
import triton.language as tl

from nybble.backends.cache_codes import FLOAT_TYPES
from nybble.backends.gpu import cache as paged
from nybble.backends.gpu.heads import PAGE, Geometry, Inputs, cache_row
from nybble.backends.gpu.shares import extents, lanes_for, whose_turn
from nybble.backends.gpu.target import Target, ceil_div
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Batch, KVCache

LEAST_ROWS = 256  # (token, head) pairs that share a KV head, in the longest sequence, padding included
_MOST_BYTES = 1 << 30


def is_worthwhile(cache: KVCache, batch: Batch, g: Geometry) -> bool:
    size: int = 4 * len(cache.tensors[0]) * g.kv_heads * PAGE.value * g.size
    return cache.type not in FLOAT_TYPES and batch.longest * g.group >= LEAST_ROWS and size <= _MOST_BYTES


@triton.jit(do_not_specialize=["sequences", "least"])
def _unpack(
    inputs: Inputs, packed: tl.tuple, floats: tl.tuple, sequences: tl.tensor, least: tl.tensor, window: tl.tensor,
    SEQUENCES: tl.constexpr, G: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (KV heads, takers). The sequences' pages are lined up, and dealt to the takers in turn."""
    s, row, column = tl.arange(0, SEQUENCES), tl.arange(0, PAGE)[:, None], tl.arange(0, G.padded)[None, :]
    lengths, contexts = extents(inputs, s, sequences)
    oldest = 0 if window is None else tl.maximum(contexts - lengths - window + 1, 0) // PAGE
    counts = tl.where(lengths >= least, tl.cdiv(contexts, PAGE) - oldest, 0)
    await_inputs(PTX)
    for turn in tl.range(tl.program_id(1), tl.sum(counts), tl.num_programs(1), num_stages=1):
        sequence, page = whose_turn(counts, turn, s, oldest)
        first = cache_row(inputs, sequence, page * PAGE, tl.program_id(0), G)
        loaded = [paged.load_rows(half, first, None, PAGE, G.size, G.padded) for half in packed]
        for half in tl.static_range(2):
            tile = paged.as_tile(packed[half], loaded[half], tl.float16, PTX)
            tl.store(floats[half] + first * G.size + (row * G.size + column), tile, column < G.size)


def unpacked(target: Target, inputs: Inputs, cache: KVCache, g: Geometry, window: int | None, least: int) -> KVCache:
    """A float16 cache with the same page numbers. It holds what the sequences that bring `least` tokens can see."""
    floats = paged.allocate_floats(len(cache.tensors[0]), g.kv_heads, g.size, torch.float16, cache.tensors[0].device)
    grid, sequences = (g.kv_heads, ceil_div(4 * target.processors, g.kv_heads)), len(inputs.pages)
    arguments = inputs, paged.as_arguments(cache), floats, sequences, least, window, lanes_for(sequences), g
    target.launch(_unpack, grid, *arguments, num_warps=8)
    return cache._replace(type="f16", tensors=floats)
