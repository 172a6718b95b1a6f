"""A server on a loopback socket, in a thread of the test's process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import openai

from nybble.server import Access, Limits, Server, listen

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"model": "any", "messages": HI, "ignore_eos": True}


class Served:
    def __init__(self, server, port, key):
        self.server, self.port = server, port
        transport = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, http_client=transport)

    def chat(self, messages=HI, **options):
        options = {"max_tokens": 12, "temperature": 0} | options
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt="Hi", **options):
        return self.client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | options)

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request as it is given, and returns the open connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})
        return closing(connection)

    def ask(self, *arguments, **options):
        """The response to `send`, with its body in `.text`."""
        with self.send(*arguments, **options) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response


@contextmanager
def serving(llm, access=None, **limits):
    access, ready = access or Access(), threading.Event()
    server = Server(llm, access, Limits(**limits), ready.set)
    listener = listen("127.0.0.1", 0)
    served = Served(server, listener.getsockname()[1], access.api_key)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        assert ready.wait(30)
        yield served
    finally:
        served.client.close()
        server.should_exit = True
        thread.join()


def alter_pieces(monkeypatch, llm, alter, **sampling):
    """Passes each piece through `alter` on its way from the engine to the server."""

    def submit(prompt, options, listener):
        return type(llm).submit(llm, prompt, replace(options, **sampling), lambda piece: listener(alter(piece)))

    monkeypatch.setattr(llm, "submit", submit)


def script(monkeypatch, llm, reply):
    """Makes the model write `reply`, whose last token ends the turn."""
    tokens = llm.tokenizer.encode(reply, special=True)
    rest = iter(tokens)

    def alter(piece):
        return piece._replace(token=next(rest), finish_reason=piece.finish_reason and "stop")

    alter_pieces(monkeypatch, llm, alter, max_tokens=len(tokens), ignore_eos=True)


def slow_down(monkeypatch, llm):
    alter_pieces(monkeypatch, llm, lambda piece: time.sleep(0.03) or piece)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_idle(llm):
    stats = llm.stats()
    return not stats.running and not stats.waiting and stats.free_pages == stats.total_pages
