"""Clients that leave, and a server that stops."""

import json
import re
import signal
import subprocess
import sys

import pytest

from nybble.cli import main
from nybble.server import listen
from tests.support.server import ENDLESS, Served, is_idle, serving, slow_down, wait_until

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels(served, llm, monkeypatch, stream):
    slow_down(monkeypatch, llm)
    before = llm.stats().generated_tokens
    with served.send(CHAT, ENDLESS | {"stream": stream}):
        wait_until(lambda: llm.stats().generated_tokens > before)
    wait_until(lambda: is_idle(llm))
    assert llm.stats().generated_tokens - before < llm.context // 4


def test_shutdown_lets_short_requests_finish_and_ends_long_ones(llm, monkeypatch):
    slow_down(monkeypatch, llm)
    with serving(llm, shutdown_seconds=1.5) as served, served.send(CHAT, ENDLESS) as waiting:
        long = served.chat(max_tokens=None, stream=True, extra_body={"ignore_eos": True})
        short = served.chat(max_tokens=4, stream=True, stream_options={"include_usage": True})
        served.server.should_exit = True
        assert list(short)[-1].usage.completion_tokens == 4
        assert list(long)[-1].choices[0].finish_reason == "length"
        response = waiting.getresponse()
        assert (response.status, json.load(response)["error"]["message"]) == (503, "the server is shutting down")
    wait_until(lambda: is_idle(llm))


def test_the_command_serves_on_loopback_until_sigterm(model):
    command = [sys.executable, "-m", "nybble", "serve", model, "--device", "reference", "--port", "0"]
    with subprocess.Popen([*command, "--api-key", "k", "--shutdown-seconds", "0"], stderr=subprocess.PIPE) as process:
        try:
            notices = (re.search(rb"http://127\.0\.0\.1:(\d+)/v1", line) for line in process.stderr)
            served = Served(None, int(next(filter(None, notices))[1]), "k")
            assert served.ask("/v1/models").status == 401
            stream = served.chat(max_tokens=None, n=8, stream=True, extra_body={"ignore_eos": True})
            process.send_signal(signal.SIGTERM)
            assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 8
            assert (process.wait(30), process.stderr.read()) == (0, b"")
        finally:
            process.kill()


def test_a_busy_port_or_an_empty_key_is_one_line(model, capsys):
    with listen("127.0.0.1", 0) as taken:
        port = str(taken.getsockname()[1])
        for arguments, cause in [([], f"port {port}: Address already in use"), (["--api-key", ""], "key is empty")]:
            with pytest.raises(SystemExit, match="1"):
                main(["serve", str(model), "--port", port, *arguments])
            [line] = capsys.readouterr().err.splitlines()
            assert cause in line
