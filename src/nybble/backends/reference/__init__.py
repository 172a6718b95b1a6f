"""Every operation in plain PyTorch and float32: the tests' oracle, and the path for devices with no tuned kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends import records as r
from nybble.backends.base import Backend
from nybble.backends.reference import attention, linear, recurrent, weights
from nybble.backends.reference.search import ReferenceSearch
from nybble.formats import Format


@dataclass(frozen=True)
class ReferenceBackend(Backend):
    def describe(self) -> str:
        return f"{self.device}: plain PyTorch reference operations"

    def store(self, data: npt.NDArray[Any], format: Format, shape: tuple[int, ...]) -> r.Matrix:
        return weights.store(data, format, shape, self.device)

    def search(self, threads: int = 1) -> ReferenceSearch:
        return ReferenceSearch(self.device)

    def fetch(self, matrix: r.Matrix) -> npt.NDArray[Any]:
        return matrix.streams[0].to("cpu", copy=True).numpy()

    def dequantize(self, matrix: r.Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
        return weights.decode(matrix.streams[0], matrix.format).to(dtype)

    def dequantize_rows(self, matrix: r.Matrix, expert: int, rows: range, dtype: torch.dtype) -> Tensor:
        first = expert * matrix.rows + rows.start
        return weights.decode(matrix.streams[0].flatten(0, -2)[first : first + len(rows)], matrix.format).to(dtype)

    def embedding(self, ids: Tensor, matrix: r.Matrix, scale: float = 1.0) -> Tensor:
        return weights.embedding(ids, matrix, scale)

    def linear(
        self,
        x: Tensor,
        projections: Sequence[r.Projection],
        *,
        norm: r.Norm | None = None,
        residual: Tensor | None = None,
        routing: r.Routing | None = None,
    ) -> Tensor:
        x = linear.normalize(x, norm)
        y = torch.cat([linear.project(x, projection, routing) for projection in projections], -1)
        return y if residual is None else y + residual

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
        x = linear.normalize(x, norm)
        return linear.activate(linear.project(x, gate, routing), linear.project(x, up, routing), activation)

    def rms_norm(self, x: Tensor, norm: r.Norm, *, residual: Tensor | None = None) -> Tensor:
        y = linear.normalize(x, norm)
        return y if residual is None else y + residual

    def route(self, logits: Tensor, top: int) -> r.Routing:
        return linear.route(logits, top)

    def combine(self, y: Tensor, weights: Tensor, *, residual: Tensor | None = None) -> Tensor:
        total = (y * weights[:, :, None]).sum(1)
        return total if residual is None else total + residual

    def hadamard(self, x: Tensor) -> Tensor:
        return attention.hadamard(x.float(), x.shape[1]).to(x.dtype)

    def allocate_cache(self, pages: int, heads: int, head_size: int, type: r.CacheType) -> r.KVCache:
        return attention.allocate_cache(pages, heads, head_size, type, self.device)

    def rotations(self, positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
        return attention.rotations(positions, frequencies, magnitude)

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
        out = attention.attention(q, k, v, spec, cache, batch, rotations, append)
        return (out if gate is None else out * gate.sigmoid()).flatten(1)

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
        return recurrent.delta_net(qkv, decay, beta, gate, spec, state, batch)
