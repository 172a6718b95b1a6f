"""One token times a weight, on a CPU. Preparing that launch takes longer than running it, so it is done once."""

import threading
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nybble import backends
from nybble.backends.records import Matrix, Projection
from nybble.tensor import QTensor

Recording = tuple[Tensor, Callable[[], Tensor]]  # where the input goes, and the step that reads it


class _Recordings(threading.local):
    """Each thread has its own, as they work in place. They go when their weight does."""

    def __init__(self) -> None:
        self.of: WeakKeyDictionary[Matrix, dict[tuple[str, str], Recording]] = WeakKeyDictionary()


_RECORDINGS = _Recordings()


def matvec(x: Tensor, w: QTensor, bias: Tensor | None, precision: str) -> Tensor:
    """[1, K] -> [1, N]"""
    known, key = _RECORDINGS.of.setdefault(w.matrix, {}), (w.signature, precision)
    if key not in known:
        known[key] = _record(w, precision)
    place, step = known[key]
    place.copy_(x)
    return step().to(x.dtype, copy=True) if bias is None else (step() + bias).to(x.dtype)


def _record(w: QTensor, precision: str) -> Recording:
    backend = backends.resolve(w.backend, precision=precision)
    projections = [Projection(replace(w.matrix))]  # a twin, which does not keep its own key alive
    with torch.inference_mode(False):
        place = torch.empty(1, w.shape[1], dtype=torch.float32, device="cpu")
    return place, backend.recorded(lambda: backend.linear(place, projections))
