"""The scheduler against a device of plain lists, which checks what each position that a step reads holds."""

import random
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from nybble.backends.records import PAGE
from nybble.engine.cache import Cache
from nybble.engine.job import Job
from nybble.engine.pool import SPARE, Pool
from nybble.engine.scheduler import Scheduler


class Device:
    """A cache entry or a state is the hash of all tokens up to its position."""

    def __init__(self, cache, windows):
        self.cache, self.windows, self.entries, self.states = cache, windows, {}, {}

    def run(self, chunks):
        while self.cache.copies:
            pool, source, target = self.cache.copies.pop(0)
            if pool == len(self.windows):
                self.states[target] = self.states.get(source)
            else:
                self.entries |= {(pool, target, row): self.entries.get((pool, source, row)) for row in range(PAGE)}
        for job, start, end, _, draft in chunks:
            hashes = [0]
            for token in [*job.tokens, *draft][:end]:
                hashes.append(hash((hashes[-1], token)))
            for kind, (window, table) in enumerate(zip(self.windows, job.tables, strict=True)):
                for at in range(max(0, start - window + 1) if window else 0, end):
                    place = kind, table[at // PAGE], at % PAGE
                    assert place[1] != SPARE
                    if at >= start:
                        self.entries[place] = hashes[at + 1]
                    assert self.entries[place] == hashes[at + 1]
            if self.cache.slots.size:
                assert job.slot != SPARE
                assert not start or self.states[job.slot] == hashes[start]
                self.states[job.slot] = hashes[end]


@settings(max_examples=120)
@given(
    windows=st.sampled_from([(None,), (None, 24), (None, 130), (64,)]),
    slots=st.sampled_from([0, 0, 2, 6]),
    chunk=st.sampled_from([17, 64, 200]),
    pages=st.integers(5, 14),
    seed=st.integers(0, 10**6),
)
def test_any_traffic_reads_the_right_entries_and_returns_every_page(windows, slots, chunk, pages, seed):
    rng = random.Random(seed)
    cache = Cache(windows, [pages] * len(windows), slots, reuse=True)
    scheduler, device = Scheduler(cache, chunk, 4), Device(cache, windows)
    histories, arrivals = [[0] * 200], 10
    while arrivals or scheduler.running or scheduler.waiting:
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            prompt = rng.choice(histories)[: rng.choice([1, 20, 60, 64, 90, 127, 190, 250])] + [1] * rng.randrange(3)
            scheduler.add(Job(prompt, len(prompt) + rng.randrange(12), len(prompt) - 1))
        if scheduler.running and rng.random() < 0.03:
            scheduler.remove(rng.choice(scheduler.running))
        chunks = scheduler.plan()
        assert chunks or not (scheduler.running or scheduler.waiting)
        assert sum(part.end - part.start for part in chunks) <= chunk
        if len(chunks) == 1 and chunks[0].end - chunks[0].start == chunks[0].rows == 1:
            chunks = [scheduler.with_draft(chunks[0], (0,) * rng.randrange(8))]
        device.run(chunks)
        scheduler.advance(chunks)
        for part in filter(lambda part: part.rows, chunks):
            accepted = rng.randint(0, len(part.draft))
            part.job.tokens += [*part.draft[:accepted], 1]
            if part.draft:
                scheduler.settle_draft(part, accepted)
            if len(part.job.tokens) > part.job.limit:
                histories.append(part.job.tokens)
                scheduler.remove(part.job)
    assert [pool.available for pool in (*cache.pools, cache.slots)] == [pages] * len(windows) + [slots]


def test_a_sliding_layer_holds_only_its_window():
    cache = Cache((None, 100), [100, 4], 0, reuse=True)
    scheduler, job = Scheduler(cache, PAGE, 1), Job([1] * 6000, 6000, 5999)
    scheduler.add(job)
    while job.backlog:
        scheduler.advance(chunks := scheduler.plan())
        assert chunks
    assert scheduler.preemptions == 0


def test_generating_goes_on_while_a_long_prompt_is_read():
    scheduler = Scheduler(Cache((None,), [50], 0, reuse=False), 100, 4)
    short, long = Job([1], 9, 0), Job([2] * 1000, 1000, 999)
    scheduler.add(short)
    scheduler.add(long)
    scheduler.advance(scheduler.plan())
    short.tokens.append(3)
    assert [chunk[:4] for chunk in scheduler.plan()] == [(short, 1, 2, 1), (long, 99, 198, 0)]


def test_a_long_queue_is_joined_and_left_in_linear_time():
    scheduler, started = Scheduler(Cache((None,), [4], 0, reuse=True), 100, 4), time.thread_time()
    jobs = [Job([1], 9, 0) for _ in range(40_000)]
    for count, job in enumerate(jobs, 1):
        scheduler.add(job)
        assert scheduler.has_room == (count < 4)
    for job in reversed(jobs[1:]):
        scheduler.remove(job)
    assert [chunk.job for chunk in scheduler.plan()] == jobs[:1]
    assert time.thread_time() - started < 4


def test_a_pool_evicts_the_longest_unused_last_of_all():
    pool = Pool(3)
    for item, key in [(pool.take(), b"old"), (pool.take(), b"new")]:
        pool.publish(item, key)
        pool.release(item)
    pool.take()
    assert b"old" in pool
    pool.take()
    assert (b"old" in pool, b"new" in pool) == (False, True)
