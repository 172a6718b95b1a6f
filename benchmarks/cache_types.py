"""Each cache type's KL divergence from an f16 cache, beside llama.cpp's: `python -m benchmarks.cache_types`."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated

import typer

import nybble
from nybble.cli.options import read_text
from nybble.cli.perplexity import measure
from nybble.quantizer.observer import text_chunks

TYPES = ("q8_0", "q5_0", "q4_0", "iq4_nl")
CONTEXT = 512


def ours(model: Path, text: Path, chunks: int, scratch: str | None) -> list[float]:
    """With a `scratch` folder for its kernels, runs without the rotation. It needs a process of its own."""
    if scratch:
        from nybble.backends import cache_codes

        os.environ["NYBBLE_CACHE"] = scratch
        cache_codes.rotation_size = lambda head_size: 1
    base = nybble.load(model, "cpu", CONTEXT)
    pieces = text_chunks(base.tokenizer, read_text(text).removesuffix("\n"), CONTEXT)[:chunks]
    return [measure(nybble.load(model, "cpu", CONTEXT, kv_type), pieces, base)["kl"] for kv_type in TYPES]


def theirs(llama: Path, model: Path, text: Path, chunks: int, scratch: str) -> list[float]:
    def output(*words: str) -> str:
        command = [llama / "llama-perplexity", "-m", model, "-f", text, "-c", CONTEXT, "--chunks", chunks, "-fa", "on"]
        command += ["-t", os.environ.get("OMP_NUM_THREADS", -1), "--kl-divergence-base", f"{scratch}/logits", *words]
        return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True, errors="replace")

    output()
    runs = (output("--kl-divergence", "-ctk", kv_type, "-ctv", kv_type) for kv_type in TYPES)
    return [float(re.search(r"Mean +KLD: +(\S+)", run)[1]) for run in runs]


def main(
    model: Path, text: Path, llama: Annotated[Path, typer.Option(envvar="NYBBLE_LLAMA_CPP_BIN")], chunks: int = 4
) -> None:
    """Measure on the CPU, with and without the Hadamard rotation."""
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        peer = theirs(llama, model, text, chunks, scratch)
        unrotated = pool.submit(ours, model, text, chunks, scratch).result()
        columns = ours(model, text, chunks, None), unrotated, peer
    print("| model | cache | nybble | without rotation | llama.cpp |\n|---|---|--:|--:|--:|")
    for kv_type, *divergences in zip(TYPES, *columns, strict=True):
        print(f"| {model.stem} | {kv_type} | {' | '.join(f'{value:.4f}' for value in divergences)} |")


if __name__ == "__main__":
    typer.run(main)
