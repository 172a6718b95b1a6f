"""The engine's thread: takes requests, launches steps, and hands out their results."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from queue import Empty, SimpleQueue
from typing import cast

import torch

from nybble.backends.records import CacheType, Draw
from nybble.engine.cache import Cache
from nybble.engine.flight import Flight
from nybble.engine.job import Chunk
from nybble.engine.request import FinishReason, Reading, Request, Task
from nybble.engine.runner import Runner
from nybble.engine.sampler import GREEDY
from nybble.engine.scheduler import Scheduler
from nybble.engine.sizing import Pace, Sizes
from nybble.errors import Error, ResourceError
from nybble.models import Model
from nybble.progress import progress


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    free_pages: int  # those that only keep a prefix for reuse included
    total_pages: int
    # The rest count from the start.
    preemptions: int
    prompt_tokens: int
    cached_tokens: int  # of the prompt tokens
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int  # of the drafted tokens


class Engine:
    """The public methods are for any thread. All else happens on the engine's own."""

    def __init__(
        self,
        model: Model,
        kv_type: CacheType,
        sizes: Sizes,
        pace: Pace,
        *,
        banned: Sequence[int],
        speculate: bool,
        reuse_prefixes: bool,
    ) -> None:
        self._backend, self._vocabulary = model.backend, model.vocabulary_size
        self._queued, self._patience, self._speculate = pace.queued, pace.patience, speculate
        self._next_step = 0.0  # not before this time
        self.banned = banned  # ids that are never generated
        self._runner = Runner(model, kv_type, sizes, pace, banned)
        self._cache = Cache(model.windows, sizes.pages, sizes.slots, reuse_prefixes)
        self._scheduler = Scheduler(self._cache, pace.chunk, sizes.sequences)
        self._flight: Flight | None = None
        self._prompt_tokens = self._cached_tokens = self._generated = self._drafted = self._accepted = 0
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closing = threading.RLock()  # a garbage collection may close the engine in the middle of a `submit`
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="nybble engine", daemon=True)
        self._thread.start()

    def submit(self, tasks: Sequence[Task], expect_more: bool = False) -> None:
        """The tasks arrive together, so that the same call on an idle engine runs the same steps.

        With `expect_more`, an idle engine may wait a moment, so that a burst of calls shares its first step.
        """
        self._post(partial(self._add, tasks, expect_more))

    def cancel(self, task: Task) -> None:
        self._inbox.put(partial(self._finish, task, "cancelled"))

    def warm_up(self, seconds: float) -> None:
        """On a queued device, a kernel that is compiled in the middle of a batch would stall every request in it."""
        steps = self._runner.rehearsals() if self._queued and not self._is_closed else []
        outcomes: SimpleQueue[Error | None] = SimpleQueue()
        deadline = time.monotonic() + seconds
        with progress("Warming up", len(steps)) as advance:
            for step in takewhile(lambda _: time.monotonic() < deadline, steps):
                self._post(partial(self._rehearse, *step, outcomes.put))
                if error := outcomes.get():
                    raise error
                advance(1)

    def stats(self) -> Stats:
        scheduler, pools = self._scheduler, self._cache.pools
        load = len(scheduler.running), len(scheduler.waiting)
        pages = sum(pool.available for pool in pools), sum(pool.size for pool in pools)
        tokens = self._prompt_tokens, self._cached_tokens, self._generated, self._drafted, self._accepted
        return Stats(*load, *pages, scheduler.preemptions, *tokens)

    def close(self) -> None:
        """Cancels all requests, and ends the thread after its current step."""
        with self._closing:
            self._is_closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, command: Callable[[], None]) -> None:
        with self._closing:
            if self._is_closed:
                raise Error("the model is closed")
            self._inbox.put(command)

    @torch.inference_mode()
    def _serve(self) -> None:
        if self._backend.device.index is not None:
            torch.accelerator.set_device_index(self._backend.device.index)  # each thread has its own
        scheduler = self._scheduler
        while True:
            is_busy = scheduler.running or scheduler.waiting or self._flight
            try:
                command = self._inbox.get(timeout=max(self._next_step - time.monotonic(), 0) if is_busy else None)
            except Empty:
                command = self._try_step
            if command is None:
                self._finish_all("cancelled")
                del self._runner  # frees the cache and the weights
                return
            command()

    def _try_step(self) -> None:
        try:
            self._step()
        except Exception as error:  # not one request's doing: a lost device, for one
            self._finish_all("error", _as_error(error))

    def _add(self, tasks: Sequence[Task], expect_more: bool) -> None:
        for task in tasks:
            self._scheduler.add(task)
            if task.wanted >= task.limit:
                self._finish(task, "length")
        waits = expect_more and not self._scheduler.running and self._scheduler.has_room
        self._next_step = time.monotonic() + self._patience if waits else 0

    def _rehearse(self, chunks: list[Chunk], draws: list[Draw], report: Callable[[Error | None], None]) -> None:
        try:
            self._land()
            self._runner.rehearse(chunks, draws)
            report(None)
        except Exception as error:
            report(_as_error(error))

    def _step(self) -> None:
        """On a queued device, launches the next step before it waits for the last, so that the device never idles."""
        if self._flight and self._draft():
            self._land()  # a draft has to start from the newest token
        chunks = self._scheduler.plan()
        if len(chunks) == 1 and chunks[0].end - chunks[0].start == chunks[0].rows == 1 and not self._flight:
            chunks = [self._scheduler.with_draft(chunks[0], self._draft())]
        launched = self._launch(chunks) if chunks else None
        self._land()
        self._flight = launched
        if launched:
            launched.ask_for_picks()
            if launched.holds_up_next:
                self._land()

    def _draft(self) -> tuple[int, ...]:
        """Only for a request that runs alone: a batch already makes use of a step's spare arithmetic."""
        running = self._scheduler.running
        if self._speculate and len(running) == 1 and isinstance(running[0], Request):
            return running[0].drafter.propose()
        return ()

    def _launch(self, chunks: list[Chunk]) -> Flight | None:
        while self._cache.copies:
            self._runner.state.copy(*self._cache.copies.pop(0))
        try:
            step, logits = self._runner.launch(chunks, self._draws(chunks))
        except Exception as error:
            self._blame_largest(chunks, _as_error(error))
            return None
        self._scheduler.advance(chunks)
        for chunk in chunks:
            chunk.job.unread += chunk.rows > 0
        return Flight(self._backend, step, logits, chunks, self._queued)

    def _draws(self, chunks: list[Chunk]) -> list[Draw]:
        """One for each row of logits, if the device is to pick tokens."""
        if not (self._queued and any(chunk.rows and isinstance(chunk.job, Request) for chunk in chunks)):
            return []
        return [
            job.sampler.draw_at(position + 1, self._vocabulary) if isinstance(job, Request) else GREEDY
            for job, _, end, rows, _ in chunks
            for position in range(end - rows, end)
        ]

    def _blame_largest(self, chunks: list[Chunk], error: Error) -> None:
        """A step that fails, for want of memory say, ends one request. The others start again from what is sound."""
        culprit = max(reversed(chunks), key=lambda chunk: chunk.end - chunk.start)
        for chunk in reversed(chunks):
            if chunk is not culprit:
                self._scheduler.preempt(chunk.job)
        self._finish(cast(Task, culprit.job), "error", error)

    def _land(self) -> None:
        """Waits for the step in flight, if any, and gives each task its results."""
        flight, self._flight = self._flight, None
        if not flight:
            return
        for row, chunk in flight.chunks.items():
            task = cast(Task, chunk.job)
            if not task.is_closed:
                task.unread -= 1
                try:
                    if isinstance(task, Request):
                        self._extend(task, flight, row)
                    else:
                        flight.give_logits(cast(Reading, task), row)
                except Exception as error:
                    self._finish(task, "error", _as_error(error))
                if task.finish_reason:
                    self._finish(task, task.finish_reason)

    def _extend(self, request: Request, flight: Flight, first_row: int) -> None:
        """Takes the token of each row whose guesses were all right. So a draft changes no token, only the speed."""
        chunk = flight.chunks[first_row]
        if len(request.tokens) == request.prompt_length:
            self._prompt_tokens += request.prompt_length
            self._cached_tokens += request.cached_tokens or 0
        for right in range(chunk.rows):
            self._generated += 1  # first, as the listener may ask
            flight.give_token(request, first_row, right)
            if request.finish_reason or chunk.draft[right : right + 1] != (request.tokens[-1],):
                break
        if chunk.draft:
            self._scheduler.settle_draft(chunk, right)
            request.drafter.report(len(chunk.draft), right)
            self._drafted += len(chunk.draft)
            self._accepted += right

    def _finish(self, task: Task, reason: FinishReason, error: Error | None = None) -> None:
        if not task.is_closed:
            self._scheduler.remove(task, spoilt=error is not None)
            task.close(reason, error)

    def _finish_all(self, reason: FinishReason, error: Error | None = None) -> None:
        self._flight = None
        for task in [*self._scheduler.running, *self._scheduler.waiting]:
            self._finish(cast(Task, task), reason, error)


def _as_error(cause: Exception) -> Error:
    if isinstance(cause, Error):
        return cause
    detail = str(cause).strip().partition("\n")[0]
    # PyTorch's CPU allocator raises a plain RuntimeError.
    if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in detail:
        error: Error = ResourceError(f"out of memory: {detail}")
    else:
        error = Error(f"{type(cause).__name__}: {detail}")
    traceback.clear_frames(cause.__traceback__)  # they hold the failed step's tensors
    error.__cause__ = cause
    return error
