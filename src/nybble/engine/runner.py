"""Launches the scheduler's chunks on the model, in steps of few enough shapes that most are replays."""

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from itertools import accumulate

import torch
from torch import Tensor

from nybble.backends.records import PAGE, CacheType, Draw
from nybble.engine.cache import pages_for
from nybble.engine.job import Chunk, Job
from nybble.engine.pool import SPARE
from nybble.engine.sampler import GREEDY, picking_for
from nybble.engine.sizing import Pace, Sizes
from nybble.engine.step import Resident, Shape, Step, allocate_buffer
from nybble.models import Model

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96)  # then whole pages, so that padding fits in the spare one
_RECORDED_ROWS = 16  # for one sequence: a recording keeps its logits
_KEPT_STEPS = 128
_LONG = 1024  # longer steps need no other kernels
_COMPANY, _COLUMNS = 64, 256  # a padded step has room for this many sequences and pages, at next to no cost


class Runner:
    def __init__(self, model: Model, kv_type: CacheType, sizes: Sizes, pace: Pace, banned: Sequence[int]) -> None:
        self._pace, self._sizes = pace, sizes
        self.state = model.allocate([pages + 1 for pages in sizes.pages], sizes.slots + 1, kv_type)
        tokens, sequences = _bucket(pace.chunk), _bucket(sizes.sequences) + 1
        buffer = allocate_buffer(model, Shape(tokens, sequences, tokens, _columns(sizes.context), tokens, False, None))
        logits = buffer.new_empty(self._company(1) * pace.queued, model.vocabulary_size, dtype=torch.float32)
        self._new_step = partial(Step, Resident(model, self.state, buffer, buffer.new_tensor(banned).long(), logits))
        # Recording costs a CPU next to nothing. A GPU's graph is not worth making for a shape that comes only once.
        recorded_at = 2 if pace.queued or not buffer.is_cpu else 1
        self._kept_step = lru_cache(_KEPT_STEPS)(partial(self._new_step, recorded_at=recorded_at))
        self._last_rows: dict[Job, int] = {}
        self._compiled: set[Hashable] = set()

    def launch(self, chunks: list[Chunk], draws: Sequence[Draw]) -> tuple[Step, Tensor]:
        """Returns the step and the chunks' rows of logits, which both last until the next launch.

        The device picks tokens if there are `draws`, one for each row.
        """
        step = self._step_for(chunks, draws)
        step.fill(chunks, draws, self._last_rows)
        if (kind := _kind(step.shape)) not in self._compiled:
            step.compile()
            self._compiled.add(kind)
        logits = step.launch()
        if draws:
            ends = accumulate(chunk.rows for chunk in chunks)
            self._last_rows = {chunk.job: end - 1 for chunk, end in zip(chunks, ends, strict=True)}
        return step, logits

    def rehearsals(self) -> list[tuple[list[Chunk], list[Draw]]]:
        """The common steps, in the spare page. Long prompts come before short ones, which then reuse their memory."""
        longest = min(self._sizes.context, self._pace.chunk, self._pace.recorded)
        job = Job([0] * longest, longest, 0)
        job.tables = [[SPARE] * pages_for(longest) for _ in self._sizes.pages]
        one, batches = Chunk(job, 0, 1, 1), _sizes_up_to(min(self._sizes.sequences, self._pace.chunk))
        steps = [[one] * size for size in batches]
        for size in reversed(_sizes_up_to(longest)):
            steps.append([Chunk(job, 0, size, 1)])
            if batches and size > 2:
                steps.append([one, Chunk(job, 0, size - 1, 1)])
        alone = [([one], [draw]) for draw in (GREEDY, Draw(1), Draw(1, top_k=1), Draw(1, top_p=0.5))]
        return alone + [(chunks, [GREEDY] * len(chunks)) for chunks in steps]

    def rehearse(self, chunks: list[Chunk], draws: Sequence[Draw]) -> None:
        self._step_for(chunks, draws).record()
        self.launch(chunks, draws)

    def _step_for(self, chunks: list[Chunk], draws: Sequence[Draw]) -> Step:
        lengths = [chunk.end - chunk.start for chunk in chunks]
        tokens, rows = sum(lengths), sum(chunk.rows for chunk in chunks)
        columns, picking = _columns(max(chunk.end for chunk in chunks)), picking_for(draws) if draws else None
        shape = Shape(tokens, len(chunks), max(lengths), columns, rows, rows < tokens, picking)
        if tokens > self._pace.recorded or rows > max(shape.sequences, _RECORDED_ROWS):
            return self._new_step(shape)
        if self._pace.queued:
            return self._kept_step(self._padded(shape))
        # Without padding, steps that mix prompts seldom have the same shape twice.
        return (self._kept_step if 1 in (shape.sequences, shape.longest) else self._new_step)(shape)

    def _padded(self, shape: Shape) -> Shape:
        """A new shape holds everyone up for tens of steps. So beyond a lone token, little but the size may matter."""
        if shape.tokens == 1:
            return shape
        tokens, rows = _bucket(shape.tokens), shape.rows
        if shape.longest == 1:
            sequences = tokens
        elif shape.sequences == 1:
            sequences = 2  # one for the padding
        else:  # a request joins a batch
            company = min(self._company(shape.sequences), tokens)
            sequences, rows = company + 1, rows and max(company, rows)
        longest, rows = 1 if shape.longest == 1 else tokens, rows if shape.gathers else tokens
        columns = max(shape.columns, min(_COLUMNS, _columns(self._sizes.context)))
        return Shape(tokens, sequences, longest, columns, rows, shape.gathers, "nucleus" if rows else None)

    def _company(self, sequences: int) -> int:
        return min(max(_power_of_four(sequences), _COMPANY), self._sizes.sequences)


def _bucket(count: int) -> int:
    return next((bucket for bucket in _BUCKETS if bucket >= count), pages_for(count) * PAGE)


def _kind(shape: Shape) -> Hashable:
    """Steps of one kind share nearly all their kernels."""
    tokens, rows = (_bucket(min(count, _LONG)) for count in (shape.tokens, shape.rows))
    return tokens, rows, shape.longest == 1, shape.picking


def _sizes_up_to(most: int) -> list[int]:
    """One for each bucket after the first."""
    return sorted({min(_bucket(size), most) for size in range(2, most + 1)})


def _columns(tokens: int) -> int:
    """Tables are only about as wide as they need be, which keeps the upload small and bounds attention's work."""
    return max(_power_of_four(pages_for(tokens)), 16)


def _power_of_four(at_least: int) -> int:
    return 1 << ((at_least - 1).bit_length() + 1) // 2 * 2
