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

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"  # random models have none
)


def stream(port: int, body: dict) -> int:
    """Reads one streamed completion to its end, and returns its token count."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body))
    events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    connection.close()
    return events[-1]["usage"]["completion_tokens"]


def through_server(port: int, bodies: list[dict], options: dict) -> int:
    streaming = options | {"stream": True, "stream_options": {"include_usage": True}}
    with ThreadPoolExecutor(len(bodies)) as pool:
        return sum(pool.map(partial(stream, port), [streaming | body for body in bodies]))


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


def main(
    model: str, streams: int = 16, prompt: int = 16, tokens: int = 64, rounds: int = 25, device: str = "auto",
    chat: bool = False,
):  # fmt: skip
    """The two ways take turns, and each figure is a median over the rounds. A `chat` has a short message instead."""
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    llm = nybble.load(
        model, device, speculate=False, reuse_prefixes=False, max_sequences=streams, chat_template=TEMPLATE
    )
    llm.warm_up(math.inf)
    prompts = [random.Random(seed).choices(range(llm.vocabulary_size), k=prompt) for seed in range(streams)]
    chats = [[{"role": "user", "content": f"Count from {number}."}] for number in range(streams)]
    bodies = [{"messages": messages} for messages in chats] if chat else [{"prompt": prompt} for prompt in prompts]

    def direct() -> int:
        results = llm.generate(list(map(llm.template.encode, chats)) if chat else prompts, **options)
        return sum(len(result.tokens) for result in results)

    with serving(llm, streams) as port, ProcessPoolExecutor(1, get_context("spawn")) as clients:
        ways = {"engine": direct, "server": lambda: clients.submit(through_server, port, bodies, options).result()}
        speeds = {name: [] for name in ways}
        for _ in range(1 + rounds):  # the first starts the clients' process
            for name, run in ways.items():
                started = time.perf_counter()
                speeds[name].append(run() / (time.perf_counter() - started))
    speeds["ratio"] = [served / alone for alone, served in zip(*speeds.values(), strict=True)]
    print(json.dumps({name: statistics.median(values[1:]) for name, values in speeds.items()}))


if __name__ == "__main__":
    typer.run(main)
