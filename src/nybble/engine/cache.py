"""Which job holds which pages and state slots."""

from collections.abc import Sequence

from nybble.backends.records import PAGE
from nybble.engine.job import Job
from nybble.engine.pool import SPARE, Pool
from nybble.engine.prefixes import Prefixes, first_page


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Cache:
    """One pool of pages for each kind of attention and, for a recurrent model, one of slots.

    The device runs steps in order, so a page may change hands while a step that uses it is still queued.
    """

    def __init__(self, windows: Sequence[int | None], pages: Sequence[int], slots: int, reuse: bool) -> None:
        self.pools = [Pool(count) for count in pages]
        self.slots = Pool(slots)
        # (pool, source, target), to copy before the next step. The slots are the last pool.
        self.copies: list[tuple[int, int, int]] = []
        self._kinds = list(zip(self.pools, windows, strict=True))
        self._is_recurrent = slots > 0
        self._prefixes = Prefixes(self._kinds, self.slots)
        self._reuse = reuse

    def admit(self, job: Job, count: int) -> bool:
        """Gives a job its longest cached prefix, and room for `count` more positions. False if that does not fit."""
        paged, pages = self._prefixes.whole_pages(job)
        copied, sources = self._prefixes.start_of(job, pages)
        job.computed, job.published = pages * PAGE + copied, pages
        for pool, window in self._kinds:
            first = first_page(job.computed, window)
            job.tables.append([SPARE] * first + [pool.share(job.key(page)) for page in range(first, pages)])
        end = min(job.computed + count, len(job.tokens))
        if not (self.reserve(job, end) and self._take_slot(job)):
            self.release(job)
            return False
        # A source that has just been evicted is still intact, since only a step writes to it.
        self.copies += [(kind, source, job.tables[kind][pages]) for kind, source in enumerate(sources)]
        if self._is_recurrent and self._reuse:
            # Later prompts are likely to branch where this one left an earlier one, or near its end.
            branches = {paged * PAGE, (job.prompt_length - 1) // PAGE * PAGE}
            job.checkpoints = sorted(position for position in branches if position > job.computed)
        return True

    def follows(self, job: Job, other: Job) -> bool:
        """Whether a job had better wait for what another is about to compute."""
        return self._reuse and self._prefixes.follows(job, other)

    def reserve(self, job: Job, end: int) -> bool:
        """Makes room for the positions before `end`, and gives back the pages that have left their window."""
        for (pool, window), table in zip(self._kinds, job.tables, strict=True):
            page = first_page(job.computed, window) - 1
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

    def publish(self, job: Job, leaving: bool = False) -> None:
        """Offers what a job has computed, and its recurrent state if that is at a checkpoint."""
        if self._reuse:
            self._prefixes.publish(job, unfinished=leaving or job.computed <= job.prompt_length)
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
        self.copies.append((len(self.pools), source, target))
        return target
