"""Loads a GGUF file as a model, after refusing from its header alone whatever can be refused."""

from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from nybble.architectures import ARCHITECTURES, architecture_of
from nybble.backends import Backend
from nybble.errors import FormatError, ResourceError, naming
from nybble.gguf import File, TensorInfo
from nybble.models.decoder import Decoder
from nybble.models.model import Model
from nybble.models.settings import Settings
from nybble.models.weights import Weights
from nybble.progress import progress

if TYPE_CHECKING:
    from nybble.models.adapted import Delta


def load(file: File, backend: Backend, context: int | None = None, deltas: Mapping[str, "Delta"] = {}) -> Model:
    """`context` is the most tokens that a sequence will have; some models change their RoPE or attention with it."""
    from nybble.models.reader import Reader, room_for

    needed = survey(file)[1]
    with room_for(file, needed, backend), progress(f"Loading {file.path.name}", needed) as advance:
        return Reader(file, backend, deltas, advance).model(outline(file, context).build())


def outline(file: File, context: int | None = None) -> Decoder:
    """For a file that has passed the survey: a decoder whose plan has the small tensors' true values."""
    from nybble.models.reader import Outline

    return _decoder(file.metadata, Outline(file), _vocabulary_size(file.metadata, file.tensors), context)


def survey(file: File, context: int | None = None) -> tuple[Model, int]:
    """From the header alone: a plan that has every shape but no true value, and the bytes of its weights."""
    with naming(file.path):
        model, tensors = _surveyed(file.metadata, file.tensors, context)
    return model, sum(tensor.nbytes for tensor in tensors)


def check_memory(file: File, needed: int, free: int, device: object) -> None:
    if needed > free:
        raise too_little(file, needed, free, device)


def used_tensors(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> list[TensorInfo]:
    """Those that the model would read. Raises if anything about them or the metadata would keep it from running."""
    return _surveyed(metadata, tensors)[1]


def tensors_for(metadata: Mapping[str, Any], optional: Collection[str] = ()) -> list[TensorInfo]:
    """The tensors, as F32, that a file with this metadata needs, and those of `optional` that it has a use for."""
    weights = Weights(optional, None)
    _decoder(metadata, weights, metadata[f"{architecture_of(metadata)}.vocab_size"]).build()
    return list(weights.wanted.values())


def _surveyed(
    metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo], context: int | None = None
) -> tuple[Model, list[TensorInfo]]:
    architecture_of(metadata)
    weights = Weights(tensors, tensors)
    decoder = _decoder(metadata, weights, _vocabulary_size(metadata, tensors), context)
    model = decoder.build()
    decoder.settings.refuse_unread()
    weights.refuse_unused()
    return model, list(weights.wanted.values())


def too_little(file: File, needed: int, free: int, device: object) -> ResourceError:
    return ResourceError(
        f"too little memory on {device}: the weights of {file.path.name} take {needed / 1e6:,.0f} MB, "
        f"and {free / 1e6:,.0f} MB are free"
    )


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
