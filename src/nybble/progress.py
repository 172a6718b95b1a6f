"""Progress bars on standard error."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_QUIET_SECONDS = 0.5  # quicker work shows nothing


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. Without a total the bar only pulses. Bars may nest.

    A terminal gets a bar that is erased at the end; a log or a pipe gets the description, as one line.
    """
    if not sys.stderr.isatty():
        note = threading.Timer(_QUIET_SECONDS, print, [f"{printable(description)}..."], {"file": sys.stderr})
        with _running(note):
            yield lambda amount: None
        return

    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=_console(), transient=True, redirect_stdout=False)
    task = bar.add_task(printable(description), total=total)
    try:
        with _running(threading.Timer(_QUIET_SECONDS, bar.start)):
            yield lambda amount: bar.advance(task, amount)
    finally:
        bar.stop()


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file or a name cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@contextmanager
def _running(timer: threading.Timer) -> Iterator[None]:
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@functools.cache
def _console() -> "Console":
    """One for all bars: rich stacks them only within a console."""
    from rich.console import Console

    return Console(stderr=True)
