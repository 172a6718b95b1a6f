"""One HTTP request's sequences in the engine, and the hand-over of their tokens to the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from nybble.engine.request import Piece, Request
from nybble.llm import LLM
from nybble.server.plans import Plan
from nybble.server.protocol import GenerationRequest
from nybble.server.reply import Delta, ReplyReader

# The event loop takes its time from the engine, so the more requests are open, the more tokens go in one update.
_PAUSE_PER_REQUEST, _LONGEST_PAUSE = 0.01, 0.1  # seconds


@dataclass
class Choice:
    index: int
    request: Request
    reader: ReplyReader
    arrived: deque[Piece]  # filled by the engine's thread
    token_count: int = 0
    finish_reason: str | None = None


@dataclass
class Update:
    index: int
    delta: Delta
    scored: list[Piece]  # the new tokens, if log-probabilities were asked for
    finish_reason: str | None


class Generation:
    def __init__(
        self, llm: LLM, request: GenerationRequest, company: Sized, on_close: Callable[["Generation"], None]
    ) -> None:
        """`company` holds the requests that are open."""
        self.request = request
        self.choices: list[Choice] = []
        self.started = time.monotonic()
        self.first_token_at: float | None = None
        self.was_cut_off = False
        self._llm, self._company, self._on_close = llm, company, on_close
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._next_update = 0.0
        self._closed = False

    def start(self, plan: Plan) -> None:
        """Submits `n` choices for each prompt. It may run off the event loop."""
        for prompt in plan.prompts:
            for repeat in range(self.request.n):
                stop = self.request.stop
                reader = ReplyReader(self._llm.tokenizer, plan.convention, plan.tools, stop, plan.parallel_calls)
                seed = plan.sampling.seed
                sampling = plan.sampling if seed is None else replace(plan.sampling, seed=seed + repeat)
                arrived: deque[Piece] = deque()
                request = self._llm.submit(prompt, sampling, partial(self._receive, arrived))
                self.choices.append(Choice(len(self.choices), request, reader, arrived))
                prompt = request.tokens[: request.prompt_length]  # the repeats need not tokenise it again

    def close(self) -> None:
        """Cancels whatever still runs. `updates` then ends each open choice with the reason "length"."""
        for choice in self.choices:
            choice.request.cancel()
        if not self._closed:
            self._closed = True
            self._news.set()
            self._on_close(self)

    async def updates(self) -> AsyncIterator[list[Update]]:
        """Yields until every choice has its finish reason, or raises what made one fail."""
        try:
            while running := [choice for choice in self.choices if choice.finish_reason is None]:
                await self._news.wait()
                self._news.clear()
                yield [self._advance(choice) for choice in running if choice.arrived or self._closed]
        finally:
            self.close()

    def usage(self) -> dict[str, object]:
        generated = sum(choice.token_count for choice in self.choices)
        firsts = [choice.request for choice in self.choices[:: self.request.n]]
        prompt = sum(request.prompt_length for request in firsts)
        cached = sum(request.cached_tokens or 0 for request in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _receive(self, arrived: deque[Piece], piece: Piece) -> None:
        """Runs on the engine's thread."""
        arrived.append(piece)
        now = time.monotonic()
        self.first_token_at = self.first_token_at or now
        if piece.finish_reason or now >= self._next_update:
            self._next_update = now + min(_PAUSE_PER_REQUEST * len(self._company), _LONGEST_PAUSE)
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._news.set)

    def _advance(self, choice: Choice) -> Update:
        reader, scored = choice.reader, []
        reason: str | None = None
        while choice.arrived and reason is None:
            piece = choice.arrived.popleft()
            if piece.error:
                raise piece.error
            reason = piece.finish_reason
            choice.token_count += piece.token is not None
            if piece.token is not None and reason != "stop":  # the end-of-turn token is no part of the reply
                reader.push(piece.token)
                scored += [piece] if piece.logprob is not None else []
                reason = "stop" if reader.stopped else reason
        if reason == "cancelled" or (reason is None and self._closed):
            reason, self.was_cut_off = "length", True
        if reason:
            choice.request.cancel()
            reader.finish()
            reason = "stop" if reader.stopped else reason
            choice.finish_reason = "tool_calls" if reason == "stop" and reader.call_count else reason
        return Update(choice.index, reader.take(), scored, choice.finish_reason)
