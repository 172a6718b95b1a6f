"""Admits generation requests within the limits, and sees each through to its end."""

import asyncio
import codecs
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from nybble.errors import InputError
from nybble.llm import LLM
from nybble.server.answers import Answer
from nybble.server.errors import JsonResponse
from nybble.server.generation import Generation
from nybble.server.metrics import Metrics
from nybble.server.plans import Plan
from nybble.server.protocol import GenerationRequest

_SMALL_BODY, _LARGE_BODY = 1 << 11, 1 << 17  # bytes


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 << 20
    sequences: int = 256  # running or waiting; a request has `n` for each prompt
    shutdown_seconds: float = 5.0  # for open requests to finish in


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Without Starlette's task group, which would watch for a disconnection a second time."""
        await self.stream_response(send)


class Service:
    def __init__(self, llm: LLM, limits: Limits) -> None:
        self.llm, self.limits = llm, limits
        self.metrics = Metrics(llm)
        self._open: set[Generation] = set()
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly
        self._quick_lane, self._large_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def generate[R: GenerationRequest](
        self, http: Request, kind: type[R], plan: Callable[[LLM, R], Plan], answer_kind: type[Answer]
    ) -> Response:
        body = await self._read_body(http)
        request = kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        generation, lane = self._admit(request), self._lane_for(request, len(body))
        try:
            await asyncio.get_running_loop().run_in_executor(lane, lambda: generation.start(plan(self.llm, request)))
        except BaseException:
            generation.close()
            raise
        watcher = asyncio.create_task(_close_on_disconnect(http, generation))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        answer = answer_kind(self.llm, generation)
        if request.stream:
            return _EventStream(answer.events(), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        return JsonResponse(await answer.whole())

    def end_all(self) -> None:
        for generation in list(self._open):
            generation.close()

    async def _read_body(self, http: Request) -> bytearray:
        limit = self.limits.body_bytes
        too_large = HTTPException(413, f"the request body is over the limit of {limit} bytes")
        if int(http.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for part in http.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return body

    def _admit(self, request: GenerationRequest) -> Generation:
        limit = self.limits.sequences
        if request.sequences > limit:
            raise InputError(f"the request asks for {request.sequences} sequences, over the limit of {limit}")
        if request.sequences + sum(other.request.sequences for other in self._open) > limit:
            raise HTTPException(429, f"the queue is full at {limit} sequences: try again later")
        generation = Generation(self.llm, request, self._open, self._release)
        self._open.add(generation)
        return generation

    def _lane_for(self, request: GenerationRequest, size: int) -> ThreadPoolExecutor | None:
        """Where its prompts are prepared. None is the event loop's own pool, in which requests go side by side."""
        if size > _LARGE_BODY:
            return self._large_lane  # tokenising takes some 150 bytes of memory for each one of text
        if size > _SMALL_BODY or request.is_constrained:
            return None  # a grammar may be slow to compile
        return self._quick_lane  # more threads would only fight over the interpreter lock

    def _release(self, generation: Generation) -> None:
        self._open.remove(generation)
        self.metrics.record(generation)


async def _close_on_disconnect(http: Request, generation: Generation) -> None:
    """With the body read, the next message comes when the client has left or the response is complete."""
    try:
        await http.receive()
    finally:
        generation.close()
