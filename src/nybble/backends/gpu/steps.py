"""Keeping the host out of the device's way: graph replay, and copies that neither side waits for."""

import threading
from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

_ONE_CAPTURE = threading.Lock()


def recorded(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """The first call runs the step, which compiles its kernels, and then captures it as a graph."""
    graph, results = torch.cuda.CUDAGraph(), list[Tensor]()

    def replay() -> Tensor:
        if results:
            graph.replay()
            return results[0]
        first = step()
        with _ONE_CAPTURE, torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                captured = step()
            finally:
                graph.capture_end()
        results.append(captured)
        return first

    return replay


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
