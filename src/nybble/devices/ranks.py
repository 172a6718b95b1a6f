"""Tensor parallelism. Rank 0 leads: it has the engine, and announces each step. The others follow with their parts."""

import hashlib
import os
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from nybble import backends, gguf, models
from nybble.backends import Backend
from nybble.backends.records import Batch, CacheType
from nybble.devices.batches import flattened, rebuilt
from nybble.devices.cuts import cut
from nybble.devices.group import Closed, Group
from nybble.devices.launch import Seat, leave_soon
from nybble.devices.options import Setup
from nybble.engine.sizing import pace_for
from nybble.errors import Error, InputError
from nybble.models import Holding, Model, State
from nybble.models.adapted import Delta
from nybble.models.plan import planned_bytes
from nybble.models.reader import Reader, room_for
from nybble.progress import progress

_KEPT_STEPS = 64
_ALIGNMENT = 4  # in words: kernels are specialised on whether a pointer is a multiple of 16 bytes
_PLAIN = backends.resolve("reference")


class _Order(IntEnum):
    """The first of five numbers that the leader announces."""

    STEP = 0  # tokens, sequences, columns of the page tables, and the longest sequence; the batches come next
    COPY = 1  # pool, source and target


def _message(order: _Order, *numbers: int) -> Tensor:
    return torch.tensor([order, *numbers, 0, 0, 0, 0][:5], device="cpu")


class _Report(NamedTuple):
    """What each rank tells the others before it loads."""

    hardware: str  # the same for ranks that share a device
    device: str
    free: int
    needed: int
    identity: str


# Loading


def _load(file: gguf.File, setup: Setup, seat: Seat, group: Group) -> tuple[Model, list[Holding]]:
    """This rank's part, and what each rank has room for beside its own."""
    backend, deltas = setup.backend(_device(setup, seat)), setup.deltas(file)
    whole = models.survey(file, setup.context)[0]
    plan = cut(models.outline(file, setup.context).build(), seat.rank, seat.ranks, group.total)
    needed, identity = planned_bytes(plan), _identity(file, setup, deltas)
    own = _Report(_hardware(backend.device), str(backend.device), backend.free_memory(), needed, identity)
    reports = [_Report(*report) for report in group.exchange(own)]
    if others := [rank for rank, report in enumerate(reports) if report.identity != reports[0].identity]:
        raise InputError(f"rank {others[0]} has another model, adapter, context or precision than rank 0")
    sharers = [[other for other in reports if other.hardware == report.hardware] for report in reports]
    models.check_memory(file, sum(other.needed for other in sharers[seat.rank]), own.free, backend.device)

    bar = nullcontext(lambda amount: None) if seat.rank else progress(f"Loading {file.path.name}", needed)
    with room_for(file, needed, backend), bar as advance:

        def proceed(amount: float) -> None:
            group.check()
            advance(amount)

        model = Reader(file, backend, deltas, proceed).model(plan)
    group.exchange()
    if all(report.device.startswith("cuda") and len(it) == 1 for report, it in zip(reports, sharers, strict=True)):
        group.use_nccl(backend.device)
    return model, [
        Holding(cut(whole, rank, seat.ranks), f"rank {rank} on {reports[rank].device}", free // len(sharers[rank]))
        for rank, free in enumerate(group.exchange(backend.free_memory()))
    ]


def _device(setup: Setup, seat: Seat) -> backends.Device:
    """The ranks of a machine take its GPUs in turn, unless the device has an index."""
    kind = backends.available()[0].type if setup.device == "auto" else str(setup.device)
    gpus = [device for device in backends.available() if device.type == kind != "cpu"]
    return gpus[seat.local_rank % len(gpus)] if gpus else setup.device


def _hardware(device: torch.device) -> str:
    """A GPU's index will not do: each rank may have been shown only its own."""
    own = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else device
    return f"{socket.gethostname()} {own}"


def _identity(file: gguf.File, setup: Setup, deltas: Mapping[str, Delta]) -> str:
    """Ranks that torchrun starts are each given their own arguments and files."""
    tensors = [(tensor.name, tensor.format.name, tensor.shape) for tensor in file.tensors.values()]
    digest = hashlib.sha256(repr((tensors, setup.context, setup.precision or "fast", setup.deterministic)).encode())
    digest.update(file.data("output_norm.weight").data)
    digest.update(file.data("token_embd.weight")[0].data)
    for name in sorted(deltas):
        digest.update(b"".join(factor.numpy().tobytes() for factor in deltas[name]))
    return digest.hexdigest()


def _share_threads(setup: Setup, seat: Seat) -> None:
    """Threads that outnumber the cores spend their time waiting for each other."""
    torch.set_num_threads(setup.threads or max(torch.get_num_threads() // seat.local_ranks, 1))


# Leading


def lead(
    file: gguf.File, setup: Setup, seat: Seat, resources: ExitStack, on_loss: Callable[[Error], object] | None
) -> Model:
    """The other ranks end when `resources` closes."""
    resources.callback(torch.set_num_threads, torch.get_num_threads())
    _share_threads(setup, seat)
    group = resources.enter_context(closing(Group(seat)))
    with group.together():
        model, holdings = _load(file, setup, seat, group)
    group.on_loss = on_loss
    return model.extended(Leader, group=group, everyone=holdings)


@dataclass(frozen=True, eq=False, repr=False)
class Leader(Model):
    group: Group
    everyone: list[Holding]

    @property
    def waits_for_host(self) -> bool:
        return not self.group.uses_nccl

    def compile(self, step: Callable[[], Tensor]) -> None:
        """Not ahead of time: the other ranks would take the step for a real one."""

    def describe(self) -> str:
        return f"{super().describe()}; {self.group.size} ranks over {'NCCL' if self.group.uses_nccl else 'Gloo'}"

    def holdings(self) -> list[Holding]:
        return self.everyone

    def allocate(self, pages: Sequence[int], slots: int, kv_type: CacheType) -> State:
        with self.group.together():
            self.group.exchange((pages, slots, kv_type))
            state = super().allocate(pages, slots, kv_type)
            self.group.exchange()
        return _SharedState(state.caches, state.recurrent, state.pools, group=self.group)

    def hidden(self, tokens: Tensor, batches: Sequence[Batch], state: State) -> Tensor:
        order = _message(_Order.STEP, len(tokens), *batches[0].pages.shape, batches[0].longest)
        with self.group.together():
            self.backend.delegate(_PLAIN, partial(_announce, self.group, order), *flattened(batches))
            return super().hidden(tokens, batches, state)


@dataclass(frozen=True, kw_only=True)
class _SharedState(State):
    group: Group

    def copy(self, pool: int, source: int, target: int) -> None:
        self.group.announce(_message(_Order.COPY, pool, source, target))
        super().copy(pool, source, target)


def _announce(group: Group, order: Tensor, *places: Tensor) -> Tensor:
    group.announce(order)
    group.announce(torch.cat([torch.nn.functional.pad(it.flatten(), (0, -it.numel() % _ALIGNMENT)) for it in places]))
    return order


# Following


def follow(file: gguf.File | str, setup: Setup, seat: Seat) -> NoReturn:
    """Exits when the leader closes the model."""
    _share_threads(setup, seat)
    group = Group(seat)
    group.on_loss = leave_soon
    with suppress(Closed), group.together(), torch.inference_mode():
        model, _ = _load(gguf.open(file) if isinstance(file, str) else file, setup, seat, group)
        if model.backend.device.index is not None:
            torch.accelerator.set_device_index(model.backend.device.index)
        state = model.allocate(*group.exchange()[0])
        group.exchange()
        recorded = pace_for(str(model.backend.device) if group.uses_nccl else "cpu").recorded
        new_step = partial(_Step, model, state)
        kept_step = lru_cache(_KEPT_STEPS)(new_step)
        while True:
            order, *numbers = group.receive(_message(_Order.STEP)).tolist()
            if order == _Order.COPY:
                state.copy(*numbers[:3])
            else:
                (kept_step if numbers[0] <= recorded else new_step)(*numbers).run(group)
    if group.uses_nccl:  # Python's own exit may free NCCL before the graphs that use it, and then waits for ever
        sys.stdout.flush()
        os._exit(0)
    sys.exit(0)


class _Step:
    """A follower's side of one shape of step."""

    def __init__(self, model: Model, state: State, tokens: int, sequences: int, columns: int, longest: int) -> None:
        shapes = [(tokens,), (tokens,), (sequences + 1,), (sequences,), *[(sequences, columns)] * len(model.windows)]
        sizes = [prod(shape) + -prod(shape) % _ALIGNMENT for shape in shapes]
        self._backend: Backend = model.backend
        self._received = torch.empty(sum(sizes), dtype=torch.int32, device="cpu")
        self._words = self._received.to(model.backend.device, copy=True)
        parts = zip(self._words.split_with_sizes(sizes), shapes, strict=True)
        batches = rebuilt([part[: prod(shape)].view(shape) for part, shape in parts], longest)
        # Only the leader has the embedding, so any tokens will do.
        self._run: Callable[[], Tensor] = partial(model.hidden, batches[0].owners, batches, state)
        self._uses = 0

    def run(self, group: Group) -> None:
        self._backend.upload(group.receive(self._received).numpy(), self._words)
        self._uses += 1
        if self._uses == 2:  # a shape that comes only once is not worth recording
            self._run = self._backend.recorded(self._run)
        self._run()
