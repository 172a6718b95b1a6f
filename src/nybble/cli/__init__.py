"""The `nybble` command. Each subcommand is a module here, and imports what is slow to load only when it runs."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from typing import NoReturn

import typer

from nybble.errors import Error
from nybble.progress import printable

COMMANDS = ["run", "serve", "bench", "perplexity", "quantize", "imatrix", "inspect", "devices"]

app = typer.Typer(
    help="Run GGUF language models.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name in COMMANDS:
    app.command(name)(getattr(import_module(f"{__name__}.{name}"), name))


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # a reply may hold what the locale cannot
    try:
        sys.exit(app(arguments or ["--help"], "nybble", standalone_mode=False))
    except (Error, OSError, MemoryError, UnicodeError) as error:
        if os.environ.get("NYBBLE_TRACEBACK"):
            raise
        _fail(str(error) or "out of memory")
    except Exception as error:
        if not hasattr(error, "format_message"):  # usage errors have it; typer's versions share no class for them
            raise
        _fail(error.format_message())


def _fail(message: str) -> NoReturn:
    print(f"nybble: {printable(message)}", file=sys.stderr)
    sys.exit(1)
