"""Loads a model. PyTorch takes seconds to import, so all that the file's header can decide is decided before that."""

import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from nybble import backends, gguf, models
from nybble.backends.base import free_host_memory
from nybble.backends.records import CacheType, Precision
from nybble.engine.options import check_integer
from nybble.engine.sizing import Wishes, choose_sizes, pace_for
from nybble.source import open_model
from nybble.text import ChatTemplate, Tokenizer
from nybble.text.prompts import Prompts

if TYPE_CHECKING:
    from nybble.llm import LLM

Source = str | os.PathLike[str] | gguf.File


class Header:
    """A file that nybble can run, and what is known of it without its weights. `load` takes one in place of a name."""

    def __init__(self, model: Source) -> None:
        self.file = model if isinstance(model, gguf.File) else open_model(model)
        self.name = model if isinstance(model, str) and not Path(model).expanduser().exists() else self.file.path.stem
        self.shapes, self.nbytes = models.survey(self.file)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file.metadata)

    @property
    def banned(self) -> list[int]:
        """Tokens that the file says must never be generated, such as the placeholders of images."""
        if "tokenizer.ggml.suppress_tokens" not in self.file.metadata:
            return []
        ids = self.tokenizer.vocabulary.array("suppress_tokens", int)
        return [token for token in ids if 0 <= token < len(self.tokenizer)]

    def prompts(self, context: int | None, chat_template: str | None = None) -> Prompts:
        """Without a `context`, for the longest that `load` could choose."""
        own = ChatTemplate.from_metadata(self.tokenizer, self.file.metadata)
        template = own if chat_template is None else ChatTemplate(self.tokenizer, chat_template)
        return Prompts(template, context or self.shapes.context_length, self.shapes.vocabulary_size)

    def check_memory(self, device: backends.Device, wishes: Wishes) -> None:
        """Refuses what will not fit on the CPU. Only PyTorch can tell what a GPU has free."""
        if backends.is_surely_host(device):
            free, (shapes, _) = free_host_memory(), models.survey(self.file, wishes.context)
            models.check_memory(self.file, self.nbytes, free, "cpu")
            choose_sizes(shapes, wishes, "cpu", free - self.nbytes)


def load(
    model: Source | Header,
    device: backends.Device = "auto",
    context: int | None = None,
    kv_type: CacheType = "f16",
    precision: Precision | None = None,
    *,
    deterministic: bool = False,
    speculate: bool = True,
    reuse_prefixes: bool = True,
    cache_tokens: int | None = None,
    max_sequences: int = 64,
    chunk: int | None = None,
    threads: int | None = None,
    chat_template: str | None = None,
    lora: str | os.PathLike[str] | None = None,
) -> "LLM":
    """Loads a GGUF file, "org/repo:TAG" from the Hugging Face Hub, or a safetensors folder or repo.

    `context` bounds one sequence, and `cache_tokens` all that run at once. By default the context is the model's own,
    or what fits in half of the free memory. `chunk` bounds the tokens in a step. `threads` is for the whole process.
    `lora` is a GGUF adapter, or a folder that peft saved.
    """
    wishes = Wishes(context, kv_type, cache_tokens, max_sequences, chunk)
    check_integer("threads", threads, 1, 1024, optional=True)
    header = model if isinstance(model, Header) else Header(model)
    header.check_memory(device, wishes)
    file, banned = header.file, header.banned
    prompts = header.prompts(context, chat_template)

    import torch

    from nybble.engine.loop import Engine
    from nybble.llm import LLM

    if threads:
        torch.set_num_threads(threads)
    options = {"precision": precision, "deterministic": deterministic}
    backend = backends.resolve(device, **{name: value for name, value in options.items() if value})
    weights = models.load(file, backend, context) if lora is None else _adapted(file, backend, context, lora)
    where = str(backend.device)
    sizes, pace = choose_sizes(weights, wishes, where, backend.free_memory()), pace_for(where, chunk)
    engine = Engine(weights, kv_type, sizes, pace, banned=banned, speculate=speculate, reuse_prefixes=reuse_prefixes)
    return LLM(header.name, engine, replace(prompts, context=sizes.context), backend)


def _adapted(
    file: gguf.File, backend: backends.Backend, context: int | None, lora: str | os.PathLike[str]
) -> models.Model:
    from nybble.interop.adapters import read_adapter  # it brings the converter, which other loads do without
    from nybble.models.adapted import adapt

    deltas = read_adapter(lora, file)  # first, so that a wrong adapter does not cost a load
    return adapt(models.load(file, backend, context), file, deltas)
