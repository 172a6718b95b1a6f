"""Times one request through each of nybble's interfaces, beside `llama-bench`, and prints a Markdown table."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import nybble
from benchmarks.compare import LlamaFolder, output_of
from benchmarks.server import serving, stream

WORD = " the"  # one token in most vocabularies
GENERATED, GENERATED_BY_RUN = 64, 512
_LONG = 4096  # longer prompts take seconds, and need neither a warm-up nor repeats


def seconds(call: Callable[[], object], length: int) -> float:
    """For a short prompt, the median of up to three calls after the two that compile and record its steps."""
    times = []
    while len(times) < 5 and (sum(times) < 2 or (length <= _LONG and len(times) < 3)):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:] or times[-1:])


def llama_cpp(llama: Path, model: Path, device: str, lengths: list[int]) -> tuple[dict[int, float], float]:
    """Seconds for each prompt and its reply, and tokens/s for the long reply. It samples nothing."""
    command = [llama / "llama-bench", "-m", model, "-fa", "on", "-ngl", 999 * (device != "cpu"), "-p", 0, "-o", "json"]

    def rows(lengths: list[int], *options: object) -> list[dict]:
        requests = [word for length in lengths for word in ("-pg", f"{length},{GENERATED}")]
        return json.loads(output_of(*command, *requests, *options))

    reply, *requests = rows([n for n in lengths if n <= _LONG], "-n", GENERATED_BY_RUN, "-r", 3)
    if long := [n for n in lengths if n > _LONG]:
        requests += rows(long, "-n", 0, "-r", 1, "--no-warmup")
    return {row["n_prompt"]: statistics.median(row["samples_ns"]) / 1e9 for row in requests}, reply["avg_ts"]


def in_process(model: Path, device: str, lengths: list[int]) -> Iterator[list[float]]:
    default = {"max_tokens": GENERATED, "ignore_eos": True}
    context = max(lengths) + 2 * GENERATED
    with nybble.load(model, device, context, speculate=False, reuse_prefixes=False, cache_tokens=context) as llm:
        streamed = default | {"stream": True, "stream_options": {"include_usage": True}}
        with serving(llm, 1) as port:
            ways = (
                lambda text: llm.generate(text, temperature=0, **default),
                lambda text: llm.generate(text, **default),
                lambda text: list(llm.stream(text, **default)),
                lambda text: stream(port, streamed | {"prompt": text}),
            )
            for length in lengths:
                yield [seconds(partial(way, WORD * length), length) for way in ways]


def by_command(model: Path, device: str) -> float:
    """The tokens/s that `nybble run` reports for the first reply of a new process."""
    arguments = ["--device", device, "--raw", "-p", WORD, "-n", GENERATED_BY_RUN, "--no-speculate"]
    report = output_of(sys.executable, "-m", "nybble", "run", model, *arguments, channel="stderr")
    return float(re.findall(r"at ([\d.]+) tokens/s", report)[-1])


def main(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A GGUF file with a vocabulary.")],
    llama: LlamaFolder,
    prompts: Annotated[str, typer.Option(help="A comma list of lengths.")] = "7,100,30000",
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Time a prompt and a reply of 64 tokens through `generate`, `stream` and the server, and then `nybble run`."""
    lengths = [int(word) for word in prompts.split(",")]
    theirs, their_speed = llama_cpp(llama.resolve(), model, device, lengths)
    our_speed = by_command(model, device)
    print("| model | prompt | llama.cpp, ms | `generate`, greedy | `generate` | `stream` | server | least ratio |")
    print("|---" + "|--:" * 7 + "|")
    for length, ours in zip(lengths, in_process(model, device, lengths), strict=True):
        times = " | ".join(f"{1000 * each:,.0f}" for each in (theirs[length], *ours))
        print(f"| {model.stem} | {length:,} | {times} | {theirs[length] / max(ours):.2f} |", flush=True)
    print(f"\n{GENERATED_BY_RUN} tokens, tokens/s: llama.cpp {their_speed:,.1f}; `nybble run` {our_speed:,.1f}")


if __name__ == "__main__":
    typer.run(main)
