"""Keeping the host out of the device's way: graph replay, and copies that neither side waits for."""

import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends.base import Backend

_ONE_CAPTURE = threading.Lock()


class Recorder:
    """Captures steps as graphs. They never run at once, so they share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.first: torch.cuda.CUDAGraph | None = None  # a pool lasts only as long as one of its graphs

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return _Recording(self, step)


class _Handover:
    """A delegated step between two graphs. The first copies its inputs to the host, and the second its result back."""

    def __init__(self, host: Backend, step: Callable[..., Tensor], tensors: Sequence[Tensor], result: Tensor) -> None:
        *self.inputs, self.result = (
            torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True) for like in (*tensors, result)
        )
        self._step, self._device = host.recorded(partial(step, *self.inputs)), result.device

    def __call__(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()
        self.result.copy_(self._step())


class _Recording:
    """One graph, or several with the handovers between them."""

    def __init__(self, recorder: Recorder, step: Callable[[], Tensor]) -> None:
        self._recorder, self._step = recorder, step
        self._result: Tensor | None = None
        self._graph: torch.cuda.CUDAGraph | None = None  # the one being captured

    def __call__(self) -> Tensor:
        if self._result is not None:
            for piece in self._pieces:
                piece()
            return self._result
        self._pieces: list[Callable[[], None]] = []
        self._handovers: list[_Handover] = []
        token = _RECORDING.set(self)
        try:
            result = self._step()  # also compiles the kernels and pins memory, which cannot happen during a capture
            self._result = self._capture()
        finally:
            _RECORDING.reset(token)
        return result

    def delegate(
        self, run: Callable[[], Tensor], host: Backend, step: Callable[..., Tensor], tensors: Sequence[Tensor]
    ) -> Tensor:
        if self._graph is None:
            self._handovers.append(_Handover(host, step, tensors, result := run()))
            return result
        handover = self._handovers.pop(0)
        for place, tensor in zip(handover.inputs, tensors, strict=True):
            place.copy_(tensor, non_blocking=True)
        self._end_graph()
        self._pieces.append(handover)
        self._begin_graph()
        return handover.result.to(tensors[0].device, non_blocking=True)

    def _capture(self) -> Tensor:
        with _ONE_CAPTURE, torch.cuda.stream(self._recorder.stream):
            self._begin_graph()
            try:
                return self._step()
            finally:
                self._end_graph()

    def _begin_graph(self) -> None:
        first, self._graph = self._recorder.first, torch.cuda.CUDAGraph()
        self._graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")

    def _end_graph(self) -> None:
        graph, self._graph = self._graph, None
        if graph:
            graph.capture_end()
            self._pieces.append(graph.replay)
            self._recorder.first = self._recorder.first or graph


_RECORDING: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def delegate(
    run: Callable[[], Tensor], host: Backend, step: Callable[..., Tensor], tensors: Sequence[Tensor]
) -> Tensor:
    """`run` does it at once, with nothing recorded."""
    recording = _RECORDING.get()
    return recording.delegate(run, host, step, tensors) if recording else run()


def upload(values: npt.NDArray[Any], into: Tensor) -> None:
    # PyTorch's pinned allocator holds the buffer back until the copy has run. NumPy fills it without waking threads.
    pinned = torch.empty_like(torch.from_numpy(values), pin_memory=True)
    pinned.numpy()[...] = values
    into.copy_(pinned, non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait
