"""Quantises a whole model, tensor by tensor."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from nybble import backends, formats, gguf
from nybble.backends import Backend, Device
from nybble.encoding.tensors import check_range, encode_rows, row_ranges
from nybble.errors import FormatError, InputError
from nybble.gguf import TensorInfo
from nybble.progress import progress
from nybble.quantizer.importance import ImportanceMatrix
from nybble.quantizer.recipes import find_recipe, fitted, is_quantisable, needs_importance, wishes
from nybble.quantizer.source import floats, open_source

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Report:
    tensors: list[TensorInfo]  # as written
    fallbacks: list[str]  # those whose rows did not divide into the blocks of the type that they were meant to get
    unmeasured: list[str]  # layers' matrices that the importance matrix has no entry for


@torch.inference_mode()
def quantize_model(
    model: PathLike,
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
) -> Report:
    """Writes `model`, a GGUF file, safetensors folder or Hub repo, to `output` with one of llama.cpp's recipes.

    `calibration` is text, of which up to `chunks` chunks of 512 tokens are used. `overrides` maps regular expressions
    to types, for the tensors whose names they are found in. All that can be refused is refused before any work.
    """
    if chunks < 1:
        raise InputError(f"chunks is {chunks}, and must be at least 1")
    mix, backend = find_recipe(recipe), backends.resolve(device)
    patterns = [(_compiled(pattern), _weight_type(name)) for pattern, name in (overrides or {}).items()]
    importance = None if imatrix is None else ImportanceMatrix.read(imatrix)
    source = open_source(model)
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

    def data() -> Iterator[NDArray[Any]]:
        done: dict[str, NDArray[Any]] = {}
        if calibration is not None:
            from nybble.quantizer.calibration import calibrate

            done = calibrate(source, changed, calibration, chunks, backend)
        with progress(f"Quantising to {recipe}", sum(t.numel for t in tensors if t.name not in done)) as advance:
            for tensor in tensors:
                if tensor.name in done:
                    yield done.pop(tensor.name)
                else:
                    yield from _encoded(source, tensor, importance, backend, advance)

    own = {"general.file_type": mix.file_type, "general.quantization_version": 2, **_provenance(imatrix, importance)}
    kept = {key: value for key, value in source.metadata.items() if key not in own and "quantize.imatrix." not in key}
    types = {key: kind for key, kind in source.types.items() if key in kept}
    gguf.write(output, kept | own, tensors, data(), types=types)
    return report


def _encoded(
    source: gguf.File,
    tensor: TensorInfo,
    importance: ImportanceMatrix | None,
    backend: Backend,
    advance: Callable[[float], None],
) -> Iterator[NDArray[Any]]:
    if not tensor.numel:
        return
    stored, label = source.tensors[tensor.name].format, f"tensor {tensor.name!r}"
    columns = importance.columns(tensor) if importance else None
    experts = math.prod(tensor.shape[:-2])
    for expert, matrix in enumerate(source.data(tensor.name).reshape(experts, -1, stored.row_bytes(tensor.shape[-1]))):
        weights = None if columns is None else torch.from_numpy(columns[expert])
        for rows in row_ranges(len(matrix), tensor.shape[-1], backend.device):
            if stored is not tensor.format:
                yield encode_rows(backend, label, floats(matrix[rows], stored, backend.device), tensor.format, weights)
            else:
                if stored in formats.FLOATS:
                    check_range(label, floats(matrix[rows], stored, backend.device), stored)
                yield matrix[rows]
            advance((rows.stop - rows.start) * tensor.shape[-1])
    source.release(tensor.name)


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
