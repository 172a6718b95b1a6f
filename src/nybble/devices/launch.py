"""Brings the ranks together: those that torchrun started, or else this process and the ones that it starts."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, NamedTuple

from nybble.devices.options import Setup
from nybble.errors import Error, InputError, ResourceError
from nybble.progress import printable

if TYPE_CHECKING:
    from torch.distributed import Store

_EXIT_SECONDS = 5  # for a process to end by itself


class Seat(NamedTuple):
    """A rank's place among the others, and where they meet."""

    rank: int
    ranks: int
    local_rank: int  # on its machine
    local_ranks: int
    meet: Callable[[], Store]  # returns when all have come


def torchrun_ranks() -> int | None:
    """How many ranks torchrun started, if it started this process."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def spans_machines() -> bool:
    return torchrun_ranks() is not None and os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]


def is_follower() -> bool:
    return torchrun_ranks() is not None and os.environ["RANK"] != "0"


@contextmanager
def seated(path: Path, setup: Setup) -> Iterator[Seat]:
    """The processes that this starts end with it."""
    if (ranks := torchrun_ranks()) is not None:
        if ranks != setup.tensor_parallel:
            raise InputError(f"tensor_parallel is {setup.tensor_parallel}, and torchrun started {ranks} ranks")
        rank, local_rank, local_ranks = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        yield Seat(rank, ranks, local_rank, local_ranks, _torchrun_store)
        return

    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="nybble-"))  # only this user can open it
        job = {"path": str(path), "folder": folder, "leader": os.getpid()}
        arguments = json.dumps(job | {"setup": vars(replace(setup, device=str(setup.device)))}, default=int)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        children = {}
        for rank in range(1, setup.tensor_parallel):
            command = [sys.executable, "-P", "-m", "nybble.devices.worker", str(rank), arguments]
            children[rank] = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment)
            stack.callback(_reap, children[rank])

        def dead() -> int | None:
            return next((rank for rank, child in children.items() if child.poll() is not None), None)

        yield local_seat(0, setup.tensor_parallel, folder, dead)


def local_seat(rank: int, ranks: int, folder: str, dead: Callable[[], int | None]) -> Seat:
    """They meet in a file, which unlike PyTorch's usual store needs no socket."""
    return Seat(rank, ranks, rank, ranks, partial(_file_store, rank, ranks, folder, dead))


def leave_soon(error: Error) -> threading.Timer:
    """Ends the process, unless it ends itself first: its main thread may be waiting for a device, or for a user."""

    def leave() -> None:
        print(f"nybble: {printable(str(error))}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(_EXIT_SECONDS, leave)
    timer.daemon = True
    timer.start()
    return timer


def _file_store(rank: int, ranks: int, folder: str, dead: Callable[[], int | None]) -> Store:
    from torch.distributed import FileStore

    store = FileStore(f"{folder}/store")
    store.set(f"came {rank}", "")
    while not store.check([f"came {other}" for other in range(ranks)]):
        if (other := dead()) is not None:
            raise ResourceError(f"rank {other} has died")
        time.sleep(0.02)
    return store


def _torchrun_store() -> Store:
    from torch.distributed import PrefixStore, rendezvous

    whole, rank, ranks = next(rendezvous("env://"))
    store = PrefixStore(f"nybble {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", whole)
    store.set(f"came {rank}", "")
    store.wait([f"came {other}" for other in range(ranks)])
    return store


def _reap(child: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        child.wait(1)
    child.kill()
    child.wait()
