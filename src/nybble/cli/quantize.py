"""`nybble quantize`: a standard GGUF file from a checkpoint or a high-precision GGUF file."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nybble.cli import options
from nybble.cli.inspect import size_table
from nybble.errors import InputError
from nybble.progress import printable


def quantize(
    model: options.Model,
    output: Annotated[Path, Argument(help="The GGUF file to write.")],
    recipe: Annotated[str, Argument(help="One of llama.cpp's mixes, such as Q4_K_M, IQ4_XS, Q8_0 or F16.")],
    imatrix: Annotated[Path | None, Option(metavar="FILE", help="An importance matrix, as GGUF or .dat.")] = None,
    calibrate: Annotated[
        Path | None, Option(metavar="TEXT", help="A text file on which to offset rounding errors. Slower, and better.")
    ] = None,
    chunks: Annotated[int, Option(min=1, help="Calibrate on at most this many chunks of 512 tokens.")] = 32,
    tensor_type: Annotated[
        list[str] | None,
        Option(
            metavar="PATTERN=TYPE", help="Give TYPE to tensors whose names match. Repeatable; the first match wins."
        ),
    ] = None,
    allow_requantize: Annotated[bool, Option("--allow-requantize", help="Accept quantised weights as input.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the sizes.")] = False,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Quantise a model to a GGUF file."""
    overrides: dict[str, str] = {}
    for pattern, separator, name in (override.rpartition("=") for override in tensor_type or []):
        if not separator:
            raise InputError(f"--tensor-type takes PATTERN=TYPE, such as attn_v=Q6_K, and not {name!r}")
        overrides.setdefault(pattern, name)
    text = None if calibrate is None else options.read_text(calibrate)

    from nybble.gguf import check_destination
    from nybble.quantizer.pipeline import quantize_model

    check_destination(output, [calibrate] if calibrate else [])
    if calibrate and threads:
        import torch

        torch.set_num_threads(threads)
    _unwind_on_signals()
    report = quantize_model(
        model,
        output,
        recipe,
        imatrix=imatrix,
        calibration=text,
        chunks=chunks,
        overrides=overrides,
        allow_requantize=allow_requantize,
        dry_run=dry_run,
        device=device,
        threads=threads,
    )
    _note(report.fallbacks, "got a larger type, because their rows are not whole blocks of the one meant for them")
    _note(report.unmeasured, "had no entry in the importance matrix, and got even importance")
    print(size_table(report.tensors))


def _unwind_on_signals() -> None:
    """So that `kill` or a closed terminal removes the partial file, as Ctrl-C does."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _note(names: list[str], what: str) -> None:
    if names:
        print(f"{len(names)} of the tensors, such as {printable(names[0])}, {what}.", file=sys.stderr)
