"""Loads a GGUF file as a model, after refusing from its header alone whatever can be refused."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from nybble import backends
from nybble.backends import Backend
from nybble.errors import FormatError, ResourceError, UnsupportedError
from nybble.gguf import File, TensorInfo
from nybble.models.decoder import Decoder
from nybble.models.gemma3 import Gemma3
from nybble.models.gemma4 import Gemma4
from nybble.models.gpt_oss import GptOss
from nybble.models.granite import Granite
from nybble.models.llama import Llama
from nybble.models.mistral3 import Mistral3
from nybble.models.model import Model
from nybble.models.phi3 import Phi3
from nybble.models.qwen import Qwen2, Qwen3
from nybble.models.qwen35 import Qwen35
from nybble.models.settings import Settings
from nybble.models.weights import Outline, Reader, Survey, Weights
from nybble.progress import progress

ARCHITECTURES: dict[str, type[Decoder]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "granite": Granite,
    "granitemoe": Granite,
    "llama": Llama,
    "mistral3": Mistral3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35,
    "qwen3moe": Qwen3,
}

_NOT_MODELS = {  # by general.type or general.architecture
    "adapter": "a LoRA adapter",
    "clip": "a vision or audio projector",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
    "mmproj": "a vision or audio projector",
    "projector": "a vision or audio projector",
}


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
    try:
        return sum(tensor.nbytes for tensor in used_tensors(file.metadata, file.tensors))
    except FormatError as error:
        raise type(error)(f"{file.path}: {error}") from None


def used_tensors(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> list[TensorInfo]:
    """Those that the model would read. Raises if anything about them or the metadata would keep it from running."""
    _architecture(metadata)
    survey = Survey(backends.resolve("reference"), tensors, tensors)
    decoder = _decoder(metadata, survey, _vocabulary_size(metadata, tensors))
    decoder.build()
    decoder.settings.refuse_unread()
    survey.refuse_unused()
    return list(survey.wanted.values())


def tensors_for(metadata: Mapping[str, Any], optional: Collection[str] = ()) -> list[TensorInfo]:
    """The tensors, as F32, that a file with this metadata needs, and those of `optional` that it has a use for."""
    survey = Survey(backends.resolve("reference"), optional, None)
    _decoder(metadata, survey, metadata[f"{_architecture(metadata)}.vocab_size"]).build()
    return list(survey.wanted.values())


def _decoder(metadata: Mapping[str, Any], weights: Weights, vocabulary: int, context: int | None = None) -> Decoder:
    name = _architecture(metadata)
    return ARCHITECTURES[name](Settings(metadata, f"{name}."), weights, vocabulary, context)


def _architecture(metadata: Mapping[str, Any]) -> str:
    name = metadata.get("general.architecture")
    if kind := _NOT_MODELS.get(str(metadata.get("general.type"))) or _NOT_MODELS.get(str(name)):
        raise FormatError(f"this is {kind}, not a language model")
    if not isinstance(name, str):
        raise FormatError("this is not a model: it has no general.architecture")
    if name not in ARCHITECTURES:
        raise UnsupportedError(f"the architecture {name!r:.40} is not supported, only {', '.join(ARCHITECTURES)}")
    return name


def _vocabulary_size(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> int:
    if not tensors:
        raise FormatError("it has no tensors: it holds at most a vocabulary")
    if (embedding := tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2 or not embedding.numel:
        raise FormatError("tensor 'token_embd.weight' is missing, empty or not a matrix")
    tokens, rows = metadata.get("tokenizer.ggml.tokens"), embedding.shape[0]
    if isinstance(tokens, list) and len(tokens) > rows:
        raise FormatError(f"the vocabulary has {len(tokens)} tokens, but 'token_embd.weight' only {rows} rows")
    return rows
