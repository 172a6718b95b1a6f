"""Loads a GGUF file as a model, after refusing from its header alone whatever can be refused."""

from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from nybble import backends
from nybble.architectures import ARCHITECTURES, architecture_of
from nybble.backends import Backend
from nybble.errors import FormatError, ResourceError, naming
from nybble.gguf import File, TensorInfo
from nybble.models.decoder import Decoder
from nybble.models.model import Model
from nybble.models.settings import Settings
from nybble.models.weights import Outline, Reader, Survey, Weights
from nybble.progress import progress


def load(file: File, backend: Backend, context: int | None = None) -> Model:
    """`context` is the most tokens that a sequence will have; some models change their RoPE or attention with it."""
    needed = _checked_size(file)
    free = backend.free_memory()
    too_little = ResourceError(
        f"too little memory on {backend.device}: the weights of {file.path.name} take {needed / 1e6:,.0f} MB, "
        f"and {free / 1e6:,.0f} MB are free"
    )
    if needed > free:
        raise too_little
    try:
        with progress(f"Loading {file.path.name}", needed) as advance:
            vocabulary = _vocabulary_size(file.metadata, file.tensors)
            return _decoder(file.metadata, Reader(backend, file, advance), vocabulary, context).build()
    except (MemoryError, torch.OutOfMemoryError):  # reordered weights take a little more than the file's
        raise too_little from None


def outline(file: File, context: int | None = None) -> Decoder:
    """A decoder whose layers have all that `load` would give them but their matrices."""
    _checked_size(file)
    weights = Outline(backends.resolve("reference"), file)
    return _decoder(file.metadata, weights, _vocabulary_size(file.metadata, file.tensors), context)


def _checked_size(file: File) -> int:
    with naming(file.path):
        return sum(tensor.nbytes for tensor in used_tensors(file.metadata, file.tensors))


def used_tensors(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> list[TensorInfo]:
    """Those that the model would read. Raises if anything about them or the metadata would keep it from running."""
    architecture_of(metadata)
    survey = Survey(backends.resolve("reference"), tensors, tensors)
    decoder = _decoder(metadata, survey, _vocabulary_size(metadata, tensors))
    decoder.build()
    decoder.settings.refuse_unread()
    survey.refuse_unused()
    return list(survey.wanted.values())


def tensors_for(metadata: Mapping[str, Any], optional: Collection[str] = ()) -> list[TensorInfo]:
    """The tensors, as F32, that a file with this metadata needs, and those of `optional` that it has a use for."""
    survey = Survey(backends.resolve("reference"), optional, None)
    _decoder(metadata, survey, metadata[f"{architecture_of(metadata)}.vocab_size"]).build()
    return list(survey.wanted.values())


def _decoder(metadata: Mapping[str, Any], weights: Weights, vocabulary: int, context: int | None = None) -> Decoder:
    name = architecture_of(metadata)
    decoder: type[Decoder] = resolve_name(f"nybble.models.{ARCHITECTURES[name]}")
    return decoder(Settings(metadata, f"{name}."), weights, vocabulary, context)


def _vocabulary_size(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> int:
    if not tensors:
        raise FormatError("it has no tensors: it holds at most a vocabulary")
    if (embedding := tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2 or not embedding.numel:
        raise FormatError("tensor 'token_embd.weight' is missing, empty or not a matrix")
    tokens, rows = metadata.get("tokenizer.ggml.tokens"), embedding.shape[0]
    if isinstance(tokens, list) and len(tokens) > rows:
        raise FormatError(f"the vocabulary has {len(tokens)} tokens, but 'token_embd.weight' only {rows} rows")
    return rows
