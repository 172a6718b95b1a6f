"""What sampling options cost, and what a shared prefix saves: `python -m benchmarks.options MODEL`."""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import typer

import nybble

OPTIONS = {
    "the defaults": {"ignore_eos": True},
    "`frequency_penalty`, `repeat_penalty`": {"ignore_eos": True, "frequency_penalty": 0.2, "repeat_penalty": 1.1},
    "`logprobs=5`": {"ignore_eos": True, "logprobs": 5},
    "`json_schema`": {"json_schema": {"type": "array", "items": {"type": "string"}, "minItems": 200}},
}


def median_of(measure: Callable[[], float], rounds: int) -> float:
    """After two runs, which compile and record."""
    return statistics.median([measure() for _ in range(2 + rounds)][2:])


def random_tokens(count: int) -> list[int]:
    return random.choices(range(300, 30_000), k=count)


def speed(llm: nybble.LLM, count: int, tokens: int, options: dict) -> float:
    """Tokens/s of a whole call, its short prompts and any compiling of schemas included."""
    started = time.perf_counter()
    results = llm.generate([random_tokens(8) for _ in range(count)], max_tokens=tokens, **options)
    return sum(len(result.tokens) for result in results) / (time.perf_counter() - started)


def milliseconds(llm: nybble.LLM, seen: int, call: Callable[[list[int]], object]) -> float:
    """Of a call that is given so many tokens, which an earlier request has had as its prompt."""
    if history := random_tokens(seen):
        llm.generate(history, max_tokens=1)
    started = time.perf_counter()
    call(history)
    return 1000 * (time.perf_counter() - started)


def main(model: str, device: str = "auto", batches: str = "1,16,64", tokens: int = 128, rounds: int = 3) -> None:
    llm, counts = nybble.load(model, device, 2048, speculate=False), [int(count) for count in batches.split(",")]
    print(f"{llm.placement}\n\n| tokens/s | {' | '.join(map(str, counts))} |\n|---|{'--:|' * len(counts)}")
    for name, options in OPTIONS.items():
        speeds = (median_of(partial(speed, llm, count, tokens, options), rounds) for count in counts)
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in speeds)} |", flush=True)

    first_token = partial(llm.generate, max_tokens=1)
    calls = {
        "a new prompt of 60 tokens": (0, lambda _: first_token(random_tokens(60))),
        "16 replies to one such prompt": (0, lambda _: first_token([random_tokens(60)] * 16)),
        "scoring 16 tokens after one": (0, lambda _: llm.score(random_tokens(60), [[token] for token in range(16)])),
        "a turn of 12 tokens after 250": (250, lambda history: first_token(history + random_tokens(12))),
    }
    print("\n| to the first token | milliseconds |\n|---|--:|")
    for name, (seen, call) in calls.items():
        print(f"| {name} | {median_of(partial(milliseconds, llm, seen, call), rounds):,.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
