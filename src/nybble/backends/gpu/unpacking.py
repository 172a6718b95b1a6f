"""Quantised pages, decoded once for a long prompt. Otherwise each tile of its rows would decode them again."""

import torch
import triton
import triton.language as tl

from nybble.backends.gpu import cache as paged
from nybble.backends.gpu.heads import PAGE, Geometry, Inputs, cache_row
from nybble.backends.gpu.target import Target
from nybble.backends.gpu.vendor import await_inputs
from nybble.backends.records import Batch, KVCache

LEAST_ROWS = 4096  # (token, head) pairs in the average sequence, padding included
_MOST_BYTES = 1 << 30


def is_worthwhile(cache: KVCache, batch: Batch, g: Geometry) -> bool:
    size: int = 4 * len(cache.tensors[0]) * g.kv_heads * PAGE.value * g.size
    return len(batch.positions) * g.heads >= LEAST_ROWS * len(batch.pages) and size <= _MOST_BYTES


@triton.jit
def _unpack(inputs: Inputs, packed: tl.tuple, floats: tl.tuple, G: tl.constexpr, PTX: tl.constexpr) -> None:
    """The grid is (columns of the page table, KV heads, sequences)."""
    start, sequence = tl.program_id(0) * PAGE, tl.program_id(2)
    first_token, end_token = tl.load(inputs.starts + sequence), tl.load(inputs.starts + sequence + 1)
    last = tl.load(inputs.positions + end_token - 1, end_token > first_token, -1)
    await_inputs(PTX)
    if start <= last:
        first = cache_row(inputs, sequence, start, tl.program_id(1), G)
        row, column = tl.arange(0, PAGE)[:, None], tl.arange(0, G.padded)[None, :]
        for half in tl.static_range(2):
            loaded = paged.load_rows(packed[half], first, None, PAGE, G.size, G.padded)
            tile = paged.as_tile(packed[half], loaded, tl.float16, PTX)
            tl.store(floats[half] + first * G.size + (row * G.size + column), tile, column < G.size)


def unpacked(target: Target, inputs: Inputs, cache: KVCache, g: Geometry) -> KVCache:
    """A float16 cache with the same page numbers. Only the pages of the step's sequences are filled."""
    sequences, columns = inputs.pages.shape
    floats = paged.allocate_floats(len(cache.tensors[0]), g.kv_heads, g.size, torch.float16, cache.tensors[0].device)
    target.launch(_unpack, (columns, g.kv_heads, sequences), inputs, paged.as_arguments(cache), floats, g, num_warps=8)
    return cache._replace(type="f16", tensors=floats)
