"""Text in, text out."""

import operator
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import torch
from torch import Tensor

from nybble import backends, gguf, models
from nybble.backends.records import CacheType, Precision
from nybble.engine import Completion, Engine, Piece, Request, Sampling, Stats
from nybble.engine.options import check_integer
from nybble.engine.request import Reading, Task
from nybble.engine.sampler import Sampler
from nybble.engine.sizing import check_sizes, choose_sizes, pace_for
from nybble.errors import Error, InputError
from nybble.source import open_model
from nybble.text import ChatTemplate, Tokenizer
from nybble.text.chat import Message

if TYPE_CHECKING:
    from nybble.engine.grammar import Grammars

Prompt = str | Sequence[int]


def load(
    model: str | os.PathLike[str] | gguf.File,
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
    check_sizes(context, cache_tokens, max_sequences, chunk)
    check_integer("threads", threads, 1, 1024, optional=True)
    file = model if isinstance(model, gguf.File) else open_model(model)
    if threads:
        torch.set_num_threads(threads)
    options = {"precision": precision, "deterministic": deterministic}
    backend = backends.resolve(device, **{name: value for name, value in options.items() if value})
    tokenizer = Tokenizer(file.metadata)
    weights = models.load(file, backend, context) if lora is None else _adapted(file, backend, context, lora)
    pace = pace_for(backend.device)
    pace = replace(pace, chunk=chunk or pace.chunk)
    sizes = choose_sizes(weights, kv_type, pace.chunk, max_sequences, context, cache_tokens)
    banned = _suppressed(tokenizer, file.metadata)
    engine = Engine(weights, kv_type, sizes, pace, banned=banned, speculate=speculate, reuse_prefixes=reuse_prefixes)
    own_template = ChatTemplate.from_metadata(tokenizer, file.metadata)
    template = own_template if chat_template is None else ChatTemplate(tokenizer, chat_template)
    name = model if isinstance(model, str) and not Path(model).expanduser().exists() else file.path.stem
    return LLM(name, engine, template, backend, sizes.context, weights.vocabulary_size)


class LLM:
    """A loaded model. Any number of threads may use it at once, and their requests run as one batch.

    `**options` are the fields of `Sampling`. A prompt is text, or token ids that are used as they are.
    """

    def __init__(
        self,
        name: str,
        engine: Engine,
        template: ChatTemplate,
        backend: backends.Backend,
        context: int,
        vocabulary_size: int,
    ) -> None:
        self.name = name
        self.tokenizer = template.tokenizer
        self.template = template
        self.backend = backend
        self.context = context
        self.vocabulary_size = vocabulary_size
        self._engine = engine
        self._finalizer = weakref.finalize(self, engine.close)

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continues a prompt, or each of a list of prompts."""
        is_batch = isinstance(prompt, list | tuple) and any(isinstance(item, Sequence) for item in prompt)
        sampling = _sampling(options)
        requests = [self._request(each, sampling) for each in (prompt if is_batch else [prompt])]
        self._run(requests)
        return [request.result() for request in requests] if is_batch else requests[0].result()

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Completion:
        """The assistant's next turn."""
        return self.generate(self._conversation(messages, tools, template_variables), **options)

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """The text that `generate` gives for a prompt, or `chat` for messages, as it comes. Leaving early cancels."""
        given: Any = prompt
        if tools or template_variables or (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping)):
            given = self._conversation(given, tools, template_variables)
        return self._texts(self._request(given, _sampling(options)))

    def submit(
        self, prompt: Prompt, sampling: Sampling | None = None, listener: Callable[[Piece], None] | None = None
    ) -> Request:
        """Starts a request without waiting for it. `listener` runs on the engine's thread, so it must be quick."""
        request = self._request(prompt, sampling or Sampling(), listener)
        self._engine.submit([request])
        return request

    def logits(self, prompt: Prompt, start: int = 0) -> Tensor:
        """float32 [tokens - start, vocabulary], on the CPU: what the model expects after each token from `start` on."""
        tokens = self._encode(prompt)
        check_integer("start", start, 0, len(tokens) - 1)
        result = torch.empty(len(tokens) - start, self.vocabulary_size, dtype=torch.float32, device="cpu")

        def read(position: int, logits: Tensor) -> None:
            result[position - start :][: len(logits)] = logits

        self._run([Reading(tokens, start, read, self._engine.cancel)])
        return result

    def score(self, prompt: Prompt, continuations: Sequence[Prompt]) -> list[float]:
        """The log-probability of each continuation after the prompt, which may be empty."""
        if isinstance(continuations, str) or not isinstance(continuations, Sequence):
            raise InputError("continuations must be a list")
        scores = [0.0] * len(continuations)

        def reading(index: int, tokens: list[int], first: int) -> Reading:
            def read(position: int, logits: Tensor) -> None:
                targets = torch.tensor(tokens[position + 1 : position + 1 + len(logits)], device="cpu")
                scores[index] += float(logits.log_softmax(-1).gather(-1, targets[:, None]).double().sum())

            return Reading(tokens[:-1], first - 1, read, self._engine.cancel)

        self._run([reading(index, *self._joined(prompt, each)) for index, each in enumerate(continuations)])
        return scores

    def stats(self) -> Stats:
        return self._engine.stats()

    def close(self) -> None:
        """Cancels all requests and frees the model. Dropping the last reference does the same."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.name!r} on {self.backend.device}, context {self.context}>"

    def _run(self, tasks: Sequence[Task]) -> None:
        try:
            self._engine.submit(tasks)
            for task in tasks:
                task.wait()
                if task.finish_reason == "cancelled":
                    raise Error("the model is closed")
        finally:
            for task in tasks:
                task.cancel()

    def _texts(self, request: Request) -> Iterator[str]:
        self._engine.submit([request])
        for piece in request:
            if piece.finish_reason == "cancelled":
                raise Error("the model is closed")
            if piece.text:
                yield piece.text

    def _request(self, prompt: Any, sampling: Sampling, listener: Callable[[Piece], None] | None = None) -> Request:
        tokens = self._encode(prompt)
        self._ids(list(sampling.logit_bias))
        if sampling.stop and not self.tokenizer.has_vocabulary:
            raise InputError("this model has no vocabulary, so it cannot match stop strings")
        constraint = self._grammars.compile(sampling) if sampling.is_constrained else None
        sampler = Sampler(sampling, constraint, self._engine.banned)
        return Request(tokens, self.context, sampler, self.tokenizer, listener, self._engine.cancel)

    @cached_property
    def _grammars(self) -> "Grammars":
        from nybble.engine.grammar import Grammars

        return Grammars(self.tokenizer, self.vocabulary_size)

    def _conversation(self, messages: Sequence[Message], tools: Any, variables: Mapping[str, Any] | None) -> list[int]:
        return self.template.encode(messages, tools=tools, context=self.context, **variables or {})

    def _encode(self, prompt: Any) -> list[int]:
        tokens = self._ids(prompt, bos=True)
        if not tokens or (isinstance(prompt, str) and not prompt):
            raise InputError("the prompt is empty")
        return self._fitting(tokens)

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.context:
            raise InputError(f"the prompt has {len(tokens)} tokens, and the context holds {self.context}")
        return tokens

    def _ids(self, prompt: Any, bos: bool = False) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, bos=bos and self.tokenizer.adds_bos, context=self.context)
        try:
            if isinstance(prompt, bytes | bytearray):
                raise TypeError
            ids = list(map(operator.index, prompt))
        except TypeError:
            raise InputError(f"a prompt must be text or a list of token ids, not {prompt!r:.40}") from None
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocabulary_size:
                raise InputError(f"token id {token} is outside the vocabulary of {self.vocabulary_size}")
        return ids

    def _joined(self, prompt: Prompt, continuation: Prompt) -> tuple[list[int], int]:
        """The tokens of both, and the index of the first one to score."""
        head = self._ids(prompt, bos=True)
        if isinstance(prompt, str) and isinstance(continuation, str):
            tokens = self._ids(prompt + continuation, bos=True)  # a token may span the join
        else:
            tokens = head + self._ids(continuation)
        if tokens == head:
            raise InputError("a continuation is empty")
        first = len(commonprefix([head, tokens]))  # noqa: RUF071 (these are not paths)
        if first:
            return self._fitting(tokens), first
        # Nothing predicts a first token. Models that have no BOS token see documents start after an EOS token.
        opener = self.tokenizer.eos_id if self.tokenizer.bos_id is None else self.tokenizer.bos_id
        if opener is None:
            raise InputError("this model has no BOS or EOS token to start from, so the prompt cannot be empty")
        return self._fitting([opener, *tokens]), 1


def _adapted(
    file: gguf.File, backend: backends.Backend, context: int | None, lora: str | os.PathLike[str]
) -> models.Model:
    from nybble.interop.adapters import read_adapter  # it brings the converter, which other loads do without

    deltas = read_adapter(lora, file)  # first, so that a wrong adapter does not cost a load
    return models.adapt(models.load(file, backend, context), file, deltas)


def _suppressed(tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> list[int]:
    """Tokens that the file says must never be generated, such as the placeholders of images."""
    ids = tokenizer.vocabulary.array("suppress_tokens", int) if "tokenizer.ggml.suppress_tokens" in metadata else []
    return [token for token in ids if 0 <= token < len(tokenizer)]


def _sampling(options: dict[str, Any]) -> Sampling:
    known = [field.name for field in fields(Sampling)]
    if unknown := options.keys() - known:
        raise InputError(f"{min(unknown)} is not an option; they are {', '.join(known)}")
    return Sampling(**options)
