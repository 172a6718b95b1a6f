"""Loads a model. PyTorch takes seconds to import, so all that the file's header can decide is decided before that."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from nybble import backends, gguf, models
from nybble.backends.base import free_host_memory
from nybble.backends.records import CacheType, Precision
from nybble.devices import launch
from nybble.devices.cuts import cut
from nybble.devices.options import Setup
from nybble.engine.sizing import Sizes, Wishes, choose_sizes, pace_for
from nybble.errors import Error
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
        if backends.is_surely_host(device) and not launch.spans_machines():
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
    gpu_layers: int | None = None,
    cpu_moe: bool | int | None = None,
    tensor_parallel: int = 1,
    on_loss: Callable[[Error], object] | None = None,
) -> "LLM":
    """Loads a GGUF file, "org/repo:TAG" from the Hugging Face Hub, or a safetensors folder or repo.

    `context` bounds one sequence, and `cache_tokens` all that run at once. By default the context is the model's own,
    or what fits in half of the free memory. `chunk` bounds the tokens in a step. `threads` is for the whole process.
    `lora` is a GGUF adapter, or a folder that peft saved.

    `gpu_layers` keeps only that many layers on the GPU, and `cpu_moe` keeps the experts of all layers, or of that many,
    on the CPU. Left out, they are chosen so that the model fits. `tensor_parallel` shares it among that many processes,
    and another thread calls `on_loss` if one of them dies. Under torchrun only rank 0 returns; the others exit with it.
    """
    wishes, adapter = (
        Wishes(context, kv_type, cache_tokens, max_sequences, chunk),
        None if lora is None else os.fspath(lora),
    )
    setup = Setup(device, context, precision, deterministic, threads, adapter, tensor_parallel, gpu_layers, cpu_moe)
    header = model if isinstance(model, Header) else Header(model)
    header.check_memory(device, wishes)
    banned, prompts = header.banned, header.prompts(context, chat_template)

    with ExitStack() as resources:
        if tensor_parallel > 1:
            weights = _shared(header, setup, resources, on_loss)
        else:
            from nybble.devices import offload

            weights = offload.load(header.file, setup, wishes).postponed()

        from nybble.engine.loop import Engine
        from nybble.llm import LLM

        pace = pace_for("cpu" if weights.waits_for_host else str(weights.backend.device), chunk)
        sizes = _sizes(weights, replace(wishes, chunk=pace.chunk))
        engine = Engine(
            weights, kv_type, sizes, pace, banned=banned, speculate=speculate, reuse_prefixes=reuse_prefixes
        )
        resources.callback(engine.close)
        prompts = replace(prompts, context=sizes.context)
        return LLM(header.name, engine, prompts, weights.backend, weights.describe(), resources.pop_all().close)


def _shared(
    header: Header, setup: Setup, resources: ExitStack, on_loss: Callable[[Error], object] | None
) -> models.Model:
    cut(header.shapes, 0, setup.tensor_parallel)  # refuses too many ranks before any is started
    seat = resources.enter_context(launch.seated(header.file.path, setup))

    from nybble.devices import ranks

    if seat.rank:
        ranks.follow(header.file, setup, seat)
    return ranks.lead(header.file, setup, seat, resources, on_loss)


def _sizes(model: models.Model, wishes: Wishes) -> Sizes:
    """What every device has room for."""
    choices = [choose_sizes(shapes, wishes, device, free) for shapes, device, free in model.holdings()]
    return replace(
        choices[0],
        context=min(sizes.context for sizes in choices),
        pages=tuple(map(min, zip(*(sizes.pages for sizes in choices), strict=True))),
        slots=min((sizes.slots for sizes in choices if sizes.slots), default=0),
    )
