"""Times every format's matmul on a GPU beside cuBLAS on float16 weights, and prints Markdown tables."""

import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from benchmarks import cases
from nybble import backends, formats
from nybble.backends import Backend
from nybble.backends.records import Matrix, Projection, Routing

ROTATED_BYTES = 300 << 20  # several times any GPU's cache
TURNS = 21
EXPERT_SHAPE, TOP = (128, 768, 2048), 8
LAST_OF_A_FORM = (1, 2, 4, 16, 32, 64, 128, 132, 192, 256, 512)  # one more token changes the regime or the tiles
Row = dict[str, Any]
Contender = tuple[Callable[[Any], torch.Tensor], list[Any]]  # a call, and copies of its weights


def copies(backend: Backend, format: formats.Format, shape: tuple[int, ...]) -> list[Matrix]:
    pool = formats.random_blocks(format, (1 << 20) // format.block_size + 1, np.random.default_rng(0))
    data = np.resize(pool, (*shape[:-1], format.row_bytes(shape[-1])))
    first = backend.store(data, format, shape)
    count = max(2, -(-ROTATED_BYTES // first.nbytes))
    return [replace(first, streams=tuple(stream.clone() for stream in first.streams)) for _ in range(count)]


def microseconds(backend: Backend, *contenders: Contender) -> list[float]:
    """Each one's median for a call, in replays of a graph that uses every copy of its weights.

    The contenders take turns, as a card slows down when it warms up.
    """
    replays = [backend.recorded(lambda f=call, w=weights: [*map(f, 2 * w)][-1]) for call, weights in contenders]
    times = np.empty((TURNS, len(contenders)))
    for turn, index in np.ndindex(times.shape):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replays[index]()  # keeps the device busy while the host launches the timed one
        start.record()
        replays[index]()
        end.record()
        end.synchronize()
        times[turn, index] = start.elapsed_time(end) * 1e3 / (2 * len(contenders[index][1]))
    return np.median(times, 0).tolist()


def time_linear(
    backend: Backend, format: formats.Format, counts: list[int], dense: list[torch.Tensor] | None = None
) -> Iterator[Row]:
    """With `dense` weights, cuBLAS is timed too."""
    matrices = copies(backend, format, cases.TIMED_SHAPE)
    size = prod(cases.TIMED_SHAPE) * format.bits_per_weight / 8
    inputs = [torch.randn(tokens, cases.TIMED_SHAPE[1], device=backend.device) for tokens in counts]
    backend.compile(lambda: [backend.linear(x, [Projection(matrices[0])]) for x in inputs][-1])
    for x in inputs:
        contenders = [(lambda w, x=x: backend.linear(x, [Projection(w)]), matrices)]
        if dense:
            contenders.append((partial(torch.nn.functional.linear, x.half()), dense))
        times = zip(("us", "cuBLAS"), microseconds(backend, *contenders), strict=False)
        yield {"name": format.name, "tokens": len(x), "bytes": size, **dict(times)}


def report_experts(backend: Backend) -> None:
    format = formats.named("Q4_K")
    stacks = copies(backend, format, EXPERT_SHAPE)
    print("\n| experts: tokens | routing | us | TB/s of the experts touched |\n|--:|---|--:|--:|")
    for tokens in (16, 512):
        for name, skew in (("even", 0), ("skewed", 2)):
            scores = torch.randn(tokens, EXPERT_SHAPE[0]) + skew * torch.randn(EXPERT_SHAPE[0])
            x, ids = torch.randn(tokens, EXPERT_SHAPE[2]).cuda(), scores.topk(TOP).indices.int().cuda()
            [time] = microseconds(
                backend, (lambda w, x=x, i=ids: backend.linear(x, [Projection(w)], routing=Routing(i)), stacks)
            )
            touched = len(ids.unique()) * EXPERT_SHAPE[1] * format.row_bytes(EXPERT_SHAPE[2])
            print(f"| {tokens} | {name} | {time:.1f} | {touched / time / 1e6:.2f} |")


def report_sweep(backend: Backend) -> None:
    counts = sorted({count + more for count in LAST_OF_A_FORM for more in (0, 1)})
    print("\n| us for tokens |", " | ".join(map(str, counts)), "| largest step |")
    print("|---" + "|--:" * (len(counts) + 1) + "|")
    for format in formats.WEIGHTS:
        times = {row["tokens"]: row["us"] for row in time_linear(backend, format, counts)}
        step = max(times[count + 1] / times[count] for count in LAST_OF_A_FORM)
        print(f"| {format.name} |", " | ".join(f"{us:.0f}" for us in times.values()), f"| {step:.2f} |", flush=True)


def measure(
    names: Annotated[list[str] | None, typer.Argument(help="Formats, `experts` or `sweep`. By default, all.")] = None,
    save: Annotated[Path | None, typer.Option(help="A JSON file for `plot`.")] = None,
) -> None:
    """Time the kernels on the first GPU."""
    torch.manual_seed(0)
    backend = backends.resolve("cuda")
    dense, rows = [torch.randn(cases.TIMED_SHAPE, device=backend.device).half() / 50 for _ in range(2)], []
    headings = [f"{tokens} tokens, times cuBLAS" for tokens in cases.REGIME_TOKENS[1:]]
    print(f"{backend.describe()}\n\n| format | 1 token, us | TB/s |", " | ".join(headings), "|")
    print("|---" + "|--:" * (2 + len(headings)) + "|")
    for format, group in groupby(cases.timed(), lambda case: case.format):
        if not names or format.name in names:
            one, *more = time_linear(backend, format, [case.tokens for case in group], dense)
            ratios = " | ".join(f"{row['cuBLAS'] / row['us']:.2f}" for row in more)
            print(f"| {format.name} | {one['us']:.1f} | {one['bytes'] / one['us'] / 1e6:.2f} | {ratios} |", flush=True)
            rows += [one, *more]
    for name, report in (("experts", report_experts), ("sweep", report_sweep)):
        if not names or name in names:
            report(backend)
    if save:
        save.write_text(json.dumps({"device": backend.target.name, "rows": rows}))


def plot(results: Path, image: Path, terabytes: float = 3.16, teraflops: float = 800) -> None:
    """Draw saved results under the device's two ceilings."""
    from matplotlib import pyplot

    saved = json.loads(results.read_text())
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    intensity = np.geomspace(0.4, 1e5, 200)
    axes.loglog(intensity, np.minimum(intensity * terabytes, teraflops), color="black", label="limit")
    for tokens in cases.REGIME_TOKENS:
        work = 2 * tokens * prod(cases.TIMED_SHAPE)
        rows = [row for row in saved["rows"] if row["tokens"] == tokens]
        points = [(work / row["bytes"], work / row["us"] / 1e6) for row in rows]
        axes.scatter(*np.transpose(points), s=14, label=f"tokens: {tokens}")
        library = statistics.median(row["cuBLAS"] for row in rows)
        axes.scatter(work / (2 * prod(cases.TIMED_SHAPE)), work / library / 1e6, marker="x", c="black")
    axes.set(xlabel="operations for each byte of weights", ylabel="tera-operations a second")
    axes.set_title(f"{saved['device']}: a dot for each format, a cross for cuBLAS on f16", fontsize=10)
    axes.legend()
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command()(measure)
    app.command()(plot)
    app()
