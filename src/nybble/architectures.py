"""Which files are models that nybble runs. It needs no PyTorch, so any other file is refused at once."""

from collections.abc import Mapping
from typing import Any

from nybble.errors import FormatError, UnsupportedError

ARCHITECTURES = {  # each with its module in `nybble.models`, and its class
    "gemma3": "gemma3:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "gpt-oss": "gpt_oss:GptOss",
    "granite": "granite:Granite",
    "granitemoe": "granite:Granite",
    "llama": "llama:Llama",
    "mistral3": "mistral3:Mistral3",
    "phi3": "phi3:Phi3",
    "qwen2": "qwen:Qwen2",
    "qwen3": "qwen:Qwen3",
    "qwen35": "qwen35:Qwen35",
    "qwen35moe": "qwen35:Qwen35",
    "qwen3moe": "qwen:Qwen3",
}

_NOT_MODELS = {  # by general.type or general.architecture
    "adapter": "a LoRA adapter",
    "clip": "a vision or audio projector",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix",
    "mmproj": "a vision or audio projector",
    "projector": "a vision or audio projector",
}


def architecture_of(metadata: Mapping[str, Any]) -> str:
    name = metadata.get("general.architecture")
    if kind := _NOT_MODELS.get(str(metadata.get("general.type"))) or _NOT_MODELS.get(str(name)):
        raise FormatError(f"this is {kind}, not a language model")
    if not isinstance(name, str):
        raise FormatError("this is not a model: it has no general.architecture")
    if name not in ARCHITECTURES:
        raise UnsupportedError(f"the architecture {name!r:.40} is not supported, only {', '.join(ARCHITECTURES)}")
    return name
