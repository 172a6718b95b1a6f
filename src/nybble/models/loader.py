"""Loads a GGUF file as a model, after refusing from its header alone whatever can be refused."""

from collections.abc import Collection, Mapping
from typing import Any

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
from nybble.models.weights import Reader, Survey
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
    try:
        vocabulary = _vocabulary_size(file)
        needed = sum(tensor.nbytes for tensor in _survey(file.metadata, file.tensors, file.tensors, vocabulary))
    except FormatError as error:
        raise type(error)(f"{file.path}: {error}") from None
    if needed > (free := backend.free_memory()):
        raise ResourceError(
            f"too little memory on {backend.device}: the weights of {file.path.name} take {needed / 1e6:,.0f} MB, "
            f"and {free / 1e6:,.0f} MB are free"
        )
    with progress(f"Loading {file.path.name}", needed) as advance:
        weights = Reader(backend, file, advance)
        return _architecture(file.metadata)(Settings(file.metadata), weights, vocabulary, context).build()


def tensors_for(metadata: Mapping[str, Any], optional: Collection[str] = ()) -> list[TensorInfo]:
    """The tensors, as F32, that a file with this metadata needs, and those of `optional` that it has a use for."""
    return _survey(metadata, optional, None, metadata[f"{metadata['general.architecture']}.vocab_size"])


def _survey(
    metadata: Mapping[str, Any], names: Collection[str], tensors: Mapping[str, TensorInfo] | None, vocabulary: int
) -> list[TensorInfo]:
    architecture, settings = _architecture(metadata), Settings(metadata)
    survey = Survey(backends.resolve("reference"), names, tensors)
    architecture(settings, survey, vocabulary, None).build()
    settings.refuse_unread()
    if tensors is not None:
        survey.refuse_unused()
    return list(survey.wanted.values())


def _architecture(metadata: Mapping[str, Any]) -> type[Decoder]:
    name = metadata.get("general.architecture")
    if kind := _NOT_MODELS.get(str(metadata.get("general.type"))) or _NOT_MODELS.get(str(name)):
        raise FormatError(f"this is {kind}, not a language model")
    if not isinstance(name, str):
        raise FormatError("this is not a model: it has no general.architecture")
    if name not in ARCHITECTURES:
        raise UnsupportedError(f"the architecture {name!r:.40} is not supported, only {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def _vocabulary_size(file: File) -> int:
    _architecture(file.metadata)
    if not file.tensors:
        raise FormatError("it has no tensors: it holds at most a vocabulary")
    if (embedding := file.tensors.get("token_embd.weight")) is None or not embedding.numel:
        raise FormatError("tensor 'token_embd.weight' is missing or empty")
    tokens, rows = file.metadata.get("tokenizer.ggml.tokens"), embedding.shape[0]
    if isinstance(tokens, list) and len(tokens) > rows:
        raise FormatError(f"the vocabulary has {len(tokens)} tokens, but 'token_embd.weight' only {rows} rows")
    return rows
