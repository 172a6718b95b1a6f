"""Launches the scheduler's chunks on the model, in steps of few enough shapes that most are replays."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate

from torch import Tensor

from nybble.backends.records import PAGE, CacheType, Draw
from nybble.engine.cache import pages_for
from nybble.engine.job import Chunk, Job
from nybble.engine.sampler import picking_for
from nybble.engine.sizing import Pace, Sizes
from nybble.engine.step import Picks, Resident, Shape, Step, allocate_buffer
from nybble.models import Model

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96)  # then whole pages, so that padding fits in the spare one
_RECORDED_ROWS = 16  # for one sequence: a recording keeps its logits
_KEPT_STEPS = 64


class Runner:
    def __init__(self, model: Model, kv_type: CacheType, sizes: Sizes, pace: Pace, banned: Sequence[int]) -> None:
        self._pace = pace
        self.state = model.allocate([pages + 1 for pages in sizes.pages], sizes.slots + 1, kv_type)
        tokens, sequences = _bucket(pace.chunk), _bucket(sizes.sequences) + 1
        buffer = allocate_buffer(model, Shape(tokens, sequences, tokens, _columns(sizes.context), tokens, None))
        self._new_step = partial(Step, Resident(model, self.state, buffer, buffer.new_tensor(banned).long()))
        self._kept_step = lru_cache(_KEPT_STEPS)(self._new_step)
        self._last_rows: dict[Job, int] = {}

    def launch(self, chunks: list[Chunk], draws: Sequence[Draw]) -> tuple[Tensor, Callable[[], Picks] | None]:
        """Returns the chunks' rows of logits, which last until the next launch, and a way to wait for the picks.

        The device picks tokens if there are `draws`, one for each row.
        """
        step = self._step_for(chunks, draws)
        logits = step.launch(chunks, draws, self._last_rows)
        if not draws:
            return logits, None
        ends = accumulate(chunk.rows for chunk in chunks)
        self._last_rows = {chunk.job: end - 1 for chunk, end in zip(chunks, ends, strict=True)}
        return logits, step.download_picks()

    def _step_for(self, chunks: list[Chunk], draws: Sequence[Draw]) -> Step:
        lengths = [chunk.end - chunk.start for chunk in chunks]
        tokens, sequences, longest, rows = sum(lengths), len(chunks), max(lengths), sum(c.rows for c in chunks)
        # The other steps mix prompts, and seldom have the same shape twice.
        recurs = tokens <= self._pace.recorded and (longest == 1 or (sequences == 1 and rows <= _RECORDED_ROWS))
        if recurs and self._pace.queued:
            padded = _bucket(tokens)
            sequences, longest = (padded, 1) if longest == 1 else (1 + (padded > tokens), padded)
            tokens, rows = padded, padded if rows == tokens else rows
        columns = _columns(max(chunk.end for chunk in chunks))
        shape = Shape(tokens, sequences, longest, columns, rows, picking_for(draws) if draws else None)
        return self._kept_step(shape) if recurs else self._new_step(shape)


def _bucket(count: int) -> int:
    return next((bucket for bucket in _BUCKETS if bucket >= count), pages_for(count) * PAGE)


def _columns(tokens: int) -> int:
    """Tables are only about as wide as they need be, which keeps the upload small and bounds attention's work."""
    columns = 16
    while columns * PAGE < tokens:
        columns *= 4
    return columns
