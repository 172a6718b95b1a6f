"""Quantises a model with llama-quantize and with nybble, and has llama-perplexity measure what each result lost."""

import json
import os
import re
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.compare import LlamaFolder, output_of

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
            ours = [sys.executable, "-m", "nybble", "quantize", model, out, recipe, "-t", threads, "--device", "cpu"]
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


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system


if __name__ == "__main__":
    app()
