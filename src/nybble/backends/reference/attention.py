"""Attention over the paged cache, a sequence at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from nybble import formats
from nybble.backends.cache_codes import FLOAT_TYPES, LEVELS, code_bits, reaches, rotation_size
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache
from nybble.backends.reference.linear import normalize


def allocate_cache(pages: int, heads: int, head_size: int, type: CacheType, device: torch.device) -> KVCache:
    """Keys and values, [pages, PAGE, heads] rows of bytes."""
    shape = pages, PAGE, heads, formats.named(type).row_bytes(head_size)
    return KVCache(type, tuple(torch.empty(shape, dtype=torch.uint8, device=device) for _ in "kv"))


def rotations(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    angles = positions[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], 1) * magnitude


def rotate(x: Tensor, rotations: Tensor | None, halves: bool) -> Tensor:
    if rotations is None:
        return x
    cos, sin, pairs = rotations[:, None, 0], rotations[:, None, 1], rotations.shape[-1]
    first, second = (slice(pairs), slice(pairs, 2 * pairs)) if halves else (slice(i, 2 * pairs, 2) for i in (0, 1))
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., first] * sin + x[..., second] * cos
    return rotated


def hadamard(x: Tensor, size: int) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of each `size` values of the last axis. It is its own inverse."""
    shape = x.shape
    for level in range(size.bit_length() - 1):
        a, b = x.reshape(-1, 2, 1 << level).unbind(1)
        x = torch.stack([a + b, a - b], 1)
    return x.reshape(shape) / size**0.5  # type: ignore[no-any-return]


def packed(x: Tensor, type: CacheType) -> Tensor:
    """[..., D] -> rows of bytes. Each 32 quantised values are a scale, then the bits of their codes."""
    if type in FLOAT_TYPES:
        return x.to(FLOAT_TYPES[type]).contiguous().view(torch.uint8)
    groups, table = torch.unflatten(x, -1, (-1, 32)), x.new_tensor(LEVELS[type])
    unit = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / table[0]
    steps = groups / unit.where(unit != 0, 1)
    bounds = (table[1:] + table[:-1]) / 2
    codes = torch.stack([torch.bucketize(steps * reach, bounds) for reach in reaches(code_bits(type))])
    overlaps = (steps * table[codes]).sum(-1, keepdim=True)
    fits = overlaps / table[codes].square().sum(-1, keepdim=True).clamp(min=1)
    best = (fits * overlaps).argmax(0, keepdim=True)
    scale, codes = (fits.take_along_dim(best, 0)[0] * unit).half(), codes.take_along_dim(best, 0)[0]
    return torch.cat([scale.view(torch.uint8), _regrouped(codes, code_bits(type), 8).byte()], -1).flatten(-2)


def unpacked(rows: Tensor, type: CacheType) -> Tensor:
    if type in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[type]).float()
    groups = torch.unflatten(rows, -1, (-1, formats.named(type).block_bytes))
    scale = groups[..., :2].view(torch.float16).float()
    codes = _regrouped(groups[..., 2:], 8, code_bits(type))
    return (scale.new_tensor(LEVELS[type])[codes] * scale).flatten(-2)


def _regrouped(numbers: Tensor, bits: int, new_bits: int) -> Tensor:
    places = torch.arange(8, device=numbers.device)
    stream = (numbers[..., None] >> places[:bits] & 1).flatten(-2)
    return (torch.unflatten(stream, -1, (-1, new_bits)) << places[:new_bits]).sum(-1)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: Attention,
    cache: KVCache,
    batch: Batch,
    rotations: Tensor | None,
    append: bool,
) -> Tensor:
    q = rotate(normalize(q, spec.q_norm), rotations, spec.rotate_halves)
    k = rotate(normalize(k, spec.k_norm), rotations, spec.rotate_halves)
    v = normalize(v, spec.v_norm)
    size = rotation_size(q.shape[-1]) if cache.type in LEVELS else 1
    q, k, v = (hadamard(x, size) for x in (q, k, v))
    if append:
        for pages, new in zip(cache.tensors, (k, v), strict=True):
            pages[batch.pages[batch.owners, batch.positions // PAGE], batch.positions % PAGE] = packed(new, cache.type)
    out = torch.empty_like(q)
    for table, (start, end) in zip(batch.pages, pairwise(batch.starts.tolist()), strict=True):
        if end > start:
            out[start:end] = _attend(q[start:end], batch.positions[start:end], table, spec, cache)
    return hadamard(out, size)


def _attend(q: Tensor, positions: Tensor, table: Tensor, spec: Attention, cache: KVCache) -> Tensor:
    window = spec.window or int(positions[-1]) + 1
    seen = torch.arange(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1, device=q.device)
    keys, values = (unpacked(pages[table[seen // PAGE], seen % PAGE], cache.type) for pages in cache.tensors)
    keys, values = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (keys, values))
    distance = positions[:, None] - seen
    scores = torch.einsum("qhd,khd->hqk", q, keys) * spec.scale
    scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(seen)], values)
