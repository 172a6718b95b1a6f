"""Keeping the host out of the device's way: graph replay, and copies that neither side waits for."""

import threading
from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

_ONE_CAPTURE = threading.Lock()


class Recorder:
    """Captures steps as graphs. They never run at once, so they share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._first: torch.cuda.CUDAGraph | None = None  # a pool lasts only as long as one of its graphs

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, captured = torch.cuda.CUDAGraph(), None

        def replay() -> Tensor:
            nonlocal captured
            if captured is not None:
                graph.replay()
                return captured
            result = step()  # also compiles the kernels, which cannot happen during a capture
            captured = self._capture(graph, step)
            return result

        return replay

    def _capture(self, graph: torch.cuda.CUDAGraph, step: Callable[[], Tensor]) -> Tensor:
        with _ONE_CAPTURE, torch.cuda.stream(self._stream):
            graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        self._first = self._first or graph
        return result


def upload(values: npt.NDArray[Any], into: Tensor) -> None:
    # PyTorch's pinned allocator holds the buffer back until the copy has run.
    into.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)


def download(tensor: Tensor) -> Callable[[], Tensor]:
    copy = tensor.to("cpu", non_blocking=True)
    copied = torch.get_device_module(tensor.device).current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return copy

    return wait
