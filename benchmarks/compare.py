"""Times nybble and llama.cpp on the same files, taking turns, and prints a Markdown table."""

import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import psutil
import typer

_WORKLOAD = re.compile(r"(?:pp(\d+))?\+?(?:tg(\d+))?(?:@(\d+))?(?:x(\d+))?")
_BATCH_PROMPT = 256  # as in `nybble bench`

LlamaFolder = Annotated[
    Path, typer.Option(envvar="NYBBLE_LLAMA_CPP_BIN", exists=True, help="The folder of llama.cpp's programs.")
]
Speeds = dict[str, float]  # tokens a second, by "pp" or "tg"


@dataclass(frozen=True)
class Workload:
    prompt: int
    generate: int
    depth: int
    parallel: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _WORKLOAD.fullmatch(text)
        prompt, generate, depth, parallel = (int(number or 0) for number in match.groups()) if match else (0, 0, 0, 0)
        if not (prompt or generate) or (parallel and (prompt or depth)):
            raise typer.BadParameter(f"{text!r} is not like pp512, tg128, pp512+tg128, tg64@16384 or tg64x16")
        return cls(prompt, generate, depth, parallel)

    @property
    def labels(self) -> dict[str, str]:
        suffix = f"@{self.depth}" if self.depth else f"x{self.parallel}" if self.parallel else ""
        return {kind: f"{kind}{size}{suffix}" for kind, size in (("pp", self.prompt), ("tg", self.generate)) if size}


@dataclass
class Programs:
    """Runs either program with the same settings."""

    llama: Path
    device: str
    threads: int
    kv_type: str
    repetitions: int
    hardware: dict[str, str] = field(default_factory=dict)

    def nybble(self, model: Path, work: Workload) -> Speeds:
        sizes = ["-p", work.prompt, "--parallel", work.parallel or 1, "-r", self.repetitions]
        settings = ["--device", self.device, "-t", self.threads, "-ctk", self.kv_type, "--json"]
        command = [sys.executable, "-m", "nybble", "bench", model]
        rows = json.loads(output_of(*command, *sizes, "-n", work.generate, "-d", work.depth, *settings))
        return {row["test"][:2]: row["tokens_per_second"] for row in rows}

    def llama_cpp(self, model: Path, work: Workload) -> Speeds:
        settings = ["-m", model, "-t", self.threads, "-ctk", self.kv_type, "-ctv", self.kv_type, "-fa", "on"]
        settings += ["-ngl", 0, "-dev", "none"] if self.device == "cpu" else ["-ngl", 999]
        if work.parallel:
            context = work.parallel * (_BATCH_PROMPT + work.generate)
            thrice = ",".join([str(work.parallel)] * 3)  # it may exit before its log has printed the last
            sizes = ["-c", context, "-npp", _BATCH_PROMPT, "-ntg", work.generate, "-npl", thrice]
            lines = output_of(self.llama / "llama-batched-bench", *settings, *sizes, "--output-format", "jsonl")
            return {"tg": statistics.median(json.loads(line)["speed_tg"] for line in lines.splitlines() if line)}
        sizes = ["-p", work.prompt, "-n", work.generate, "-d", work.depth, "-r", self.repetitions]
        rows = json.loads(output_of(self.llama / "llama-bench", *settings, *sizes, "-o", "json"))
        self.hardware = {"CPU": rows[0]["cpu_info"], "GPU": rows[0]["gpu_info"], "llama.cpp": rows[0]["build_commit"]}
        return {"pp" if row["n_prompt"] else "tg": statistics.median(row["samples_ts"]) for row in rows}


def output_of(*command: object, channel: str = "stdout") -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(f"{' '.join(result.args)} failed:\n{result.stderr[-2000:]}")
    return getattr(result, channel)


def main(
    models: Annotated[list[Path], typer.Argument(exists=True, dir_okay=False, help="GGUF files.")],
    llama: LlamaFolder,
    tests: Annotated[str, typer.Option(help="A comma list, such as pp4096,tg64@16384,tg64x16.")] = "pp512+tg128",
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    threads: Annotated[int, typer.Option("-t", "--threads", min=1)] = psutil.cpu_count(logical=False) or 1,
    kv_type: Annotated[str, typer.Option("-ctk", "--kv-type", help="The KV cache's type.")] = "f16",
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each program. The median is shown.")] = 3,
    repetitions: Annotated[int, typer.Option("-r", "--repetitions", min=1, help="Timings in each turn.")] = 3,
) -> None:
    """Time nybble and llama.cpp side by side."""
    workloads = [Workload.parse(text.strip()) for text in tests.split(",")]
    programs = Programs(llama.resolve(), device, threads, kv_type.lower(), repetitions)
    print("| model | test | llama.cpp, tokens/s | nybble, tokens/s | ratio |\n|---|---|--:|--:|--:|")
    for model in models:
        for work in workloads:
            turns = defaultdict(list)
            for _ in range(rounds):
                turns["theirs"].append(programs.llama_cpp(model, work))
                turns["ours"].append(programs.nybble(model, work))
            for kind, label in work.labels.items():
                theirs, ours = (statistics.median(speeds[kind] for speeds in side) for side in turns.values())
                print(f"| {model.stem} | {label} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} |", flush=True)
    hardware = "".join(f"{name}: {value}; " for name, value in programs.hardware.items() if value)
    print(f"\n{hardware}on {device}, {threads} threads, {kv_type} KV cache, median of {rounds} rounds.")


if __name__ == "__main__":
    typer.run(main)
