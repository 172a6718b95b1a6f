"""The operations on the CPU. Their results never depend on the batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends import records as r
from nybble.backends.base import Backend
from nybble.backends.cpu import attention, experts, hadamard, linear, recurrent, runtime, weights
from nybble.backends.cpu.isa import Isa, supported
from nybble.backends.cpu.search import CpuSearch
from nybble.errors import ResourceError
from nybble.formats import Format


@dataclass(frozen=True)
class CpuBackend(Backend):
    """Weights and caches have one form for every `isa`."""

    isa: Isa = field(default_factory=lambda: supported()[0])

    def __post_init__(self) -> None:
        if not self.isa.runs_here():
            raise ResourceError(f"this processor does not run {self.isa.name} kernels")

    def describe(self) -> str:
        return f"cpu: {self.isa.name} kernels on {torch.get_num_threads()} threads"

    def store(self, data: npt.NDArray[Any], format: Format, shape: tuple[int, ...]) -> r.Matrix:
        return weights.store(self.isa, data, format, shape)

    def search(self, threads: int = 1) -> CpuSearch:
        return CpuSearch(threads, self.isa)

    def fetch(self, matrix: r.Matrix) -> npt.NDArray[Any]:
        return weights.fetch(self.isa, matrix)

    def dequantize(self, matrix: r.Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
        return weights.dequantize(self.isa, matrix).to(dtype)

    def dequantize_rows(self, matrix: r.Matrix, expert: int, rows: range, dtype: torch.dtype) -> Tensor:
        return self.dequantize(weights.some_rows(matrix, expert, rows), dtype)

    def embedding(self, ids: Tensor, matrix: r.Matrix, scale: float = 1.0) -> Tensor:
        return weights.embedding(self.isa, ids, matrix, scale)

    def linear(
        self,
        x: Tensor,
        projections: Sequence[r.Projection],
        *,
        norm: r.Norm | None = None,
        residual: Tensor | None = None,
        routing: r.Routing | None = None,
    ) -> Tensor:
        outputs = [[projection] for projection in projections]
        return linear.project(self.isa, self.precision, x, outputs, None, norm, residual, routing)

    def glu(
        self,
        x: Tensor,
        gate: r.Projection,
        up: r.Projection,
        activation: r.Activation = "silu",
        *,
        norm: r.Norm | None = None,
        routing: r.Routing | None = None,
    ) -> Tensor:
        return linear.project(self.isa, self.precision, x, [[gate, up]], activation, norm, None, routing)

    def rms_norm(self, x: Tensor, norm: r.Norm, *, residual: Tensor | None = None) -> Tensor:
        return linear.rms_norm(self.isa, x, norm, residual)

    def route(self, logits: Tensor, top: int) -> r.Routing:
        return experts.route(self.isa, logits, top)

    def combine(self, y: Tensor, weights: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return experts.combine(self.isa, y, weights, residual)

    def hadamard(self, x: Tensor) -> Tensor:
        return hadamard.hadamard(self.isa, x.float()).to(x.dtype)

    def allocate_cache(self, pages: int, heads: int, head_size: int, type: r.CacheType) -> r.KVCache:
        return attention.allocate_cache(self.isa, pages, heads, head_size, type)

    def rotations(self, positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
        return attention.rotations(self.isa, positions, frequencies, magnitude)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spec: r.Attention,
        cache: r.KVCache,
        batch: r.Batch,
        *,
        rotations: Tensor | None = None,
        gate: Tensor | None = None,
        append: bool = True,
    ) -> Tensor:
        return attention.attention(self.isa, (q, k, v), spec, cache, batch, rotations, gate, append)

    def delta_net(
        self,
        qkv: Tensor,
        decay: Tensor,
        beta: Tensor,
        gate: Tensor,
        spec: r.DeltaNet,
        state: r.RecurrentState,
        batch: r.Batch,
    ) -> Tensor:
        return recurrent.delta_net(self.isa, qkv, decay, beta, gate, spec, state, batch)

    def recorded(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return runtime.Recording(step)

    def apply(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return runtime.apply(function, tensors)
