"""A sequence of tokens on its way through the engine."""

from array import array
from hashlib import blake2b
from typing import NamedTuple

from nybble.backends.records import PAGE
from nybble.engine.pool import SPARE


class Job:
    """All that the scheduler knows of a request."""

    def __init__(self, tokens: list[int], limit: int, wanted: int) -> None:
        self.tokens = tokens
        self.prompt_length = len(tokens)
        self.limit = limit  # no position from here on is run
        self.wanted = wanted  # the first position whose logits are still needed
        self.unread = 0  # tokens that the device has picked and the host has not read
        self.computed = 0  # positions in the cache, or on their way there
        self.cached_tokens: int | None = None  # positions found in the cache at first admission

        self.tables: list[list[int]] = []  # for each kind of attention, the page of each PAGE positions
        self.published = 0  # pages offered for reuse
        self.slot = SPARE
        self.undo_slot = SPARE  # the recurrent state from before a draft
        self.checkpoints: list[int] = []  # rising positions at which to save the recurrent state
        self._keys: list[bytes] = []

    @property
    def backlog(self) -> int:
        """Positions that could be run now."""
        return min(len(self.tokens) + self.unread, self.limit) - self.computed

    def key(self, page: int, length: int = PAGE) -> bytes:
        """Names the tokens up to `length` into a page."""
        while len(self._keys) < page + (length == PAGE):
            self._keys.append(self._hash(len(self._keys), PAGE))
        return self._keys[page] if length == PAGE else self._hash(page, length)

    def _hash(self, page: int, length: int) -> bytes:
        before = self._keys[page - 1] if page else b""
        return blake2b(before + array("i", self.tokens[page * PAGE : page * PAGE + length]).tobytes()).digest()


class Chunk(NamedTuple):
    """A job's part in one step: positions [start, end), of which the last `rows` need logits."""

    job: Job
    start: int
    end: int
    rows: int
    draft: tuple[int, ...] = ()  # guesses for the last positions
