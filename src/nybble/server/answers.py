"""The responses of OpenAI's API, whole or as a stream of chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from nybble.engine.request import Piece
from nybble.errors import Error, ResourceError
from nybble.llm import LLM
from nybble.server.errors import describe
from nybble.server.generation import Generation, Update
from nybble.server.reply import Delta

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks


class Answer(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, llm: LLM, generation: Generation) -> None:
        self._tokenizer, self._generation = llm.tokenizer, generation
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": llm.name}
        self._scores = generation.request.logprobs_wanted is not None
        self._sent: Counter[int] = Counter()  # for each choice, calls in a chat, or characters in a completion

    async def whole(self) -> Json:
        totals = [Update(choice.index, Delta(), [], None) for choice in self._generation.choices]
        async for updates in self._generation.updates():
            for update in updates:
                total = totals[update.index]
                total.delta.extend(update.delta)
                total.scored.extend(update.scored)
                total.finish_reason = update.finish_reason
        if self._generation.was_cut_off:
            raise ResourceError("the server is shutting down")
        choices = [self._choice(total, streamed=False) for total in totals]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._generation.usage()}

    async def events(self) -> AsyncIterator[str]:
        """Server-sent events. A failure, once the status has gone out, is an event too."""
        # Each write holds up the next request of a burst, so the first events go out together, and so do the last.
        text = "".join(self._chunk([opening]) for opening in self._openings())
        try:
            async for updates in self._generation.updates():
                news = [update for update in updates if update.delta or update.scored or update.finish_reason]
                text += "".join(self._chunk([self._choice(update, streamed=True)]) for update in news)
                if text and not all(choice.finish_reason for choice in self._generation.choices):
                    yield text
                    text = ""
            if self._generation.request.stream_options.include_usage:
                text += self._chunk([], usage=self._generation.usage())
        except Error as error:
            text += _event(describe(error)[1])
        yield text + "data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **more: Any) -> str:
        return _event({**self._head, "object": self.chunk_kind, "choices": choices, **more})

    def _choice(self, update: Update, streamed: bool) -> Json:
        logprobs = self._logprobs(update) if self._scores else None
        ending = {"logprobs": logprobs, "finish_reason": update.finish_reason}
        return {"index": update.index, **self._body(update, streamed), **ending}

    def _token(self, token: int | None, logprob: float | None) -> Json:
        assert token is not None and logprob is not None
        data = self._tokenizer.token_bytes(token, special=True)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _body(self, update: Update, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, update: Update) -> Json: ...


class ChatAnswer(Answer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": choice.index, **opening} for choice in self._generation.choices]

    def _body(self, update: Update, streamed: bool) -> Json:
        calls = []
        for call in update.delta.calls:
            position = {"index": self._sent[update.index]} if streamed else {}
            self._sent[update.index] += 1
            # Mistral's templates insist on ids of nine letters and digits.
            calls.append({**position, "id": secrets.token_hex(5)[:9], "type": "function", "function": vars(call)})
        parts = {"content": update.delta.content, "reasoning_content": update.delta.reasoning, "tool_calls": calls}
        message = {key: value for key, value in parts.items() if value}
        if streamed:
            return {"delta": message}
        return {"message": {"role": "assistant", "content": None if calls else "", **message}}

    def _logprobs(self, update: Update) -> Json:
        return {"content": [self._token(piece.token, piece.logprob) | self._top(piece) for piece in update.scored]}

    def _top(self, piece: Piece) -> Json:
        return {"top_logprobs": [self._token(*alternative) for alternative in piece.top]}


class CompletionAnswer(Answer):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def _body(self, update: Update, streamed: bool) -> Json:
        return {"text": update.delta.content}

    def _logprobs(self, update: Update) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in update.scored:
            name, logprob = self._named(piece.token, piece.logprob)
            top = dict(self._named(*alternative) for alternative in piece.top)
            for column, value in zip(table.values(), (name, logprob, top, self._sent[update.index]), strict=True):
                column.append(value)
            self._sent[update.index] += len(piece.text)
        return table

    def _named(self, token: int | None, logprob: float | None) -> tuple[str, float]:
        """Names are keys here, so parts of characters must stay distinct."""
        entry = self._token(token, logprob)
        escaped = "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])
        return entry["token"] if entry["token"].encode() == bytes(entry["bytes"]) else escaped, entry["logprob"]


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
