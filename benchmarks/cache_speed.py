"""Attention's time with each cache type, over its time with f16: `python -m benchmarks.cache_speed`."""

import statistics
import timeit
from collections.abc import Callable
from itertools import product

import torch
import typer

from nybble import backends
from nybble.backends import Backend
from nybble.backends.cache_codes import LEVELS
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache

SHAPES = ((9, 3, 64), (32, 8, 128), (32, 4, 128), (8, 8, 128))  # heads, KV heads, head size
_PAST_THE_CACHES = 100 << 20  # bytes of f16 pages


def step(
    backend: Backend, shape: tuple[int, int, int], kv_type: CacheType, depth: int, tokens: int
) -> Callable[[], object]:
    """Attention for the last `tokens` before `depth`. One token is bound by memory, so it goes through many layers."""
    (heads, kv_heads, size), pages, device = shape, depth // PAGE, backend.device

    def attend(cache: KVCache, end: int, count: int) -> Callable[[], torch.Tensor]:
        parts = range(end - count, end), [0] * count, [0, count], [range(pages)], [0]
        batch = Batch(*(torch.tensor(part, dtype=torch.int32, device=device) for part in parts), count)
        q, k, v = (torch.randn(count, number, size, device=device) for number in (heads, kv_heads, kv_heads))
        return lambda: backend.attention(q, k, v, Attention(size**-0.5), cache, batch)

    first = backend.allocate_cache(1, kv_heads, size, kv_type)
    attend(first, PAGE, PAGE)()
    budget = _PAST_THE_CACHES * (1 if device.type == "cpu" else 20)  # a GPU's run has to outlast its launch
    copies = max(budget // (4 * depth * kv_heads * size), 1) if tokens == 1 or device.type != "cpu" else 1
    caches = (first._replace(tensors=tuple(torch.cat([page] * pages) for page in first.tensors)) for _ in range(copies))
    layers = [attend(cache, depth, tokens) for cache in caches]
    replay = backend.recorded(lambda: [layer() for layer in layers][-1])
    return lambda: replay()[0, 0].item()


def main(depth: int = 8192, rounds: int = 7, device: str = "cpu", prompt: int = 64) -> None:
    backend = backends.resolve(device)
    print(f"| heads / KV heads / size | tokens | {' | '.join(LEVELS)} |\n|---|--:|{'--:|' * len(LEVELS)}")
    for shape, tokens in product(SHAPES, (1, prompt)):
        steps = [step(backend, shape, kv_type, depth, tokens) for kv_type in ("f16", *LEVELS)]
        runs = [[timeit.timeit(each, number=1) for each in steps] for _ in range(1 + rounds)][1:]
        plain, *others = map(statistics.median, zip(*runs, strict=True))
        ratios = " | ".join(f"{seconds / plain:.2f}" for seconds in others)
        print(f"| {' / '.join(map(str, shape))} | {tokens} | {ratios} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
