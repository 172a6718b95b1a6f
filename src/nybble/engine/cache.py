"""Which job holds which pages and state slots, and which prefixes can be reused."""

from collections.abc import Sequence

from nybble.backends.records import PAGE
from nybble.engine.job import Job
from nybble.engine.pool import SPARE, Pool


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _first_page(position: int, window: int | None) -> int:
    """The earliest page that a token at this position reads."""
    return 0 if window is None else max(0, position - window + 1) // PAGE


class Cache:
    """One pool of pages for each kind of attention and, for a recurrent model, one of slots.

    The device runs steps in order, so a page may change hands while a step that uses it is still queued.
    """

    def __init__(self, windows: Sequence[int | None], pages: Sequence[int], slots: int, reuse: bool) -> None:
        self.pools = [Pool(count) for count in pages]
        self.slots = Pool(slots)
        self.copies: list[tuple[int, int]] = []  # (source, target) slots, to copy before the next step
        self._kinds = list(zip(self.pools, windows, strict=True))
        self._is_recurrent = slots > 0
        self._reuse = reuse

    def admit(self, job: Job, count: int) -> bool:
        """Gives a job its longest cached prefix, and room for `count` more positions. False if that does not fit."""
        paged, pages = self._longest_prefix(job)
        job.computed, job.published = pages * PAGE, pages
        for pool, window in self._kinds:
            first = _first_page(job.computed, window)
            job.tables.append([SPARE] * first + [pool.share(job.key(page)) for page in range(first, pages)])
        end = min(job.computed + count, len(job.tokens))
        if not (self.reserve(job, end) and self._take_slot(job)):
            self.release(job)
            return False
        if self._is_recurrent and self._reuse:
            # Later prompts are likely to branch where this one left an earlier one, or near its end.
            branches = {paged * PAGE, (job.prompt_length - 1) // PAGE * PAGE}
            job.checkpoints = sorted(position for position in branches if position > job.computed)
        return True

    def follows(self, job: Job, other: Job) -> bool:
        """Whether `other` is about to compute a page that `job` could then reuse."""
        page = other.computed // PAGE
        in_both = self._reuse and page < min(job.wanted, other.prompt_length - 1) // PAGE
        return in_both and job.key(page) == other.key(page)

    def reserve(self, job: Job, end: int) -> bool:
        """Makes room for the positions before `end`, and gives back the pages that have left their window."""
        for (pool, window), table in zip(self._kinds, job.tables, strict=True):
            page = _first_page(job.computed, window) - 1
            while page >= 0 and table[page] != SPARE:
                pool.release(table[page])
                table[page] = SPARE
                page -= 1
            # Taking a whole prompt's pages at once keeps it from being preempted half way.
            missing = pages_for(end if window else max(end, len(job.tokens))) - len(table)
            if missing > 0:
                if missing > pool.available:
                    return False
                table += [pool.take() for _ in range(missing)]
        return True

    def publish(self, job: Job) -> None:
        """Offers the pages that a job has filled, and its recurrent state if that is at a checkpoint."""
        while self._reuse and job.published < min(job.computed, len(job.tokens)) // PAGE:
            for pool, table in zip(self.pools, job.tables, strict=True):
                if table[job.published] != SPARE:
                    pool.publish(table[job.published], job.key(job.published))
            job.published += 1
        if job.checkpoints and job.checkpoints[0] == job.computed:
            key = job.key(job.checkpoints.pop(0) // PAGE - 1)
            if key not in self.slots and self.slots.available:
                slot = self._copy_of(job.slot)
                self.slots.publish(slot, key)
                self.slots.release(slot)

    def prepare_draft(self, job: Job, end: int) -> bool:
        """Makes room for guesses before `end`, and a way back from them. False if that does not fit."""
        if not self.reserve(job, end) or (self._is_recurrent and not self.slots.available):
            return False
        if self._is_recurrent:
            job.undo_slot = self._copy_of(job.slot)
        return True

    def settle_draft(self, job: Job, start: int, end: int) -> None:
        """Ends a step from `start` with a draft, of which the positions before `end` were right."""
        if self._is_recurrent:
            if end < job.computed:  # a state cannot be cut short, so the right guesses are run again
                job.slot, job.undo_slot, end = job.undo_slot, job.slot, start
            self.slots.release(job.undo_slot)
            job.undo_slot = SPARE
        job.computed = end

    def release(self, job: Job, spoilt: bool = False) -> None:
        """Takes back all that a job holds. If it is `spoilt`, its pages are not offered again."""
        # Last pages first, so that a prefix is evicted from its end.
        held = [(pool, page) for pool, table in zip(self.pools, job.tables, strict=False) for page in reversed(table)]
        for pool, item in [*held, (self.slots, job.slot), (self.slots, job.undo_slot)]:
            if item != SPARE:
                if spoilt:
                    pool.forget(item)
                pool.release(item)
        job.tables, job.checkpoints, job.slot, job.undo_slot, job.computed = [], [], SPARE, SPARE, 0

    def _longest_prefix(self, job: Job) -> tuple[int, int]:
        """In pages: the longest prefix that attention could resume from, and the longest that all layers could."""
        paged = resumable = 0
        after_gap = [0] * len(self._kinds)  # for each kind, where its current run of cached pages starts
        for page in range(job.wanted // PAGE if self._reuse else 0):
            key, usable = job.key(page), True
            for kind, (pool, window) in enumerate(self._kinds):
                if key not in pool:
                    if window is None:
                        return paged, resumable
                    after_gap[kind] = page + 1
                usable &= after_gap[kind] <= _first_page((page + 1) * PAGE, window)
            if usable:
                paged = page + 1
                if not self._is_recurrent or key in self.slots:
                    resumable = paged
        return paged, resumable

    def _take_slot(self, job: Job) -> bool:
        if not self._is_recurrent:
            return True
        if not self.slots.available:
            return False
        if job.computed:
            checkpoint = self.slots.share(job.key(job.computed // PAGE - 1))
            self.slots.release(checkpoint)  # now the last to be evicted; if it is, the job simply takes it over
            job.slot = self._copy_of(checkpoint)
        else:
            job.slot = self.slots.take()
        return True

    def _copy_of(self, source: int) -> int:
        target = self.slots.take()
        if target != source:
            self.copies.append((source, target))
        return target
