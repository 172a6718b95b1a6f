"""Finds pages again by the tokens that they hold: whole pages to share, and the start of one more to copy."""

from collections import OrderedDict
from collections.abc import Sequence

from nybble.backends.records import PAGE
from nybble.engine.job import Job
from nybble.engine.pool import SPARE, Pool
from nybble.text.tokenizer import shared_length

_STEM = 16  # tokens that a page must start with to be copied: fewer cost about as much to compute


def first_page(position: int, window: int | None) -> int:
    """The earliest page that a token at this position reads."""
    return 0 if window is None else max(0, position - window + 1) // PAGE


class Prefixes:
    """A full page's key names all its tokens. An unfinished page's names its stem, and only the latest keeps that."""

    def __init__(self, kinds: Sequence[tuple[Pool, int | None]], slots: Pool) -> None:
        self._kinds, self._slots = kinds, slots
        self._is_recurrent = slots.size > 0  # then a job resumes only from a checkpoint, between pages
        self._latest: OrderedDict[bytes, tuple[bytes, list[int]]] = OrderedDict()  # by stem: a page's key and tokens

    def publish(self, job: Job, unfinished: bool) -> None:
        """Offers the pages that a job has filled, and if asked, the next one as far as it goes."""
        while job.published < min(job.computed, len(job.tokens)) // PAGE:
            self._offer(job, job.published)
            job.published += 1
        if unfinished and not self._is_recurrent:
            self._offer(job, job.published)

    def whole_pages(self, job: Job) -> tuple[int, int]:
        """The longest prefix that attention could resume from, and the longest that all layers could."""
        paged = resumable = 0
        after_gap = [0] * len(self._kinds)  # for each kind, where its current run of cached pages starts
        for page in range(job.wanted // PAGE):
            key, usable = job.key(page), True
            for kind, (pool, window) in enumerate(self._kinds):
                if key not in pool:
                    if window is None:
                        return paged, resumable
                    after_gap[kind] = page + 1
                usable &= after_gap[kind] <= first_page((page + 1) * PAGE, window)
            if usable:
                paged = page + 1
                if not self._is_recurrent or key in self._slots:
                    resumable = paged
        return paged, resumable

    def start_of(self, job: Job, page: int) -> tuple[int, list[int]]:
        """How many of this page's tokens are in the cache, and the page of each pool that holds them."""
        needed = job.tokens[page * PAGE : min(job.wanted, (page + 1) * PAGE - 1)]
        if self._is_recurrent or len(needed) < _STEM:
            return 0, []
        key, tokens = self._latest.get(job.key(page, _STEM), (b"", []))
        if not all(key in pool for pool, _ in self._kinds):
            return 0, []
        return shared_length(needed, tokens), [pool[key] for pool, _ in self._kinds]

    def follows(self, job: Job, other: Job) -> bool:
        """Whether `other` is about to compute tokens that `job` could then reuse."""
        page, done = divmod(other.computed, PAGE)
        length = PAGE if self._is_recurrent else min(done + _STEM, PAGE)
        in_both = page * PAGE + length <= min(job.wanted, other.prompt_length - 1)
        return in_both and job.key(page, length) == other.key(page, length)

    def _offer(self, job: Job, page: int) -> None:
        tokens = job.tokens[page * PAGE : min(job.computed, (page + 1) * PAGE)]
        if len(tokens) < _STEM:
            return
        stem = job.key(page, _STEM)
        key = job.key(page) if len(tokens) == PAGE else stem
        for (pool, _), table in zip(self._kinds, job.tables, strict=True):
            pool.withdraw(stem)
            if table[page] != SPARE:
                pool.publish(table[page], key)
        self._latest[stem] = key, tokens
        self._latest.move_to_end(stem)
        if len(self._latest) > sum(pool.size for pool, _ in self._kinds):
            self._latest.popitem(last=False)
