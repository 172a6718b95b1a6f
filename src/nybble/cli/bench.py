"""`nybble bench`: tokens a second, through the public interface, with speculation and prefix reuse off."""

import json
import random
import statistics
import sys
import time
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

import nybble
from nybble.cli import options
from nybble.errors import InputError

if TYPE_CHECKING:
    from nybble import LLM
    from nybble.engine.request import Piece

_BATCH_PROMPT = 256  # no longer than a step, less the tokens of a batch
_PAGE_SLACK = 64
_RANDOM = random.Random(0)  # every prompt is new, so none is found in the cache by chance


class Test(NamedTuple):
    kind: str  # pp reads a prompt, and tg generates
    tokens: int
    depth: int
    parallel: int = 1

    def __str__(self) -> str:
        return (
            f"{self.kind}{self.tokens}{f'@{self.depth}' * (self.depth > 0)}{f'x{self.parallel}' * (self.parallel > 1)}"
        )

    @property
    def prompt(self) -> int:
        if self.kind == "pp":
            return self.depth + self.tokens
        return self.depth or (_BATCH_PROMPT if self.parallel > 1 else 1)

    @property
    def context(self) -> int:
        # The first sequences of a batch generate while the prompts of the others are read.
        head_start = (self.parallel - 1) * (self.prompt // _BATCH_PROMPT + 1)
        return self.prompt + 1 + (self.tokens + head_start if self.kind == "tg" else 0)


def bench(
    model: options.Model,
    prompts: Annotated[str, Option("-p", "--n-prompt", metavar="N,...", help="Prompt lengths; 0 skips.")] = "512",
    lengths: Annotated[str, Option("-n", "--n-gen", metavar="N,...", help="Tokens to generate; 0 skips.")] = "128",
    depths: Annotated[str, Option("-d", "--n-depth", metavar="N,...", help="Tokens already in the context.")] = "0",
    parallel: Annotated[
        str, Option(metavar="N,...", help="Sequences that generate at once, after 256-token prompts or the depth.")
    ] = "1",
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1, help="The median is shown.")] = 3,
    temperature: Annotated[float, Option("--temp", help="Above 0, times the default sampling too.")] = 0,
    kv_type: options.KvType = "f16",
    device: options.Device = "auto",
    gpu_layers: options.GpuLayers = None,
    cpu_moe: options.CpuMoe = False,
    n_cpu_moe: options.SomeCpuMoe = None,
    tensor_parallel: options.TensorParallel = None,
    precision: options.Precision = "fast",
    deterministic: options.Deterministic = False,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure how fast a model reads prompts and generates."""
    tests = []
    for depth in _numbers("-d", depths, 0):
        tests += [Test("pp", count, depth) for count in _numbers("-p", prompts, 0) if count]
        for batch in _numbers("--parallel", parallel, 1):
            tests += [Test("tg", count, depth, batch) for count in _numbers("-n", lengths, 0) if count]
    if not tests:
        raise InputError("there is nothing to time: -p and -n are both 0")
    with options.loaded(
        model,
        gpu_layers,
        cpu_moe,
        n_cpu_moe,
        tensor_parallel,
        device=device,
        context=max(test.context for test in tests),
        kv_type=kv_type,
        precision=precision,
        deterministic=deterministic,
        speculate=False,
        reuse_prefixes=any(test.kind == "pp" and test.depth for test in tests),
        cache_tokens=max(test.parallel * (test.context + _PAGE_SLACK) for test in tests),
        max_sequences=max(test.parallel for test in tests),
        threads=threads,
    ) as llm:
        backend = llm.placement
        print(f"{backend}; {kv_type} cache", file=sys.stderr)
        results = []
        for test in tests:
            measure = _read_prompt if test.kind == "pp" else _generate
            # A step is compiled on its first use and recorded on its second.
            for _ in range(2 if test.kind == "pp" and llm.backend.device.type != "cpu" else 1):
                measure(llm, test, temperature)
            samples = [measure(llm, test, temperature) for _ in range(repetitions)]
            speed = statistics.median(samples)
            results.append({"test": str(test), "tokens_per_second": speed, "samples": samples, "backend": backend})
            line = f"{test!s:<16}{speed:>12,.1f} tokens/s  ({min(samples):,.1f} to {max(samples):,.1f})"
            print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(results))


def _read_prompt(llm: "LLM", test: Test, temperature: float) -> float:
    """From the call to the first token. An earlier call leaves the depth in the cache."""
    prompt = _random_tokens(llm, test.prompt)
    if test.depth:
        llm.generate(prompt[: test.depth] + _random_tokens(llm, 1), max_tokens=1)
    started = time.perf_counter()
    result = llm.generate(prompt, max_tokens=1, temperature=temperature)
    return (test.prompt - result.cached_tokens) / (time.perf_counter() - started)


def _generate(llm: "LLM", test: Test, temperature: float) -> float:
    """All sequences' tokens, from the last sequence's first token to its last: the time when all of them generate."""
    marks: list[tuple[int, float]] = []

    def mark(piece: "Piece") -> None:
        if not marks or piece.finish_reason:
            marks.append((llm.stats().generated_tokens, time.perf_counter()))

    def sampling(max_tokens: int) -> "nybble.Sampling":
        return nybble.Sampling(max_tokens=max_tokens, temperature=temperature, ignore_eos=True)

    *early, prompt = (_random_tokens(llm, test.prompt) for _ in range(test.parallel))
    others = [llm.submit(tokens, sampling(test.context - test.prompt)) for tokens in early]
    llm.submit(prompt, sampling(test.tokens + 1), mark).result()
    for request in others:
        request.cancel()
    for request in others:
        request.result()
    (count, started), (total, ended) = marks
    return (total - count) / (ended - started)


def _random_tokens(llm: "LLM", length: int) -> list[int]:
    return _RANDOM.choices(range(llm.vocabulary_size), k=length)


def _numbers(flag: str, text: str, least: int) -> list[int]:
    try:
        numbers = [int(word) for word in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or min(numbers) < least:
        raise InputError(f"{flag} is {text!r:.40}, and must be whole numbers, {least} or more, with commas between")
    return numbers
