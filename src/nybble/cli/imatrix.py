"""`nybble imatrix`: an importance matrix for `nybble quantize` or llama-quantize."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from nybble.cli import options


def imatrix(
    model: options.Model,
    file: Annotated[Path, Option("-f", "--file", help="The text, in UTF-8.")],
    output: Annotated[Path, Option("-o", "--output", help="The GGUF file to write.")] = Path("imatrix.gguf"),
    context: Annotated[int, Option("-c", "--ctx-size", "--context", min=1, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="Use at most this many chunks.")] = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Measure on a text how much each column of the weights matters."""
    text = options.read_text(file)

    import torch

    from nybble import backends, gguf
    from nybble.quantizer.imatrix import measure
    from nybble.quantizer.observer import text_chunks
    from nybble.quantizer.source import open_source
    from nybble.text import Tokenizer

    source = open_source(model)
    gguf.check_destination(output, [file, *source.paths])
    torch.set_num_threads(threads or torch.get_num_threads())
    pieces = text_chunks(Tokenizer(source.metadata), text, context)[:chunks]
    matrix = measure(source, pieces, backends.resolve(device).device, file.name)
    matrix.write(output)
    if missed := sum(not entry.counts.all() for entry in matrix.entries.values()):
        print(f"{missed} tensors have experts that no token reached; more varied text would help.", file=sys.stderr)
    print(f"{len(matrix.entries)} tensors measured on {len(pieces)} chunks of {context} tokens")
