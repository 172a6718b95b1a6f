"""Triton kernels for NVIDIA, AMD and Intel GPUs. On a CPU device they run in Triton's interpreter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends import expanded
from nybble.backends import records as r
from nybble.backends.base import Backend
from nybble.backends.gpu import (
    attention,
    cache,
    experts,
    hadamard,
    heads,
    library,
    matmul,
    matvec,
    recurrent,
    sampling,
    steps,
    weights,
)
from nybble.backends.gpu.compiling import compile_together
from nybble.backends.gpu.job import Job
from nybble.backends.gpu.norm import normalize
from nybble.backends.gpu.search import GpuSearch
from nybble.backends.gpu.target import Target, detect, power_of_two
from nybble.formats import Format, Plain

Regime = Literal["matvec", "matmul", "library"]
LIBRARY_TOKENS = 257  # from here on, expanding the weights costs less than decoding them for each tile of tokens
READY_TOKENS = 65  # the same for weights that the library takes as they are


@dataclass(frozen=True)
class GpuBackend(Backend):
    portable: bool = False  # no vendor instructions, dependent launch or graphs, as on an Intel GPU
    regime: Regime | None = None  # forces one form of `linear` and `glu`

    @cached_property
    def target(self) -> Target:
        return detect(self.device, self.portable)

    def describe(self) -> str:
        kernels = f"Triton kernels tuned for sm_{self.target.ptx}" if self.target.ptx else "portable Triton kernels"
        return f"{self.device}: {self.target.name}, {kernels}"

    def store(self, data: npt.NDArray[Any], format: Format, shape: tuple[int, ...]) -> r.Matrix:
        return weights.store(data, format, shape, self.device)

    def search(self, threads: int = 1) -> GpuSearch:
        return GpuSearch(self.target, self.download)

    def fetch(self, matrix: r.Matrix) -> npt.NDArray[Any]:
        return weights.fetch(matrix)

    def dequantize(self, matrix: r.Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
        out = self._empty(*matrix.shape, dtype=dtype)
        weights.expand(self.target, matrix, out.flatten(0, -2))
        return out

    def dequantize_rows(self, matrix: r.Matrix, expert: int, rows: range, dtype: torch.dtype) -> Tensor:
        first = expert * matrix.rows + rows.start
        if isinstance(code := matrix.format.code, Plain):
            stored = matrix.streams[0].view(getattr(torch, code.dtype)).flatten(0, -2)
            if stored.dtype != torch.float16 or dtype == torch.float16:  # PyTorch converts those slowly
                return stored[first : first + len(rows), : matrix.columns].to(dtype)
        return weights.expand(self.target, matrix, self._empty(len(rows), matrix.columns, dtype=dtype), first_row=first)

    def embedding(self, ids: Tensor, matrix: r.Matrix, scale: float = 1.0) -> Tensor:
        return weights.expand(self.target, matrix, self._empty(len(ids), matrix.columns), ids=ids, scale=scale)

    def linear(
        self,
        x: Tensor,
        projections: Sequence[r.Projection],
        *,
        norm: r.Norm | None = None,
        residual: Tensor | None = None,
        routing: r.Routing | None = None,
    ) -> Tensor:
        return self._multiply(x, tuple(projections), None, norm, residual, routing)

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
        return self._multiply(x, (gate, up), activation, norm, None, routing)

    def product(self, x: Tensor, matrix: r.Matrix, bias: Tensor | None = None) -> Tensor:
        if not self._expands(len(x), x.dtype):
            return super().product(x, matrix, bias)
        y = expanded.multiply(self, x, matrix, x.new_empty(len(x), matrix.rows))  # with no pass through float32
        return y if bias is None else y.add_(bias)

    def expansion(self, matrix: r.Matrix, tokens: int, dtype: torch.dtype) -> Callable[[], Tensor] | None:
        if not self._expands(tokens, dtype):
            return None
        found = self._expansions.get(matrix)
        if not found and prod(matrix.shape) * dtype.itemsize <= expanded.GPU_BYTES:
            found = self._expansions[matrix] = weights.expansion(self.target, matrix, dtype)
        return found

    def rms_norm(self, x: Tensor, norm: r.Norm, *, residual: Tensor | None = None) -> Tensor:
        return normalize(self.target, x, norm, residual=residual)

    def route(self, logits: Tensor, top: int) -> r.Routing:
        return experts.route(self.target, logits, top)

    def combine(self, y: Tensor, weights: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return experts.combine(self.target, y, weights, residual)

    def hadamard(self, x: Tensor) -> Tensor:
        return hadamard.hadamard(self.target, x)

    def allocate_cache(self, pages: int, heads: int, head_size: int, type: r.CacheType) -> r.KVCache:
        return cache.allocate(pages, heads, head_size, type, self.device)

    def rotations(self, positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
        pairs = len(frequencies)
        out = self._empty(len(positions), 2, pairs)
        self.target.launch(
            heads.rotations, (len(out),), positions, frequencies, magnitude, out, pairs, power_of_two(pairs)
        )
        return out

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
        out = self._empty(len(q), q.shape[1] * q.shape[2], dtype=self._passed_on(len(q)))
        attention.run(
            self.target, (q, k, v), spec, cache, batch, out,
            rotations=rotations, gate=gate, append=append, exact=not self._narrows, deterministic=self.deterministic,
        )  # fmt: skip
        return out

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
        out = self._empty(*gate.shape, dtype=self._passed_on(len(gate)))
        recurrent.run(
            self.target, (qkv, decay, beta, gate), spec, state, batch, out, self._narrows and not self.deterministic
        )
        return out

    def pick(self, logits: Tensor, draws: Tensor, peaks: Tensor, tokens: Tensor, picking: r.Picking) -> None:
        sampling.pick(self.target, logits, draws, peaks, tokens, picking)

    def compile(self, step: Callable[[], Tensor]) -> None:
        if self.device.type != "cpu":
            compile_together(step)

    def recorded(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._recorder.record(step) if self.device.type == "cuda" and not self.portable else step

    def delegate(self, host: Backend, step: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return steps.delegate(partial(super().delegate, host, step, *tensors), host, step, tensors)

    def upload(self, values: npt.NDArray[Any], into: Tensor) -> None:
        (super().upload if self.device.type == "cpu" else steps.upload)(values, into)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return (super().download if self.device.type == "cpu" else steps.download)(tensor)

    def free_memory(self) -> int:
        if self.device.type == "cpu":
            return super().free_memory()
        module = torch.get_device_module(self.device)
        cached = module.memory_reserved(self.device) - module.memory_allocated(self.device)
        return int(module.mem_get_info(self.device)[0] + cached)

    def choose_regime(self, job: Job) -> Regime:
        if self.regime or self.deterministic:
            return "matmul" if job.routing and self.regime == "library" else self.regime or "matmul"
        if job.routing:  # a matvec reads an expert again for each visit, mostly from the L2 cache
            few = len(job.routing.ids) == 1 or len(job.out) <= 2 * job.projections[0].matrix.shape[0]
            return "matvec" if few else "matmul"
        if len(job.out) <= matvec.MOST_TOKENS:
            return "matmul" if self._narrows and matvec.rereads(job, self.precision == "fast") else "matvec"
        least = READY_TOKENS if library.stored_operand(job, self.target) else LIBRARY_TOKENS
        suits = self._suits_library(len(job.out), least)
        return "library" if suits and not matmul.outruns_library(job, self.target) else "matmul"

    def _multiply(
        self,
        x: Tensor,
        projections: tuple[r.Projection, ...],
        activation: r.Activation | None,
        norm: r.Norm | None,
        residual: Tensor | None,
        routing: r.Routing | None,
    ) -> Tensor:
        first = projections[0].matrix
        columns = first.rows if activation else sum(projection.matrix.rows for projection in projections)
        visits = routing.ids.numel() if routing else len(x)
        out = self._empty(visits, columns, dtype=self._passed_on(len(x)) if activation else torch.float32)
        if out.numel():
            self._run(Job(x.flatten(0, -2), projections, out, activation, norm, residual, routing))
        return out.view(*routing.ids.shape, columns) if routing else out

    def _run(self, job: Job) -> None:
        regime, tokens = self.choose_regime(job), len(job.out)
        if regime == "matvec":
            matvec.run(job, self.target, self.precision == "fast")
        elif regime == "library":
            library.run(job, self.target, self)
        elif (most := matmul.whole_tiles(job)) < tokens:
            self._run(job.of_tokens(slice(most)))
            self._run(job.of_tokens(slice(most, None)))
        else:
            operand = self.target.narrow if self._narrows else torch.float32
            matmul.run(job, self.target, operand, "tf32" if self.precision == "tf32" else "ieee", self.deterministic)

    @cached_property
    def _recorder(self) -> steps.Recorder:
        return steps.Recorder(self.device)

    @cached_property
    def _expansions(self) -> WeakKeyDictionary[r.Matrix, Callable[[], Tensor]]:
        return WeakKeyDictionary()

    def _expands(self, tokens: int, dtype: torch.dtype) -> bool:
        return dtype == self.target.narrow and self._suits_library(tokens)

    def _suits_library(self, tokens: int, least: int = LIBRARY_TOKENS) -> bool:
        if self.regime or self.deterministic:
            return self.regime == "library"
        # The library follows PyTorch's global settings for float32, which are not ours to change.
        return tokens >= least and self._narrows and self.device.type != "xpu"

    @property
    def _narrows(self) -> bool:
        return self.precision in ("fast", "bf16")

    def _passed_on(self, tokens: int) -> torch.dtype:
        """The type of an activation that only the next `linear` reads."""
        return (
            self.target.narrow
            if self._narrows and (self.deterministic or tokens > matvec.MOST_TOKENS)
            else torch.float32
        )

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
