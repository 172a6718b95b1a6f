"""Requests as their callers see them, and what each does with a step's results."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal, NamedTuple

from torch import Tensor

from nybble.engine.job import Job
from nybble.engine.sampler import Logits, Sampler, check_peak, log_probabilities
from nybble.engine.speculation import Drafter
from nybble.errors import Error, InputError
from nybble.text import TextStream, Tokenizer

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Piece(NamedTuple):
    """One generated token. The last piece of a request, and only that, has a finish reason; it may have no token."""

    token: int | None
    text: str = ""  # what this token made certain: part of a character or of a stop string is held back
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens and their log-probabilities
    finish_reason: FinishReason | None = None
    error: Error | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: list[int]  # the end-of-turn token included
    finish_reason: FinishReason
    prompt_tokens: list[int]
    cached_tokens: int  # of the prompt, not computed again
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


class Task(Job):
    """A job that another thread waits for. Only the engine's thread changes it."""

    def __init__(self, tokens: list[int], limit: int, wanted: int, cancel: Callable[["Task"], None]) -> None:
        super().__init__(tokens, limit, wanted)
        self.finish_reason: FinishReason | None = None
        self.error: Error | None = None
        self.is_closed = False
        self._cancel = cancel
        self._done = threading.Event()

    def cancel(self) -> None:
        """Ends the request after the current step. It may be called from any thread, at any time."""
        if self.finish_reason is None:
            self._cancel(self)

    def wait(self) -> None:
        """Returns when the request has ended, or raises what made it fail."""
        self._done.wait()
        if self.error:
            raise self.error

    def close(self, reason: FinishReason, error: Error | None) -> None:
        """Tells the caller of the end, once the engine has taken back the pages."""
        self.finish_reason, self.error, self.is_closed = reason, error, True
        self._done.set()


class Reading(Task):
    """Runs given tokens, and passes `read` the logits from position `wanted` on, in order: (position, [rows, V])."""

    def __init__(
        self, tokens: list[int], wanted: int, read: Callable[[int, Tensor], None], cancel: Callable[[Task], None]
    ) -> None:
        super().__init__(tokens, len(tokens), wanted, cancel)
        self._read = read
        self._position = wanted

    def take(self, logits: Tensor) -> None:
        check_peak(float(logits.max()))
        self._read(self._position, logits)
        self._position += len(logits)
        if self._position == self.limit:
            self.finish_reason = "length"


class Request(Task):
    """Generates tokens. Its pieces go to the listener, on the engine's thread; without one, iterate over it."""

    def __init__(
        self,
        prompt: list[int],
        context: int,
        sampler: Sampler,
        tokenizer: Tokenizer,
        listener: Callable[[Piece], None] | None,
        cancel: Callable[[Task], None],
    ) -> None:
        options = sampler.options
        length = context if options.max_tokens is None else min(context, len(prompt) + options.max_tokens)
        super().__init__(list(prompt), length - 1, len(prompt) - 1, cancel)
        self.sampler = sampler
        self.drafter = Drafter(self.tokens)
        self._stop_ids = frozenset() if options.ignore_eos else tokenizer.stop_ids
        self._text = TextStream(tokenizer, options.stop)
        self._pieces: list[Piece] = []
        self._queue: SimpleQueue[Piece] = SimpleQueue()
        self._listener = listener or self._queue.put

    def __iter__(self) -> Iterator[Piece]:
        """Yields the pieces as they come, or raises what made the request fail. Leaving early cancels it."""
        if self._listener != self._queue.put:
            raise InputError("this request's pieces go to its listener")
        try:
            while (piece := self._queue.get()).finish_reason is None:
                yield piece
            self._queue.put(piece._replace(token=None, text="", logprob=None, top=()))  # ends any other iteration
            self.wait()
            yield piece
        finally:
            self.cancel()

    def result(self) -> Completion:
        self.wait()
        assert self.finish_reason
        text = "".join(piece.text for piece in self._pieces)
        prompt, tokens = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        scored = [piece for piece in self._pieces if piece.logprob is not None]
        reported = self.sampler.options.logprobs is not None
        logprobs = [piece.logprob or 0.0 for piece in scored] if reported else None
        top = [dict(piece.top) for piece in scored] if reported else None
        return Completion(text, tokens, self.finish_reason, prompt, self.cached_tokens or 0, logprobs, top)

    def append_from(self, logits: Logits) -> None:
        token, alternatives = self.sampler.pick(logits, self.tokens), self.sampler.options.logprobs
        if alternatives is None:
            self.append(token)
        else:
            self.append(token, *log_probabilities(logits, token, alternatives))

    def append(self, token: int, logprob: float | None = None, top: tuple[tuple[int, float], ...] = ()) -> None:
        check_peak(logprob or 0)  # a device's pick passes over a suppressed token's NaN
        self.tokens.append(token)
        ends_turn = token in self._stop_ids
        piece = Piece(token, "" if ends_turn else self._text.push(token), logprob, top)
        self._pieces.append(piece)
        if ends_turn or self._text.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) > self.limit:
            self.finish_reason = "length"
        else:
            self._listener(piece)

    def close(self, reason: FinishReason, error: Error | None) -> None:
        last = self._pieces.pop() if self.finish_reason else Piece(None)  # `append` held it back
        text = last.text + self._text.flush()
        reason = "stop" if self._text.stopped and reason == "length" else reason
        self._pieces.append(last._replace(text=text, finish_reason=reason, error=error))
        try:
            self._listener(self._pieces[-1])
        except Exception as failure:
            reason, error = "error", error or Error(f"the listener failed: {failure!r}")
        super().close(reason, error)
