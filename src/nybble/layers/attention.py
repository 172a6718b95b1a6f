"""The layers that mix tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nybble.backends.records import Attention, DeltaNet, Norm, Projection
from nybble.layers.layer import Step

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [pairs], in radians a position
    magnitude: float = 1.0

    def __call__(self, step: Step) -> Tensor:
        return step.backend.rotations(step.batch.positions, self.frequencies, self.magnitude)


@dataclass(frozen=True, eq=False)
class SelfAttention:
    norm: Norm
    qkv: tuple[Projection, ...]  # side by side; without V the keys are the values too
    output: Projection
    heads: int
    kv_heads: int
    head_size: int
    spec: Attention
    rope: Rope | None
    cache: int  # which of the state's caches
    borrows_cache: bool = False  # an earlier layer fills it, and `qkv` is only Q
    gated: bool = False  # each head of Q is followed by a gate for that head's output
    temperature: Callable[[Step], Tensor] | None = None  # [T, 1]: a factor for each token's queries

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        backend, size = step.backend, self.head_size
        qkv = backend.linear(x, self.qkv, norm=self.norm)
        queries = self.heads * size * (2 if self.gated else 1)
        q, kv = qkv[:, :queries], qkv if self.borrows_cache else qkv[:, queries:]
        if self.temperature:
            q = backend.combine(q[:, None], step.shared(self.temperature))
        q, kv = q.view(len(x), self.heads, -1), kv.view(len(x), -1, size)
        mixed = backend.attention(
            q[..., :size],
            kv[:, : self.kv_heads],
            kv[:, -self.kv_heads :],
            self.spec,
            step.state.caches[self.cache],
            step.batches[self.spec.window],
            rotations=step.shared(self.rope) if self.rope else None,
            gate=q[..., size:] if self.gated else None,
            append=not self.borrows_cache,
        )
        return backend.linear(mixed, [self.output], residual=residual)


@dataclass(frozen=True, eq=False)
class DeltaNetLayer:
    norm: Norm
    inputs: tuple[Projection, ...]  # QKV, the gate, the decay and beta, side by side
    output: Projection
    spec: DeltaNet
    state: int  # which of the recurrent states

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        backend, heads = step.backend, len(self.spec.decay_rate)
        sizes = [len(self.spec.convolution), self.output.matrix.columns, heads, heads]
        qkv, gate, decay, beta = backend.linear(x, self.inputs, norm=self.norm).split_with_sizes(sizes, 1)
        mixed = backend.delta_net(qkv, decay, beta, gate, self.spec, step.state.recurrent[self.state], step.batch)
        return backend.linear(mixed, [self.output], residual=residual)
