"""Attention's time on the CPU with each cache type, over its time with f16: `python -m benchmarks.cache_speed`."""

import statistics
import timeit
from collections.abc import Callable
from itertools import product

import torch
import typer

from nybble import backends
from nybble.backends.cache_codes import LEVELS
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache

SHAPES = ((9, 3, 64), (32, 8, 128), (32, 4, 128), (8, 8, 128))  # heads, KV heads, head size
_PAST_THE_CACHES = 100 << 20  # bytes of f16 pages


def step(shape: tuple[int, int, int], kv_type: CacheType, depth: int, tokens: int) -> Callable[[], torch.Tensor]:
    """Attention for the last `tokens` before `depth`. One token is bound by memory, so it goes through many layers."""
    backend, (heads, kv_heads, size), pages = backends.resolve("cpu"), shape, depth // PAGE

    def attend(cache: KVCache, end: int, count: int) -> Callable[[], torch.Tensor]:
        parts = range(end - count, end), [0] * count, [0, count], [range(pages)], [0]
        batch = Batch(*(torch.tensor(part, dtype=torch.int32) for part in parts), count)
        q, k, v = (torch.randn(count, number, size) for number in (heads, kv_heads, kv_heads))
        return lambda: backend.attention(q, k, v, Attention(size**-0.5), cache, batch)

    first = backend.allocate_cache(1, kv_heads, size, kv_type)
    attend(first, PAGE, PAGE)()
    copies = max(_PAST_THE_CACHES // (4 * depth * kv_heads * size), 1) if tokens == 1 else 1
    caches = (KVCache(kv_type, tuple(page.repeat(pages, 1, 1) for page in first.tensors)) for _ in range(copies))
    layers = [attend(cache, depth, tokens) for cache in caches]
    return backend.recorded(lambda: [layer() for layer in layers][-1])


def main(depth: int = 8192, rounds: int = 7) -> None:
    print(f"| heads / KV heads / size | tokens | {' | '.join(LEVELS)} |\n|---|--:|{'--:|' * len(LEVELS)}")
    for shape, tokens in product(SHAPES, (1, 64)):
        steps = [step(shape, kv_type, depth, tokens) for kv_type in ("f16", *LEVELS)]
        runs = [[timeit.timeit(each, number=1) for each in steps] for _ in range(1 + rounds)][1:]
        plain, *others = map(statistics.median, zip(*runs, strict=True))
        ratios = " | ".join(f"{seconds / plain:.2f}" for seconds in others)
        print(f"| {' / '.join(map(str, shape))} | {tokens} | {ratios} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
