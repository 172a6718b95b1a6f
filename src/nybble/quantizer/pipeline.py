"""Quantises a whole model, tensor by tensor."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nybble import formats, gguf
from nybble.backends import Device
from nybble.encoding.rows import search_on
from nybble.errors import FormatError, InputError
from nybble.gguf import TensorInfo
from nybble.progress import progress
from nybble.quantizer.importance import ImportanceMatrix
from nybble.quantizer.recipes import find_recipe, fitted, is_quantisable, needs_importance, wishes
from nybble.quantizer.source import open_source
from nybble.quantizer.stream import Bytes, encoded

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    tensors: list[TensorInfo]  # as written
    fallbacks: list[str]  # those whose rows did not divide into the blocks of the type that they were meant to get
    unmeasured: list[str]  # layers' matrices that the importance matrix has no entry for


def quantize_model(
    model: PathLike | gguf.File,
    output: PathLike,
    recipe: str,
    *,
    imatrix: PathLike | None = None,
    calibration: str | None = None,
    chunks: int = 32,
    overrides: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
    dry_run: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Report:
    """Writes `model`, a GGUF file, safetensors folder or Hub repo, to `output` with one of llama.cpp's recipes.

    `calibration` is text, of which up to `chunks` chunks of 512 tokens are used. `overrides` maps regular expressions
    to types, for the tensors whose names they are found in. `threads` read and encode, by default one a core;
    calibration runs on PyTorch's. All that can be refused is refused before any work.
    """
    for name, count in {"chunks": chunks, "threads": threads}.items():
        if count is not None and count < 1:
            raise InputError(f"{name} is {count}, and must be at least 1")
    mix = find_recipe(recipe)
    patterns = [(_compiled(pattern), _weight_type(name)) for pattern, name in (overrides or {}).items()]
    importance = None if imatrix is None else ImportanceMatrix.read(imatrix)
    source = model if isinstance(model, gguf.File) else open_source(model)
    gguf.check_destination(output, [*source.paths, *([imatrix] if imatrix else [])])
    matrices = [tensor for tensor in source.tensors.values() if is_quantisable(tensor)]
    if not matrices:
        raise FormatError(f"{source.path} holds no weights to quantise")
    for pattern, _ in patterns:
        if not any(pattern.search(tensor.name) for tensor in matrices):
            raise InputError(f"the pattern {pattern.pattern!r} matches no tensor that is quantised")

    informed = importance is not None or calibration is not None
    wanted = wishes(mix, source.metadata, source.tensors.values(), importance=informed, overrides=patterns)
    tensors = [fitted(tensor) for tensor in wanted]
    fallbacks = [tensor.name for tensor in wanted if tensor != fitted(tensor)]
    changed = [tensor for tensor in tensors if tensor != source.tensors[tensor.name]]
    if importance:
        importance.check(source.tensors.values())
    unmeasured = [t for t in changed if calibration is None and not (importance and t.name in importance.entries)]
    report = Report(tensors, fallbacks, [t.name for t in unmeasured if importance and t.name.startswith("blk.")])
    if dry_run:
        return report
    _refuse_requantising([] if allow_requantize else [source.tensors[tensor.name] for tensor in changed])
    if needy := next((tensor for tensor in unmeasured if needs_importance(mix, tensor)), None):
        remedy = "this one has no entry for it" if importance else "give --imatrix FILE or --calibrate TEXT"
        raise InputError(f"{needy.name!r} would be {needy.format.name}, which needs an importance matrix: {remedy}")

    search = search_on(device)

    def data() -> Iterator[Bytes]:
        finished: dict[str, Bytes] = {}
        if calibration is not None:
            from nybble.quantizer.calibration import calibrate

            finished = calibrate(source, changed, calibration, chunks, device)
        with progress(f"Quantising to {recipe}", sum(tensor.nbytes for tensor in tensors)) as advance:
            for piece in encoded(source, tensors, importance, finished, search, threads or _cores()):
                advance(piece.nbytes)
                yield piece

    own = {"general.file_type": mix.file_type, "general.quantization_version": 2, **_provenance(imatrix, importance)}
    kept = {key: value for key, value in source.metadata.items() if key not in own and "quantize.imatrix." not in key}
    types = {key: kind for key, kind in source.types.items() if key in kept}
    gguf.write(output, kept | own, tensors, data(), types=types)
    return report


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _refuse_requantising(tensors: Sequence[TensorInfo]) -> None:
    if tensor := next((tensor for tensor in tensors if tensor.format in formats.QUANTIZED), None):
        raise InputError(
            f"{tensor.name!r} is already {tensor.format.name}, and quantising twice loses more: "
            "start from the original weights, or give --allow-requantize"
        )


def _provenance(path: PathLike | None, importance: ImportanceMatrix | None) -> dict[str, Any]:
    """Only the files' names: a model that is shared should not tell the folders that it was made in."""
    if path is None or importance is None:
        return {}
    facts = {
        "file": Path(path).name,
        "dataset": Path((*importance.datasets, "")[0]).name,
        "entries_count": len(importance.entries),
        "chunks_count": importance.chunk_count,
    }
    return {f"quantize.imatrix.{key}": value for key, value in facts.items() if value}


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"the pattern {pattern!r} is not a regular expression: {error}") from None


def _weight_type(name: str) -> str:
    if (format := formats.named(name)) not in formats.WEIGHTS:
        raise InputError(f"format {format.name} does not hold weights")
    return format.name
