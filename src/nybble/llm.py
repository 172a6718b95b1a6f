"""Text in, text out."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, overload

import torch
from torch import Tensor

from nybble.backends import Backend
from nybble.engine.loop import Engine, Stats
from nybble.engine.options import Sampling, check_integer
from nybble.engine.request import Completion, Piece, Reading, Request, Task
from nybble.engine.sampler import Sampler
from nybble.errors import Error, InputError
from nybble.text.chat import Message
from nybble.text.prompts import Prompt, Prompts

if TYPE_CHECKING:
    from nybble.engine.grammar import Grammars


class LLM:
    """A loaded model. Any number of threads may use it at once, and their requests run as one batch.

    `**options` are the fields of `Sampling`. A prompt is text, or token ids that are used as they are.
    """

    def __init__(
        self, name: str, engine: Engine, prompts: Prompts, backend: Backend, placement: str, close: Callable[[], None]
    ) -> None:
        self.name = name
        self.tokenizer = prompts.tokenizer
        self.template = prompts.template
        self.backend = backend
        self.placement = placement  # one line: the devices, their kernels, and what runs where
        self.context = prompts.context
        self.vocabulary_size = prompts.vocabulary_size
        self._prompts = prompts
        self._engine = engine
        self._finalizer = weakref.finalize(self, close)

    @overload
    def generate(self, prompt: str | list[int], **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: list[str] | list[list[int]], **options: Any) -> list[Completion]: ...

    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continues a prompt, or each of a list of prompts."""
        kinds = set(map(type, prompt)) if isinstance(prompt, list | tuple) else set()
        is_batch = any(issubclass(kind, Sequence) for kind in kinds)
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
        return self.generate(self._prompts.conversation(messages, tools, template_variables), **options)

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
            given = self._prompts.conversation(given, tools, template_variables)
        return self._texts(self._request(given, _sampling(options)))

    def submit(
        self, prompt: Prompt, sampling: Sampling | None = None, listener: Callable[[Piece], None] | None = None
    ) -> Request:
        """Starts a request without waiting for it. `listener` runs on the engine's thread, so it must be quick."""
        request = self._request(prompt, sampling or Sampling(), listener)
        self._engine.submit([request], expect_more=True)
        return request

    def logits(self, prompt: Prompt, start: int = 0) -> Tensor:
        """float32 [tokens - start, vocabulary], on the CPU: what the model expects after each token from `start` on."""
        tokens = self._prompts.encode(prompt)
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

        self._run([reading(index, *self._prompts.joined(prompt, each)) for index, each in enumerate(continuations)])
        return scores

    def warm_up(self, seconds: float = 20) -> None:
        """On a GPU, compiles and records the common steps now, for about that long at most."""
        self._engine.warm_up(seconds)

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
        tokens = self._prompts.encode(prompt)
        self._prompts.ids(list(sampling.logit_bias))
        if sampling.stop and not self.tokenizer.has_vocabulary:
            raise InputError("this model has no vocabulary, so it cannot match stop strings")
        constraint = self._grammars.compile(sampling) if sampling.is_constrained else None
        sampler = Sampler(sampling, constraint, self._engine.banned)
        return Request(tokens, self.context, sampler, self.tokenizer, listener, self._engine.cancel)

    @cached_property
    def _grammars(self) -> "Grammars":
        from nybble.engine.grammar import Grammars

        return Grammars(self.tokenizer, self.vocabulary_size)


def _sampling(options: dict[str, Any]) -> Sampling:
    known = [field.name for field in fields(Sampling)]
    if unknown := options.keys() - known:
        raise InputError(f"{min(unknown)} is not an option; they are {', '.join(known)}")
    return Sampling(**options)
