"""What every layer is given, and the ways in which layers join."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from nybble.backends import Backend
from nybble.backends.records import Batch, KVCache, Norm, RecurrentState

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class State:
    """All that a model remembers of its sequences: pages for attention, and slots for recurrent layers."""

    caches: tuple[KVCache, ...]
    recurrent: tuple[RecurrentState, ...]
    # The same memory as bytes, [items, ...]: for each kind of attention, and then for the slots.
    pools: tuple[list[Tensor], ...] = ()

    def copy(self, pool: int, source: int, target: int) -> None:
        """One page or slot, in all layers, with one call."""
        import torch

        if source != target:
            tensors = self.pools[pool]
            torch._foreach_copy_([tensor[target] for tensor in tensors], [tensor[source] for tensor in tensors])


@dataclass(frozen=True)
class Step:
    """One pass over some tokens. It may be recorded, so layers only call `backend` and take views."""

    backend: Backend
    tokens: Tensor  # int32 [T]
    embedded: Tensor  # [T, width]
    batches: Mapping[int | None, Batch]  # by window
    state: State
    _shared: dict[Callable[[Step], Tensor], Tensor] = field(default_factory=dict)

    @property
    def batch(self) -> Batch:
        """For everything but the pages, which differ from window to window."""
        return next(iter(self.batches.values()))

    def through(self, layers: Iterable[Layer], x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, self, residual=x)
        return x

    def shared(self, compute: Callable[[Step], Tensor]) -> Tensor:
        """`compute(self)`, run once however many layers ask."""
        if compute not in self._shared:
            self._shared[compute] = compute(self)
        return self._shared[compute]


class Layer(Protocol):
    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        """[T, width] -> [T, width], plus `residual`: the last operation adds it, which saves a launch."""


@dataclass(frozen=True, eq=False)
class PostNorm:
    """A layer whose output is normalised."""

    layer: Layer
    norm: Norm

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        return step.backend.rms_norm(self.layer(x, step, None), self.norm, residual=residual)


@dataclass(frozen=True, eq=False)
class Parallel:
    """The sum of two layers on one input."""

    first: Layer
    second: Layer

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        return self.second(x, step, self.first(x, step, residual))


@dataclass(frozen=True, eq=False)
class Scaled:
    """Multiplies a layer's output, its residual included."""

    layer: Layer
    factor: float

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        return step.backend.apply(lambda y: y * self.factor, self.layer(x, step, residual))


def within[Kind](layers: Iterable[Layer], kind: type[Kind]) -> Iterator[Kind]:
    """The layers of one kind, however they are joined."""
    for layer in layers:
        match layer:
            case Parallel(first, second):
                yield from within((first, second), kind)
            case PostNorm(inner) | Scaled(inner):
                yield from within((inner,), kind)
            case _ if isinstance(layer, kind):
                yield layer
