"""Decides what each step holds: first come, first served, and the newest gives way when the cache is full."""

from collections import OrderedDict

from nybble.engine.cache import Cache
from nybble.engine.job import Chunk, Job

_MOST_ROWS = 256  # of logits for one job in a step: a row can be 1 MB


class Scheduler:
    def __init__(self, cache: Cache, chunk: int, max_sequences: int) -> None:
        self.cache = cache
        self.running: list[Job] = []
        self.waiting: OrderedDict[Job, None] = OrderedDict()  # a queue that a job can leave from anywhere
        self.preemptions = 0
        self._chunk = chunk
        self._max_sequences = max_sequences

    @property
    def has_room(self) -> bool:
        """Whether the next step could take another job, besides all that are here."""
        has_seat = len(self.running) + len(self.waiting) < self._max_sequences
        return has_seat and sum(job.backlog for job in [*self.running, *self.waiting]) < self._chunk

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def plan(self) -> list[Chunk]:
        """The next step, with room reserved for it. Call `advance` once it is launched."""
        chunks: list[Chunk] = []
        budget, preemptions = self._chunk, self.preemptions
        for job in self.running:  # preemption shortens the list from its end
            if budget and job.backlog:
                chunk = _next_chunk(job, budget)
                if self._make_room(chunk):
                    chunks.append(chunk)
                    budget -= chunk.end - chunk.start
        while self.waiting and budget and self.preemptions == preemptions and self._admit_next(budget):
            chunks.append(chunk := _next_chunk(self.running[-1], budget))
            budget -= chunk.end - chunk.start
        return chunks

    def with_draft(self, chunk: Chunk, draft: tuple[int, ...]) -> Chunk:
        """A one-token chunk with as much of the draft as fits."""
        draft = draft[: min(chunk.job.limit - chunk.end, self._chunk - 1)]
        if not (draft and self.cache.prepare_draft(chunk.job, chunk.end + len(draft))):
            return chunk
        return Chunk(chunk.job, chunk.start, chunk.end + len(draft), 1 + len(draft), draft)

    def advance(self, chunks: list[Chunk]) -> None:
        for job, _, end, rows, draft in chunks:
            job.computed = end
            if rows:
                job.wanted = end
            if not draft:
                self.cache.publish(job)

    def settle_draft(self, chunk: Chunk, accepted: int) -> None:
        chunk.job.wanted = end = chunk.start + 1 + accepted
        self.cache.settle_draft(chunk.job, chunk.start, end)
        self.cache.publish(chunk.job)

    def preempt(self, job: Job) -> None:
        """Sends a running job back to the head of the queue. It will compute again whatever is evicted meanwhile."""
        self.remove(job)
        self.add(job)
        self.waiting.move_to_end(job, last=False)
        self.preemptions += 1

    def remove(self, job: Job, spoilt: bool = False) -> None:
        if job in self.waiting:
            del self.waiting[job]
        else:
            self.running.remove(job)
        if not spoilt:
            self.cache.publish(job, leaving=True)
        self.cache.release(job, spoilt)

    def _make_room(self, chunk: Chunk) -> bool:
        while not self.cache.reserve(chunk.job, chunk.end):
            self.preempt(newest := self.running[-1])
            if newest is chunk.job:
                return False
        return True

    def _admit_next(self, budget: int) -> bool:
        job = next(iter(self.waiting))
        if len(self.running) >= self._max_sequences or any(self.cache.follows(job, other) for other in self.running):
            return False
        if not self.cache.admit(job, budget):
            return False
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        del self.waiting[job]
        self.running.append(job)
        return True


def _next_chunk(job: Job, budget: int) -> Chunk:
    end = min(job.computed + min(job.backlog, budget), job.wanted + _MOST_ROWS)
    if job.checkpoints:
        end = min(end, job.checkpoints[0])
    return Chunk(job, job.computed, end, max(0, end - job.wanted))
