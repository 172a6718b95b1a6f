"""Runs the template renderer as a child process: started on first use, shared, and replaced when it dies."""

import atexit
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from nybble.errors import FormatError, InputError, ResourceError

TIME_LIMIT = 5.0  # seconds; a long conversation takes milliseconds
# A template may make this many characters, plus so many for each one that it is given.
BASE_CHARACTERS, CHARACTERS_PER_INPUT = 1 << 20, 4


class _Renderer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._close)

    def ask(self, request: dict[str, Any]) -> dict[str, str]:
        line = json.dumps(request).encode() + b"\n"
        with self._lock:
            started, answer = time.monotonic(), b""
            try:
                with suppress(BrokenPipeError):
                    answer = self._exchange(line)
            finally:
                if not answer.endswith(b"\n"):  # also on Ctrl-C, or the next caller would get this one's answer
                    self._close()
        if answer.endswith(b"\n"):
            return dict(json.loads(answer))
        if time.monotonic() - started >= request["seconds"]:
            return {"failed": f"runs for more than {request['seconds']:g} seconds"}
        raise ResourceError("the process that renders chat templates ended without an answer")

    def _exchange(self, line: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self._close()
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("renderer.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(line)
        self._process.stdin.flush()
        return self._process.stdout.readline()

    def _close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()


@cache
def _renderer(process_id: int) -> _Renderer:
    """A forked process must not share its parent's pipes."""
    return _Renderer()


def render(source: str, marks: list[tuple[str, str]], variables: dict[str, Any], input_size: int) -> str:
    characters = BASE_CHARACTERS + CHARACTERS_PER_INPUT * input_size
    request = {"source": source, "marks": marks, "variables": variables, "seconds": TIME_LIMIT}
    answer = _renderer(os.getpid()).ask(request | {"characters": characters})
    if "broken" in answer:
        raise FormatError(f"the chat template is broken: {_one_line(answer['broken'])}")
    if "failed" in answer:
        raise InputError(f"the chat template {_one_line(answer['failed'])}")
    return answer["text"]


def _one_line(message: str) -> str:
    return "".join(filter(str.isprintable, " ".join(message.split())))
