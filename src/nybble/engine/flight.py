"""A step that has been launched, and how each task gets its results from it."""

__lazy_modules__ = ["nybble.engine.grammar"]

from collections.abc import Callable, Mapping
from functools import cache
from typing import cast

from torch import Tensor

from nybble.backends import Backend
from nybble.engine.edits import Edits
from nybble.engine.grammar import Constraint
from nybble.engine.job import Chunk
from nybble.engine.request import Reading, Request
from nybble.engine.revision import revised_picks
from nybble.engine.step import Picks, Step

_WORTH_THREADS = 24  # constraints: waking the threads costs as much as a dozen masks


class Flight:
    """A queued device picks the requests' tokens. All other logits are read on the host."""

    def __init__(self, backend: Backend, step: Step, logits: Tensor, chunks: list[Chunk], queued: bool) -> None:
        self._backend, self._step, self._logits = backend, step, logits
        self.chunks: dict[int, Chunk] = {}  # those that have rows of logits, by the first of them
        self._downloads: dict[int, Callable[[], Tensor]] = {}
        self._picks: Callable[[], Picks]
        self._errors: dict[int, Exception] = {}  # by row, to raise when its turn comes
        row = 0
        for chunk in filter(lambda chunk: chunk.rows, chunks):
            self.chunks[row] = chunk
            if not (queued and isinstance(chunk.job, Request)):
                self._downloads[row] = self._download(logits[row : row + chunk.rows], queued)
            row += chunk.rows
        self.holds_up_next = not queued or bool(self._downloads or chunks[0].draft)

    def ask_for_picks(self) -> None:
        """After the last step's tokens have been read, and before the next is launched."""
        if rows := self.chunks.keys() - self._downloads:
            self._revise({row: cast(Request, self.chunks[row].job) for row in rows})

    def give_logits(self, reading: Reading, first_row: int) -> None:
        reading.take(self._downloads[first_row]())

    def give_token(self, request: Request, first_row: int, guesses: int) -> None:
        """The one that follows so many right guesses."""
        if first_row in self._downloads:
            request.append_from(self._downloads[first_row]()[guesses].numpy())
            return
        row, sampler = first_row + guesses, request.sampler
        if guesses and (sampler.edits_logits or sampler.options.logprobs is not None):
            self._revise({row: request})
        if row in self._errors:
            raise self._errors.pop(row)
        picks = self._picks()
        sampler.accept(picks.tokens[row], picks.peaks[row])
        request.append(picks.tokens[row], *picks.scores.get(row, ()))

    def _download(self, logits: Tensor, queued: bool) -> Callable[[], Tensor]:
        """Without a queue, those on the host are used before the next step overwrites them."""
        return self._backend.download(logits) if queued or not logits.is_cpu else lambda: logits

    def _revise(self, requests: Mapping[int, Request]) -> None:
        """A failure here is only for the requests that asked for more than a draw."""
        edited = {row: each for row, each in requests.items() if each.sampler.edits_logits and not each.is_closed}
        scored = {row: top for row, each in requests.items() if (top := each.sampler.options.logprobs) is not None}
        try:
            self._picks = cache(revised_picks(self._backend, self._step, self._logits, self._edits(edited), scored))
        except Exception as error:
            self._errors = dict.fromkeys(edited.keys() | scored, error) | self._errors
            self._picks = cache(self._step.download_picks())

    def _edits(self, requests: Mapping[int, Request]) -> dict[int, Edits]:
        """A grammar that fails leaves its error instead."""
        constraints = [each.sampler.constraint for each in requests.values() if each.sampler.constraint]
        if len(constraints) >= _WORTH_THREADS:
            Constraint.look_ahead(constraints)
        edits = {}
        for row, request in requests.items():
            try:
                edits[row] = request.sampler.edits(request.tokens)
            except Exception as error:
                self._errors[row] = error
        return edits
