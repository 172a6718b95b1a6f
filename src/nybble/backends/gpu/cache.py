"""The KV cache's pages: rows of floats, or rows of units in the same streams as weights, [pages, heads, PAGE]."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from nybble import formats
from nybble.backends import cache_codes
from nybble.backends.cache_codes import FLOAT_TYPES
from nybble.backends.gpu import decode
from nybble.backends.gpu.streams import Streams, load_units
from nybble.backends.gpu.tuples import stack
from nybble.backends.gpu.vendor import opaque
from nybble.backends.gpu.weights import as_argument, empty_streams
from nybble.backends.records import PAGE, CacheType, KVCache
from nybble.formats.layout import Layout

_reaches = triton.constexpr_function(cache_codes.reaches)
MOST_SPLIT_PROGRAMS = 4096  # of attention, if they are to share keys: each has a counter


def allocate(pages: int, heads: int, head_size: int, type: CacheType, device: torch.device) -> KVCache:
    if type in FLOAT_TYPES:
        tensors = allocate_floats(pages, heads, head_size, FLOAT_TYPES[type], device)
    else:
        halves = (empty_streams(formats.named(type), (pages, heads, PAGE), head_size, device) for _ in "kv")
        tensors = sum(halves, ())
    return KVCache(type, tensors, torch.zeros(MOST_SPLIT_PROGRAMS, dtype=torch.int32, device=device))


def allocate_floats(pages: int, heads: int, size: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(torch.empty(pages, heads, PAGE, size, dtype=dtype, device=device) for _ in "kv")


def as_arguments(cache: KVCache) -> tuple[Streams, Streams]:
    """The keys and the values. Unlike those of weights, rows of floats are neither padded nor typed as words."""
    half, format = len(cache.tensors) // 2, formats.named(cache.type)
    return as_argument(format, cache.tensors[:half]), as_argument(format, cache.tensors[half:])


def as_copiers(cache: KVCache, rows: int) -> tuple[TensorDescriptor, ...]:
    """For the copy engine to fetch so many rows of floats at a time."""
    return tuple(TensorDescriptor.from_tensor(half.flatten(0, 2), [rows, half.shape[3]]) for half in cache.tensors)


@triton.jit
def load_rows(
    rows: Streams, first: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """For `as_tile`, with zeros from row `count` on unless that is None. Unwritten rows may hold NaN."""
    row = tl.arange(0, ROWS)[:, None]
    live = row < (ROWS if count is None else count)
    if rows.layout.kind == "float":
        column = tl.arange(0, PADDED)[None, :]
        loaded = tl.load(rows.low + first * SIZE + (row * SIZE + column), live & (column < SIZE), 0.0)
    else:
        UNITS: tl.constexpr = SIZE // 32
        unit = tl.arange(0, PADDED // 32)[None, :]
        loaded = load_units(rows, first * UNITS, row * UNITS + unit, 0, live & (unit < UNITS))
    return loaded


@triton.jit
def as_tile(rows: Streams, loaded: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """[ROWS, PADDED]"""
    if rows.layout.kind == "float":
        tile = loaded
    else:
        values = opaque(stack(decode.weights(rows, loaded, tl.float16, PTX)), PTX)
        tile = tl.reshape(values, (values.shape[0], values.shape[1] * 32))
    return tile.to(DTYPE)


@triton.jit
def _store_plane(
    stream: tl.tensor, unit: tl.tensor, codes: tl.tensor, live: tl.tensor,
    BITS: tl.constexpr, NIBBLE_WISE: tl.constexpr,
) -> None:  # fmt: skip
    """codes [rows, units, 32], of `BITS` each"""
    place = tl.arange(0, 32 // BITS)
    shifts = 4 * place if NIBBLE_WISE else place % 4 * 8 + place // 4 * BITS
    words = tl.sum(tl.reshape(codes, codes.shape[:2] + [BITS, 32 // BITS]) << shifts, 3)
    tl.store(stream + unit[:, :, None] * BITS + tl.arange(0, BITS), words, live[:, :, None])


@triton.constexpr_function
def _level(layout: Layout, index: int) -> float:
    return layout.table[index] - layout.zero


@triton.jit
def _nearest(steps: tl.tensor, LOWEST: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """Codes, and their levels."""
    if L.kind == "table":
        both = tl.full(steps.shape, LOWEST * 16, tl.int32)  # a level above its code, so that one choice moves both
        for i in tl.static_range(1, 16):
            both = tl.where(steps > (_level(L, i - 1) + _level(L, i)) / 2, _level(L, i) * 16 + i, both)
        codes, levels = both & 15, (both >> 4).to(tl.float32)
    else:
        levels = tl.floor(tl.clamp(steps, LOWEST, L.largest - L.zero) + 0.5)
        codes = levels.to(tl.int32) + L.zero
    return codes, levels


@triton.jit
def _quantized(groups: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """[rows, units, 32] -> codes, levels and float16 scales [rows, units, 1]. The tries' latencies overlap."""
    LOWEST: tl.constexpr = max(-L.zero, -127)
    REACHES: tl.constexpr = _reaches((L.low_bytes + L.high_bytes) // 4)
    most, least = tl.max(groups, 2, keep_dims=True), tl.min(groups, 2, keep_dims=True)
    unit = tl.where(most > -least, most, least) / LOWEST
    steps = groups / tl.where(unit == 0, 1.0, unit)
    for i in tl.static_range(len(REACHES)):
        new_codes, new_levels = _nearest(steps * REACHES[i], LOWEST, L)
        overlap = tl.sum(steps * new_levels, 2, keep_dims=True)
        new_fit = overlap / tl.maximum(tl.sum(new_levels * new_levels, 2, keep_dims=True), 1.0)
        if i == 0:
            codes, levels, fit, gain = new_codes, new_levels, new_fit, new_fit * overlap
        else:
            better = new_fit * overlap > gain
            codes, levels = tl.where(better, new_codes, codes), tl.where(better, new_levels, levels)
            fit, gain = tl.where(better, new_fit, fit), tl.maximum(gain, new_fit * overlap)
    return codes, levels, (fit * unit).to(tl.float16)


@triton.jit
def store_rows(rows: Streams, row: tl.tensor, live: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Writes values [n, PADDED] to the rows [n, 1] that are `live`, and returns what will be read back."""
    PADDED: tl.constexpr = values.shape[1]
    if rows.layout.kind == "float":
        column = tl.arange(0, PADDED)[None, :]
        stored = values.to(rows.low.dtype.element_ty)
        tl.store(rows.low + row * SIZE + column, stored, live & (column < SIZE))
    else:
        L: tl.constexpr = rows.layout
        codes, levels, scale = _quantized(tl.reshape(values, (values.shape[0], PADDED // 32, 32)), L)
        index = tl.arange(0, PADDED // 32)[None, :]
        unit, live = row * (SIZE // 32) + index, live & (index < SIZE // 32)
        BITS: tl.constexpr = L.low_bytes // 4
        _store_plane(rows.low, unit, codes & (1 << BITS) - 1, live, BITS, L.kind == "table")
        if L.high_bytes:
            _store_plane(rows.high, unit, codes >> BITS, live, L.high_bytes // 4, False)
        tl.store(rows.block + unit[:, :, None], scale.to(tl.int16, bitcast=True), live[:, :, None])
        stored = tl.reshape(levels * scale.to(tl.float32), values.shape)
    return stored.to(tl.float32)
