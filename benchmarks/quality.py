"""What nybble's quantiser loses, and how long it takes, beside llama.cpp's."""

import json
import os
import re
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.compare import LlamaFolder, output_of
from benchmarks.ggml import Ggml
from nybble import formats, gguf
from nybble.encoding.rows import normalized, search_on
from nybble.quantizer.importance import ImportanceMatrix

METHODS = {"llama": "llama-quantize --imatrix", "imatrix": "nybble --imatrix", "calibrate": "nybble --calibrate"}

app = typer.Typer(add_completion=False)


@app.command()
def measure(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An F16 or BF16 GGUF file.")],
    llama: LlamaFolder,
    calibration: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
    unseen: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
    recipes: Annotated[str, typer.Option(help="A comma list.")] = "Q4_K_M,Q2_K",
    chunks: Annotated[int, typer.Option(min=1, help="Of the unseen text. All of the other is used.")] = 8,
    methods: Annotated[str, typer.Option(help="A comma list.")] = ",".join(METHODS),
    keep: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Holds this model's matrix and logits for reuse.")
    ] = None,
    threads: Annotated[int, typer.Option("-t", "--threads", min=1)] = 1,
) -> None:
    """Print a line of JSON for each recipe and method: size, mean KL divergence and CPU time."""
    if unknown := set(methods.split(",")) - set(METHODS):
        raise typer.BadParameter(f"there is no method {unknown.pop()!r}; choose from {', '.join(METHODS)}")
    with tempfile.TemporaryDirectory() as folder:
        imatrix, base, out = (
            Path(keep or folder, "imatrix.gguf"),
            Path(keep or folder, "base.kld"),
            f"{folder}/out.gguf",
        )
        programs, common = llama.resolve(), ["-c", 512, "-t", threads]
        scorer = [programs / "llama-perplexity", *common, "--kl-divergence-base", base]
        if not (imatrix.exists() and base.exists()):
            output_of(programs / "llama-imatrix", *common, "-m", model, "-f", calibration, "--no-ppl", "-o", imatrix)
            output_of(*scorer, "-m", model, "-f", unseen, "--chunks", chunks)
        for recipe, method in product(recipes.split(","), methods.split(",")):
            ours = _quantize(model, out, recipe, threads)
            commands = {
                "llama": [programs / "llama-quantize", "--imatrix", imatrix, model, out, recipe, threads],
                "imatrix": [*ours, "--imatrix", imatrix],
                "calibrate": [*ours, "--calibrate", calibration, "--chunks", sys.maxsize],
            }
            start = _children_seconds()
            output_of(*commands[method])
            seconds = _children_seconds() - start
            log = output_of(*scorer, "-m", out, "--kl-divergence")
            kl, error = map(float, re.findall(r"Mean +KLD: +(\S+) \S+ +(\S+)", log)[0])
            row = {"model": model.stem, "recipe": recipe, "method": method, "bytes": Path(out).stat().st_size}
            print(json.dumps(row | {"kl": kl, "kl_error": error, "cpu_seconds": round(seconds, 1)}), flush=True)


@app.command()
def speed(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An F16 or BF16 GGUF file.")],
    llama: LlamaFolder,
    recipes: Annotated[str, typer.Option(help="A comma list.")] = "Q4_K_M,Q8_0",
    imatrix: Annotated[Path | None, typer.Option(exists=True, dir_okay=False)] = None,
    threads: Annotated[int, typer.Option("-t", "--threads", min=1)] = 1,
) -> None:
    """Print the wall time of each whole command on the CPU. nybble's first use of a type includes compiling it."""
    option = ["--imatrix", imatrix] if imatrix else []
    print("recipe     llama-quantize  nybble")
    for recipe in recipes.split(","):
        seconds = []
        for is_ours in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                out = f"{folder}/out.gguf"
                theirs = [llama.resolve() / "llama-quantize", *option, model, out, recipe, threads]
                command = _quantize(model, out, recipe, threads) + option if is_ours else theirs
                seconds.append(timeit.timeit(partial(output_of, *command), number=1))
        print(f"{recipe:10} {seconds[0]:14.2f} {seconds[1]:7.2f}", flush=True)


@app.command()
def encoders(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="An F16 GGUF file.")],
    tensor: Annotated[str, typer.Argument(help="A matrix whose rows 256 divides. Of experts, the first is used.")],
    llama: LlamaFolder,
    imatrix: Annotated[Path, typer.Option(exists=True, dir_okay=False)],
) -> None:
    """Print each format's importance-weighted squared error over ggml's, and one thread's nanoseconds a weight."""
    file, search = gguf.open(model), search_on("cpu")
    if (columns := ImportanceMatrix.read(imatrix).columns(file.tensors[tensor])) is None:
        raise typer.BadParameter(f"{imatrix} has no entry for {tensor}")
    w = columns[0]
    x = file.data(tensor).view(np.float16).reshape(len(columns), -1, len(w))[0].astype(np.float32)
    print("format   error ratio  ns, nybble  ns, ggml")
    with Ggml(llama) as ggml:
        for format in formats.QUANTIZED:
            encode = partial(search.encode, format, x, normalized(w))
            ours, theirs = encode(), np.empty((len(x), format.row_bytes(len(w))), np.uint8)
            ggml("quantize_init", format.id)
            their_encode = partial(ggml, "quantize_chunk", format.id, x.ctypes, theirs.ctypes, 0, *x.shape, w.ctypes)
            ns = [
                1e9 * timeit.timeit(call, timer=time.process_time, number=1) / x.size for call in (encode, their_encode)
            ]
            decoded = (formats.decode(format, data.reshape(-1, format.block_bytes)) for data in (ours, theirs))
            errors = [(w * (weights.reshape(x.shape) - x) ** 2).sum() for weights in decoded]
            print(f"{format.name:8} {errors[0] / errors[1]:11.3f} {ns[0]:11.1f} {ns[1]:9.1f}", flush=True)


@app.command()
def chart(results: Annotated[Path, typer.Argument(exists=True, help="Lines from `measure`.")], output: Path) -> None:
    """Draw size against KL divergence, with a panel for each model."""
    from matplotlib.figure import Figure

    rows: list[dict[str, Any]] = [json.loads(line) for line in results.read_text().splitlines()]
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure = Figure(figsize=(5 * len(models), 3.8), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        for method, label in METHODS.items():
            own = [row for row in rows if (row["model"], row["method"]) == (model, method)]
            points = sorted((row["bytes"] / 1e6, row["kl"], row["recipe"]) for row in own)
            sizes, divergences, recipes = zip(*points, strict=True)
            axes.semilogy(sizes, divergences, "o-", label=label)
        axes.set_xticks(sizes, [f"{size:.0f}\n{recipe}" for size, recipe in zip(sizes, recipes, strict=True)])
        axes.set(title=model, xlabel="MB", ylabel="mean KL divergence")
        axes.grid(which="both", alpha=0.2)
        axes.legend()
    figure.savefig(output)


def _quantize(model: Path, out: str, recipe: str, threads: int) -> list[object]:
    return [sys.executable, "-m", "nybble", "quantize", model, out, recipe, "-t", threads, "--device", "cpu"]


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system


if __name__ == "__main__":
    app()
