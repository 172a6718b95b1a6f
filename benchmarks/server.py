"""Tokens/s at many streams, from the engine directly and through the server: `python -m benchmarks.server MODEL`."""

import http.client
import json
import math
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context

import typer

import nybble


def stream(port: int, body: dict) -> int:
    """Reads one streamed completion to its end, and returns its token count."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    connection.close()
    return events[-1]["usage"]["completion_tokens"]


def through_server(port: int, prompts: list[list[int]], options: dict) -> int:
    streaming = options | {"stream": True, "stream_options": {"include_usage": True}}
    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(partial(stream, port), [streaming | {"prompt": prompt} for prompt in prompts]))


@contextmanager
def serving(llm: "nybble.LLM", streams: int) -> Iterator[int]:
    """The port of a server on loopback."""
    from nybble.server import Access, Limits, Server, listen  # the clients' process has no need of PyTorch

    listener, ready = listen("127.0.0.1", 0), threading.Event()
    server = Server(llm, Access(), Limits(sequences=streams), ready.set)
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    ready.wait()
    yield listener.getsockname()[1]
    server.should_exit = True
    thread.join()


def main(model: str, streams: int = 16, prompt: int = 16, tokens: int = 64, rounds: int = 25, device: str = "auto"):
    """The two ways take turns. Each figure is the median over the rounds, the ratio included."""
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    llm = nybble.load(model, device, speculate=False, reuse_prefixes=False, max_sequences=streams)
    llm.warm_up(math.inf)
    prompts = [random.Random(seed).choices(range(llm.vocabulary_size), k=prompt) for seed in range(streams)]

    with serving(llm, streams) as port, ProcessPoolExecutor(1, get_context("spawn")) as clients:
        ways = {
            "engine": lambda: sum(len(each.tokens) for each in llm.generate(prompts, **options)),
            "server": lambda: clients.submit(through_server, port, prompts, options).result(),
        }
        speeds = {name: [] for name in ways}
        for _ in range(1 + rounds):  # the first starts the clients' process
            for name, run in ways.items():
                started = time.perf_counter()
                speeds[name].append(run() / (time.perf_counter() - started))
    speeds["ratio"] = [served / direct for direct, served in zip(*speeds.values(), strict=True)]
    print(json.dumps({name: statistics.median(values[1:]) for name, values in speeds.items()}))


if __name__ == "__main__":
    typer.run(main)
