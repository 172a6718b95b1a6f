"""The connections between ranks. Only tensors cross them, and a rank that fails or falls silent ends them all."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nybble import backends
from nybble.backends import Backend
from nybble.devices.launch import Seat
from nybble.errors import Error, ResourceError

SILENCE = timedelta(seconds=15)  # a rank that says nothing for this long is taken for dead
_PULSE_SECONDS = 0.25
_ABORT_SECONDS = 2
_FOR_EVER = timedelta(days=36500)
_NOTE_BYTES = 4096
_WORK, _PULSE, _NEVER = range(3)  # tags
_PLAIN = backends.resolve("reference")


class Closed(Error):
    """A rank has ended the group, with nothing wrong."""


class Lost(ResourceError):
    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(f"rank {rank} {reason}")
        self.rank = rank


class Group:
    """A group of its own, so that a process may have several, beside PyTorch's default one.

    Gloo carries everything, except that NCCL adds up the layers' outputs once `use_nccl` has been called. A thread
    swaps a pulse with every other rank. When that fails it calls `on_loss`, and then makes all waiting calls raise.
    """

    def __init__(self, seat: Seat) -> None:
        self.rank, self.size, self._is_local = seat.rank, seat.ranks, seat.local_ranks == seat.ranks
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        try:
            self._store = seat.meet()
            with ThreadPoolExecutor(1, initializer=_never_preempt) as parent:
                self._gloo = parent.submit(self._connect).result()
        except RuntimeError as error:
            raise ResourceError(f"rank {self.rank} cannot reach the others: {_reason(error)}") from error
        self._nccl: Any = None
        self.on_loss: Callable[[Error], object] | None = None
        self._last_words, self._is_leaving = "", threading.Event()
        self._end: Error | None = None
        self._watcher = threading.Thread(target=self._watch, name="nybble ranks", daemon=True)
        self._watcher.start()

    def _connect(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        store = dist.PrefixStore("gloo", self._store)
        if not self._is_local:
            return gloo(store, self.rank, self.size, SILENCE)
        options = gloo._Options()
        options._timeout, options._devices = SILENCE, [gloo.create_device(hostname="127.0.0.1")]
        return gloo(store, self.rank, self.size, options)

    def use_nccl(self, device: torch.device) -> None:
        if self._is_local:
            os.environ["NCCL_SOCKET_IFNAME"] = "=lo"  # NCCL takes this in no other way
        nccl: Any = dist.ProcessGroupNCCL
        self._nccl = nccl(dist.PrefixStore("nccl", self._store), self.rank, self.size)
        with torch.cuda.device(device):
            self._nccl.allreduce([torch.zeros(1, device=device)]).wait()  # connects, which a graph cannot

    @property
    def uses_nccl(self) -> bool:
        return self._nccl is not None

    # Messages

    def announce(self, message: Tensor) -> None:
        self._wait(lambda: [self._gloo.send([message], peer, _WORK) for peer in self.peers])

    def receive(self, message: Tensor) -> Tensor:
        """Fills it with what rank 0 announces."""
        self._wait(lambda: [self._gloo.recv([message], 0, _WORK)])
        return message

    def exchange(self, value: object = None) -> list[Any]:
        """Every rank's small JSON value."""
        return [json.loads(_text(note)) for note in self._gather(_note(json.dumps(value)))]

    def total(self, backend: Backend, share: Tensor) -> Tensor:
        """The sum of every rank's share, which it may overwrite. Part of a step."""
        if self._nccl is None:
            return backend.delegate(_PLAIN, lambda share: _sum(self._gather(share)), share)
        return backend.apply(self._ordered_total if backend.deterministic else self._fastest_total, share)

    def _fastest_total(self, share: Tensor) -> Tensor:
        self._nccl.allreduce([share]).wait()
        return share

    def _ordered_total(self, share: Tensor) -> Tensor:
        shares = share.new_empty(self.size, *share.shape)
        self._nccl._allgather_base(shares, share).wait()
        return _sum(shares.unbind())

    def _gather(self, own: Tensor) -> list[Tensor]:
        everyone = [own if rank == self.rank else torch.empty_like(own) for rank in range(self.size)]
        self._wait(lambda: [work for peer in self.peers for work in self._swap(own, everyone[peer], peer, _WORK)])
        return everyone

    def _swap(self, own: Tensor, theirs: Tensor, peer: int, tag: int) -> tuple[Any, Any]:
        return self._gloo.recv([theirs], peer, tag), self._gloo.send([own], peer, tag)

    def _wait(self, start: Callable[[], Iterable[Any]]) -> None:
        self.check()
        try:
            for work in start():
                work.wait(_FOR_EVER)
        except RuntimeError as error:
            self._watcher.join(2 * SILENCE.seconds)  # it finds out who is to blame
            self.close(f"failed: {_reason(error)}")
            self.check()

    # Ending

    def check(self) -> None:
        """Raises if the group has ended."""
        if self._end:
            raise self._end.with_traceback(None) from None

    def close(self, last_words: str = "") -> None:
        """Ends the group for all. With last words, as a failure."""
        if not self._is_leaving.is_set():
            self._last_words = last_words
            self._is_leaving.set()
        if threading.current_thread() is not self._watcher:
            self._watcher.join()

    @contextmanager
    def together(self) -> Iterator[None]:
        """A rank that fails in here has fallen out of step with the others, so they end too."""
        try:
            yield
        except Exception as error:
            self.close(f"failed: {_reason(error)}")
            raise

    def _watch(self) -> None:
        while (end := self._pulse(self._is_leaving.wait(_PULSE_SECONDS))) is None:
            pass
        self._end = end
        if isinstance(end, Lost):
            time.sleep(4 * _PULSE_SECONDS)  # for the others to see who went first
            if self.on_loss:
                self.on_loss(end)
        for peer in self.peers:
            with suppress(RuntimeError):  # a time-out is Gloo's one way to fail all that is waiting
                self._gloo.recv([torch.empty(1, device="cpu")], peer, _NEVER).wait(timedelta(milliseconds=1))
        if self._nccl:  # this stops its kernels at once, but returns only when no graph holds any
            (aborter := threading.Thread(target=self._nccl.abort, daemon=True)).start()
            aborter.join(_ABORT_SECONDS)

    def _pulse(self, is_leaving: bool) -> Error | None:
        """All ranks see the same notes, so they end in the same round."""
        own = _note(f".{self._last_words}" if is_leaving else "")
        notes, peer = [own.clone() for _ in range(self.size)], self.rank
        try:
            works = {}
            for peer in self.peers:
                works[peer] = self._swap(own, notes[peer], peer, _PULSE)
            for peer in self.peers:
                for work in works[peer]:
                    work.wait(SILENCE)
        except RuntimeError:
            return Lost(peer, "has died, or cannot be reached")
        leavers = {rank: text[1:] for rank, note in enumerate(notes) if (text := _text(note))}
        failures = (Lost(rank, words) for rank, words in leavers.items() if words)
        return next(failures, Closed("the model is closed") if leavers else None)


def _never_preempt() -> None:
    """For this thread and those that it starts. Gloo's spins on a lock, for milliseconds if it preempts the holder."""
    with suppress(AttributeError, OSError):  # only Linux has this policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _sum(shares: Iterable[Tensor]) -> Tensor:
    """In the ranks' order, so that a token's result depends neither on the rank nor on its place in the step."""
    return reduce(torch.add, shares)


def _note(text: str) -> Tensor:
    data = text.encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _text(note: Tensor) -> str:
    return note.numpy().tobytes().decode(errors="replace").rstrip()
