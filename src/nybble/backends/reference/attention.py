"""Attention over the paged cache, a sequence at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from nybble.backends.cache_codes import FLOAT_TYPES, LEVELS, rotation_size
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache
from nybble.backends.reference.linear import normalize


def allocate_cache(pages: int, heads: int, head_size: int, type: CacheType, device: torch.device) -> KVCache:
    """Keys and values [pages, PAGE, heads, D]. Quantised types keep each rounded value as a float."""
    shape, dtype = (pages, PAGE, heads, head_size), FLOAT_TYPES.get(type, torch.float32)
    return KVCache(type, tuple(torch.empty(shape, dtype=dtype, device=device) for _ in "kv"))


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


def rounded(x: Tensor, levels: tuple[int, ...]) -> Tensor:
    groups, table = x.reshape(-1, 32), x.new_tensor(levels)
    scale = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / levels[0]).half().float()
    nearest = torch.bucketize(torch.where(scale == 0, 0, groups / scale), (table[1:] + table[:-1]) / 2)
    return (table[nearest] * scale).view(x.shape)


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
    levels, size = LEVELS.get(cache.type), rotation_size(q.shape[-1])
    if levels:
        q, k, v = hadamard(q, size), rounded(hadamard(k, size), levels), rounded(hadamard(v, size), levels)
    if append:
        for pages, new in zip(cache.tensors, (k, v), strict=True):
            pages[batch.pages[batch.owners, batch.positions // PAGE], batch.positions % PAGE] = new.to(pages.dtype)
    out = torch.empty_like(q)
    for table, (start, end) in zip(batch.pages, pairwise(batch.starts.tolist()), strict=True):
        if end > start:
            out[start:end] = _attend(q[start:end], batch.positions[start:end], table, spec, cache)
    return hadamard(out, size) if levels else out


def _attend(q: Tensor, positions: Tensor, table: Tensor, spec: Attention, cache: KVCache) -> Tensor:
    window = spec.window or int(positions[-1]) + 1
    seen = torch.arange(max(0, int(positions[0]) - window + 1), int(positions[-1]) + 1, device=q.device)
    keys, values = (pages[table[seen // PAGE], seen % PAGE].to(q.dtype) for pages in cache.tensors)
    keys, values = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (keys, values))
    distance = positions[:, None] - seen
    scores = torch.einsum("qhd,khd->hqk", q, keys) * spec.scale
    scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    if spec.sinks is not None:
        scores = torch.cat([scores, spec.sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(seen)], values)
