"""Times `linear` on the CPU beside ggml's matmul, and over token counts. It prints a Markdown table."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Annotated

import numpy as np
import psutil
import torch
import typer

import nybble
from benchmarks.cases import TIMED_SHAPE
from benchmarks.compare import LlamaFolder
from benchmarks.ggml import Ggml
from nybble import backends, formats
from nybble.formats import Format

ROTATED_BYTES = 160 << 20  # for each program; several times the last-level cache that a few cores share
SHAPES = {1: TIMED_SHAPE, 512: (2048, 4096)}  # by tokens
SWEEP = (*range(1, 18), 32, 33, 64, 65, 128, 129, 256, 257)
Call = Callable[[], object]


def random_weights(format: Format, shape: tuple[int, int]) -> tuple[np.ndarray, int]:
    """Their bytes, and how many copies to go round."""
    pool = formats.random_blocks(format, (1 << 20) // format.block_size + 1, np.random.default_rng(0))
    data = np.resize(pool, (shape[0], format.row_bytes(shape[1])))
    return data, -(-ROTATED_BYTES // data.nbytes)


def medians(contenders: Sequence[Iterable[Call]], turns: int) -> list[float]:
    """Seconds for a call of each contender. They take turns, and each goes round its calls."""
    rotations, times = list(map(cycle, contenders)), np.empty((1 + turns, len(contenders)))
    for turn, index in np.ndindex(times.shape):
        call, started = next(rotations[index]), time.perf_counter()
        call()
        times[turn, index] = time.perf_counter() - started
    return [statistics.median(column) for column in times[1:].T]


def beside_ggml(ggml: Ggml, format: Format, tokens: int, turns: int) -> list[str]:
    shape = SHAPES[tokens]
    (data, copies), x = random_weights(format, shape), torch.randn(tokens, shape[1])
    copies, their_x = min(copies, 1 + turns), ggml.tensor(x.numpy(), x.shape)
    theirs = [ggml.graph("mul_mat", ggml.weights(data, shape, format.id), their_x) for _ in range(copies)]
    ours = [partial(nybble.ops.linear, x, nybble.QTensor.from_bytes(data, format.name, shape)) for _ in range(copies)]
    for (compute, result), linear in zip(theirs, ours, strict=True):
        compute()
        expected = torch.frombuffer(ggml.read(result), dtype=torch.float32)
        assert torch.dist(linear().flatten(), expected) < 0.05 * expected.norm(), "the programs disagree"
    slow, fast = medians([[compute for compute, _ in theirs], ours], turns)
    return [*(f"{x.numel() * shape[0] / seconds / 1e9:.0f}" for seconds in (slow, fast)), f"{slow / fast:.2f}"]


def worst_step(format: Format, turns: int) -> str:
    """The most that one more token raises the time for each."""
    shape = SHAPES[512]
    data, copies = random_weights(format, shape)
    weights = cycle([nybble.QTensor.from_bytes(data, format.name, shape) for _ in range(copies)])
    calls = [[lambda x=torch.randn(tokens, shape[1]): nybble.ops.linear(x, next(weights))] for tokens in SWEEP]  # noqa: B008
    each = {tokens: seconds / tokens for tokens, seconds in zip(SWEEP, medians(calls, turns), strict=True)}
    rise, tokens = max((each[tokens] / each[tokens - 1] - 1, tokens) for tokens in SWEEP if tokens - 1 in each)
    return f"{rise:+.0%} at {tokens}"


def main(
    llama: LlamaFolder,
    only: Annotated[str, typer.Option(help="A comma list of formats.")] = "",
    threads: Annotated[int, typer.Option("-t", "--threads", min=1)] = psutil.cpu_count(logical=False) or 1,
    turns: Annotated[int, typer.Option(min=1, help="Timed calls for each figure. The median is shown.")] = 9,
    sweep: bool = True,
) -> None:
    """Speeds are in billions of multiply-adds a second."""
    torch.set_num_threads(threads)
    print(backends.resolve("cpu").describe())
    print("\n| format | 1 token: ggml | nybble | ratio | 512 tokens: ggml | nybble | ratio | worst step |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for format in map(formats.named, only.split(",")) if only else formats.WEIGHTS:
        cells = [format.name]
        for tokens in SHAPES:
            with Ggml(llama, threads) as ggml:
                cells += beside_ggml(ggml, format, tokens, turns)
        print("|", " | ".join([*cells, worst_step(format, turns) if sweep else ""]), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
