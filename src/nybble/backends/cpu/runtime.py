"""Runs launches on PyTorch's threads, and records a step's launches so that one native call replays them."""

import ctypes
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends.cpu.compiler import address_of
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import LINE, Pointer, Variable, call, loop, repeat, when
from nybble.backends.cpu.launch import Launch
from nybble.backends.cpu.values import I32, I64, Value, constant, external, minimum

Phase = Sequence[Launch]  # launches that do not depend on each other

# A program's table has a cache line of 8 words for its head, then one for each launch.
_WORDS = 8
_DONE, _LAUNCHES, _THREADS, _TOTAL = range(4)
_CLAIMED, _ADDRESS, _ARGUMENTS, _TASKS, _AFTER = range(5)
_SPINS = 4096  # 0.1 to 0.2 ms: longer than any task takes, unless its thread has lost its core


class Program:
    """Phases, as a table that every thread walks."""

    def __init__(self, isa: Isa) -> None:
        self.walk, self.table = address_of(_walk, isa), array("q", [0] * _WORDS)
        self.arguments: list[Any] = []

    def append(self, phase: Phase) -> None:
        after = self.table[_TOTAL]
        for launch in phase:
            self.table.extend((0, launch.address, launch.words.buffer_info()[0], launch.tasks, after, 0, 0, 0))
            self.table[_LAUNCHES] += 1
            self.table[_TOTAL] += launch.tasks
            self.arguments.append(launch.words)

    def __call__(self) -> None:
        table = self.table[:]  # with its counters at zero
        table[_THREADS] = threads = torch.get_num_threads() if table[_TOTAL] > table[_LAUNCHES] else 1
        _parallel()(self.walk, table.buffer_info()[0], threads, 0)


@cache
def _parallel() -> Any:
    """OpenMP's fork and join, from the copy that PyTorch uses: a second pool's threads would compete with its own."""
    function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return function


def _walk(isa: Isa, table: Pointer) -> None:
    """Threads claim runs of neighbouring tasks, long at first and short towards the end. They wait for tasks to be
    done and not for each other, so a thread that has no core, and no task, delays nobody."""
    rows = table.array(I64, 0, _WORDS)
    head, done = rows[0], table + 8 * _DONE
    launches, shares, all_tasks = head[_LAUNCHES], 2 * head[_THREADS], head[_TOTAL]
    for index in loop(launches):
        row = rows[index + 1]
        claimed, tasks, finished = row.pointer + 8 * _CLAIMED, row[_TASKS], Variable(constant(0, I64))
        _wait(isa, done, row[_AFTER])
        seen = Variable(claimed.atomic_load())
        for _ in repeat(lambda: seen.value < tasks):  # noqa: B023 (called at once)
            length = (tasks - seen.value + shares - 1) // shares
            first = claimed.atomic_add(length)
            stop = minimum(first + length, tasks)
            with when(first < stop):
                call(row[_ADDRESS], first, stop, row[_ARGUMENTS])
                finished.value += stop - first
            seen.value = claimed.atomic_load()
        with when(finished.value > 0):
            done.atomic_add(finished.value)
    _wait(isa, done, all_tasks)


def _wait(isa: Isa, counter: Pointer, goal: Value) -> None:
    spins = Variable(constant(0, I64))
    for _ in repeat(lambda: counter.atomic_load() < goal):
        isa.pause()
        spins.value += 1
        with when(spins.value > _SPINS):
            external("usleep", I32, I32(20))


class Recording:
    """A step that runs once, and from then on is its programs with the `apply` calls between them."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self.step = step
        self.result: Tensor | None = None

    def __call__(self) -> Tensor:
        if self.result is not None:
            for piece in self.pieces:
                piece()
            return self.result
        self.pieces: list[Callable[[], object]] = []
        self.held: list[Tensor] = []
        self.blocks: dict[int, npt.NDArray[np.uint8]] = {}  # by address
        self.free: dict[int, list[npt.NDArray[np.uint8]]] = defaultdict(list)  # by size
        token = _RECORDING.set(self)
        try:
            self.result = self.step()
        finally:
            _RECORDING.reset(token)
        return self.result

    def append(self, isa: Isa, phase: Phase) -> None:
        last = self.pieces[-1] if self.pieces else None
        if not isinstance(last, Program):
            self.pieces.append(last := Program(isa))
        last.append(phase)
        tensors = (tensor for launch in phase for tensor in launch.tensors)
        self.held += (tensor for tensor in tensors if tensor.untyped_storage().data_ptr() not in self.blocks)

    def allocate(self, size: int) -> Tensor:
        """A block is used again once the step has dropped its tensor, so that a replay stays in the caches."""
        block = self.free[size].pop() if self.free[size] else aligned_bytes(size)
        self.blocks[block.ctypes.data] = block
        lease = block.view()
        weakref.finalize(lease, self.free[size].append, block)
        return torch.from_numpy(lease)


_RECORDING: ContextVar[Recording | None] = ContextVar("recording", default=None)


def run(isa: Isa, *phases: Phase) -> None:
    """Each phase starts when those before it have ended."""
    program, recording = Program(isa), _RECORDING.get()
    for phase in phases:
        program.append(phase)
        if recording:
            recording.append(isa, phase)
    program()


def apply(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    recording = _RECORDING.get()
    if recording is None:
        return function(*tensors)
    token = _RECORDING.set(None)  # operations that the function calls are its own to repeat
    try:
        result = function(*tensors).clone()
    finally:
        _RECORDING.reset(token)
    recording.pieces.append(torch.inference_mode()(lambda: result.copy_(function(*tensors))))
    return result


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    recording, size = _RECORDING.get(), prod(shape) * dtype.itemsize
    if recording and size:
        return recording.allocate(size).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def aligned_bytes(size: int) -> npt.NDArray[np.uint8]:
    """From NumPy, which unlike PyTorch asks for huge pages."""
    memory = np.empty(size + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:size]
