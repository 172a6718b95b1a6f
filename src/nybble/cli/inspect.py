"""`nybble inspect`: what a GGUF file holds."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nybble.errors import InputError
from nybble.progress import printable

if TYPE_CHECKING:
    from nybble.gguf import File, TensorInfo

_VALUE_WIDTH = 80
_ARRAY_HEAD = 8


def inspect(
    model: Annotated[str, typer.Argument(help="A GGUF file, or org/repo:TAG on the Hugging Face Hub.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print all metadata and tensors as JSON.")] = False,
) -> None:
    """Show a GGUF file's metadata, tensor types and sizes."""
    from nybble import gguf, hub

    path = hub.resolve(model)
    if path.is_dir():
        raise InputError(f"{model} is a safetensors checkpoint, not a GGUF file; `nybble quantize` makes one of it")
    file = gguf.open(path)
    if as_json:
        print(json.dumps(_as_json(file)))
        return
    shards = f", {len(file.paths)} shards" if len(file.paths) > 1 else ""
    print(f"{printable(str(file.path))}: GGUF version {file.version}{shards}\n")
    print(_table([(key, _summary(value)) for key, value in file.metadata.items()], text_columns=2), end="\n\n")
    if tensors:
        rows = [(t.name, _type_name(t), " x ".join(map(str, t.shape))) for t in file.tensors.values()]
        print(_table([("tensor", "type", "shape"), *rows], text_columns=3), end="\n\n")
    print(size_table(file.tensors.values()))


def size_table(tensors: Iterable["TensorInfo"]) -> str:
    """Tensors, weights, bytes and bits per weight for each type, and in all."""
    by_type: dict[str, list[TensorInfo]] = defaultdict(list)
    for tensor in tensors:
        by_type[_type_name(tensor)].append(tensor)
    groups = {**dict(sorted(by_type.items())), "total": [tensor for group in by_type.values() for tensor in group]}
    rows = [("type", "tensors", "weights", "MB", "bits/weight")]
    for name, group in groups.items():
        weights, megabytes, bits = sum(tensor.numel for tensor in group), "?", "?"
        if all(tensor.supported for tensor in group):
            size = sum(tensor.nbytes for tensor in group)
            megabytes, bits = f"{size / 1e6:,.1f}", f"{8 * size / max(weights, 1):.2f}"
        rows.append((name, str(len(group)), f"{weights:,}", megabytes, bits))
    return _table(rows, text_columns=1)


def _type_name(tensor: "TensorInfo") -> str:
    return tensor.format.name if tensor.supported else f"unknown ({tensor.type_id})"


def _summary(value: Any) -> str:
    if isinstance(value, list):
        head = ", ".join(repr(item) if isinstance(item, str) else _summary(item) for item in value[:_ARRAY_HEAD])
        text = f"[{head}]" if len(value) <= _ARRAY_HEAD else f"{len(value):,} values: [{head}, ...]"
    else:
        text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}..."


def _table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """The first `text_columns` align left, and the rest right."""
    cells = [[printable(cell[: 2 * _VALUE_WIDTH]) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [f"{'<' if index < text_columns else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, aligns)).rstrip() for row in cells)


def _as_json(file: "File") -> dict[str, Any]:
    return {
        "paths": [str(path) for path in file.paths],
        "version": file.version,
        "metadata": {key: _finite(value) for key, value in file.metadata.items()},
        "tensors": [
            {"name": t.name, "type": _type_name(t), "shape": t.shape, "bytes": t.nbytes if t.supported else None}
            for t in file.tensors.values()
        ],
    }


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
