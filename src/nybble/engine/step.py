"""One shape of step: where its inputs lie, how they are filled, and what runs on them.

All inputs lie in one int32 buffer on the device, so a step needs one upload. The buffer starts with the last step's
picks. Tokens are gathered from it by address, so a step can be launched before the host has seen them.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nybble.backends.records import Batch, Draw, Picking
from nybble.engine.job import Chunk, Job
from nybble.engine.pool import SPARE
from nybble.engine.sampler import GREEDY, Scores
from nybble.models import Model, State

_ALIGNMENT = 4  # in words: kernels are specialised on whether a pointer is a multiple of 16 bytes
_PICK_WORDS = 3  # an int64 token and a float32 peak; all the tokens come first


class Shape(NamedTuple):
    """All that a recording fixes. The counts include padding."""

    tokens: int
    sequences: int
    longest: int
    columns: int  # of the page tables
    rows: int  # of logits
    gathers: bool  # whether the rows are only some of the tokens
    picking: Picking | None  # how the device picks a token for each row, if it does


class Picks(NamedTuple):
    tokens: list[int]
    peaks: list[float]
    scores: Mapping[int, Scores]  # of the rows that report them


class Resident(NamedTuple):
    """What stays on the device from step to step."""

    model: Model
    state: State
    buffer: Tensor
    banned: Tensor  # int64 ids that are never picked
    logits: Tensor  # [rows, vocabulary]: shared by the recordings that gather several rows, which are many


def allocate_buffer(model: Model, largest: Shape) -> Tensor:
    words = _aligned(_PICK_WORDS * largest.rows) + _layout(largest, len(model.windows))[1]
    return torch.zeros(words, dtype=torch.int32, device=model.backend.device)


class Step:
    def __init__(self, resident: Resident, shape: Shape, recorded_at: int = 0) -> None:
        """`recorded_at` is the use that records the step, counted from 1."""
        model, buffer = resident.model, resident.buffer
        self._model, self._backend, self.shape = model, model.backend, shape
        fields, words = _layout(shape, len(model.windows))
        self._host = np.zeros(words, np.int32)
        self._device = buffer[-words:]
        self._tokens_at = len(buffer) - words + fields["tokens"].start
        self._fields = {name: self._host[span] for name, span in fields.items()}
        self._tables = [self._fields[f"pages {kind}"].reshape(-1, shape.columns) for kind in range(len(model.windows))]
        self._draws = self._fields["draws"].view(np.float32).reshape(-1, len(Draw._fields))
        self._picks = buffer[: _PICK_WORDS * shape.rows]
        self.picked = self._picks[: 2 * shape.rows].view(torch.int64)  # the next step takes its tokens from here
        inputs = {name: self._device[span] for name, span in fields.items()}
        self._pick = partial(_pick, resident, shape, inputs["draws"])
        self._last_logits: Callable[[], Tensor | None] = lambda: None
        self._recorded_pick: Callable[[], Tensor] | None = None
        # Not a method: with no cycle, a step and its recording are freed at once, and never during another recording.
        self._run: Callable[[], Tensor] = partial(_forward, resident, shape, inputs)
        self._uses, self._recorded_at = 0, recorded_at

    def fill(self, chunks: Sequence[Chunk], draws: Sequence[Draw], last_rows: Mapping[Job, int]) -> None:
        """`last_rows` says where each unread token lies among the last step's picks."""
        self._lay_out(chunks, last_rows)
        if self.shape.picking not in (None, "greedy"):
            self._draws[:] = [*draws, *[GREEDY] * (self.shape.rows - len(draws))]
        self._backend.upload(self._host, self._device)

    def compile(self) -> None:
        """After `fill`, as the step's plain PyTorch does run."""
        self._model.compile(self._run)

    def record(self) -> None:
        """At the next launch, unless that has been done."""
        self._recorded_at = min(self._recorded_at, self._uses + 1)

    def launch(self) -> Tensor:
        """Returns the logits."""
        self._uses += 1
        if self._uses == self._recorded_at:
            self._run = self._backend.recorded(self._run)
        return self._run()

    def pick_again(self, logits: Tensor) -> None:
        """From those of the last launch. A replay's are always the same tensor, and then this is replayed too."""
        if logits is self._last_logits():
            self._recorded_pick = self._recorded_pick or self._backend.recorded(partial(self._pick, logits))
            self._recorded_pick()
        else:
            self._last_logits, self._recorded_pick = weakref.ref(logits), None
            self._pick(logits)

    def download_picks(self) -> Callable[[], Picks]:
        download, split = self._backend.download(self._picks), 2 * self.shape.rows

        def wait() -> Picks:
            words = download().numpy()
            return Picks(words[:split:2].tolist(), words[split:].view(np.float32).tolist(), {})

        return wait

    def _lay_out(self, chunks: Sequence[Chunk], last_rows: Mapping[Job, int]) -> None:
        shape, fields = self.shape, self._fields
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        rows: list[int] = []
        starts, slots = [0], [SPARE] * shape.sequences
        addresses = list(range(self._tokens_at, self._tokens_at + shape.tokens))
        for owner, (job, start, end, row_count, draft) in enumerate(chunks):
            tokens += job.tokens[start:end]
            tokens += draft
            if end > len(job.tokens) + len(draft):
                addresses[len(tokens)] = 2 * last_rows[job]
                tokens.append(0)
            positions += range(start, end)
            owners += [owner] * (end - start)
            rows += range(len(tokens) - row_count, len(tokens))
            starts.append(len(tokens))
            slots[owner] = job.slot
            for table, pages in zip(self._tables, job.tables, strict=True):
                table[owner, : len(pages)] = pages[: shape.columns]
        # Padding lies in the spare page: one-token sequences in a decode step, or else one, and then empty ones.
        for owner in range(len(chunks), shape.sequences):
            length = 1 if shape.longest == 1 else shape.tokens - len(tokens)
            tokens += [0] * length
            positions += range(length)
            owners += [owner] * length
            starts.append(len(tokens))
        if len(chunks) < shape.sequences:
            for table in self._tables:
                table[len(chunks) :] = SPARE
        fields["tokens"][:], fields["addresses"][:], fields["positions"][:] = tokens, addresses, positions
        fields["owners"][:], fields["starts"][:], fields["slots"][:] = owners, starts, slots
        fields["rows"][: len(rows)] = rows


def _forward(resident: Resident, shape: Shape, inputs: Mapping[str, Tensor]) -> Tensor:
    model, state, buffer, *_ = resident
    apply = model.backend.apply
    tokens = apply(_gather, buffer, inputs["addresses"]) if shape.picking else inputs["tokens"]
    tables = (inputs[f"pages {kind}"].view(-1, shape.columns) for kind in range(len(model.windows)))
    places = inputs["positions"], inputs["owners"], inputs["starts"]
    hidden = model.hidden(tokens, [Batch(*places, pages, inputs["slots"], shape.longest) for pages in tables], state)
    if not shape.rows:
        return hidden
    logits = model.logits(apply(_gather, hidden, inputs["rows"]) if shape.gathers else hidden)
    if shape.picking:
        _pick(resident, shape, inputs["draws"], logits)
    if shape.gathers and 1 < shape.rows <= len(resident.logits):
        return apply(resident.logits[: shape.rows].copy_, logits)
    return logits


def _pick(resident: Resident, shape: Shape, draws: Tensor, logits: Tensor) -> Tensor:
    return resident.model.backend.apply(partial(_write_picks, resident, shape), draws, logits)


def _write_picks(resident: Resident, shape: Shape, draws: Tensor, logits: Tensor) -> Tensor:
    assert shape.picking
    tokens, peaks = torch.split(resident.buffer[: _PICK_WORDS * shape.rows], 2 * shape.rows)
    if len(resident.banned):
        logits = logits.index_fill(1, resident.banned, -torch.inf)
    draws = draws.view(torch.float32).view(shape.rows, -1)
    resident.model.backend.pick(logits, draws, peaks.view(torch.float32), tokens.view(torch.int64), shape.picking)
    return tokens


def _gather(source: Tensor, indices: Tensor) -> Tensor:
    return source.index_select(0, indices)


def _layout(shape: Shape, kinds: int) -> tuple[dict[str, slice], int]:
    """Each input's place, and the words that they take in all."""
    sizes = dict.fromkeys(("tokens", "addresses", "positions", "owners"), shape.tokens)
    sizes |= {"starts": shape.sequences + 1, "slots": shape.sequences}
    sizes |= {"rows": shape.rows, "draws": shape.rows * len(Draw._fields)}
    sizes |= {f"pages {kind}": shape.sequences * shape.columns for kind in range(kinds)}
    *starts, words = accumulate(map(_aligned, sizes.values()), initial=0)
    return {name: slice(start, start + sizes[name]) for name, start in zip(sizes, starts, strict=True)}, words


def _aligned(words: int) -> int:
    return words + -words % _ALIGNMENT
