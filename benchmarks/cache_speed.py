"""Attention's time with each cache type, over its time with f16: `python -m benchmarks.cache_speed`."""

import statistics
import timeit
from collections.abc import Callable
from itertools import accumulate, batched, product

import torch
import typer

from nybble import backends
from nybble.backends import Backend
from nybble.backends.cache_codes import LEVELS
from nybble.backends.records import PAGE, Attention, Batch, CacheType, KVCache

SHAPES = ((9, 3, 64), (32, 8, 128), (32, 4, 128), (8, 8, 128))  # heads, KV heads, head size
_PAST_THE_CACHES = 100 << 20  # bytes of f16 pages


def step(
    backend: Backend, shape: tuple[int, int, int], kv_type: CacheType, depth: int, lengths: list[int]
) -> Callable[[], torch.Tensor]:
    """Attention for each sequence's last tokens before `depth`, through enough layers to be read from memory."""
    (heads, kv_heads, size), device = shape, backend.device

    def attend(end: int, lengths: list[int]) -> Callable[[KVCache], torch.Tensor]:
        positions = [position for length in lengths for position in range(end - length, end)]
        owners = [owner for owner, length in enumerate(lengths) for _ in range(length)]
        pages = list(batched(range(len(lengths) * end // PAGE), end // PAGE))
        parts = positions, owners, [0, *accumulate(lengths)], pages, [0] * len(lengths)
        batch = Batch(*(torch.tensor(part, dtype=torch.int32, device=device) for part in parts), max(lengths))
        q, k, v = (torch.randn(len(owners), number, size, device=device) for number in (heads, kv_heads, kv_heads))
        return lambda cache: backend.attention(q, k, v, Attention(size**-0.5), cache, batch)

    first, tokens = backend.allocate_cache(1, kv_heads, size, kv_type), len(lengths) * depth
    attend(PAGE, [PAGE])(first)
    budget = _PAST_THE_CACHES * (1 if device.type == "cpu" else 20)  # a GPU's run has to outlast its launch
    copies = max(budget // (4 * tokens * kv_heads * size), 1) if max(lengths) == 1 or device.type != "cpu" else 1
    layer, filled = attend(depth, lengths), lambda page: torch.cat([page] * (tokens // PAGE))
    caches = [first._replace(tensors=tuple(map(filled, first.tensors))) for _ in range(copies)]
    return lambda: [layer(cache) for cache in caches][-1]


def main(depth: int = 8192, rounds: int = 7, device: str = "cpu", prompt: int = 64, company: int = 7) -> None:
    """Time one token, a `prompt`, and that prompt beside a `company` of sequences that generate."""
    backend = backends.resolve(device)
    print(f"| heads / KV heads / size | tokens | {' | '.join(LEVELS)} |\n|---|--:|{'--:|' * len(LEVELS)}")
    steps = {"1": [1], f"{prompt}": [prompt], f"{prompt} + {company} x 1": [1] * company + [prompt]}
    for shape, (name, lengths) in product(SHAPES, steps.items()):
        replays = [backend.recorded(step(backend, shape, kv_type, depth, lengths)) for kv_type in ("f16", *LEVELS)]
        timers = [timeit.Timer(lambda replay=replay: replay()[0, 0].item()) for replay in replays]
        runs = [[timer.timeit(1) for timer in timers] for _ in range(1 + rounds)][1:]
        plain, *others = map(statistics.median, zip(*runs, strict=True))
        ratios = " | ".join(f"{seconds / plain:.2f}" for seconds in others)
        print(f"| {' / '.join(map(str, shape))} | {name} | {ratios} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
