"""The layers that work on each token alone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from nybble.backends.records import Activation, Norm, Projection, Routing
from nybble.layers.layer import Step

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class FeedForward:
    """A gated linear unit, or a stack of them."""

    norm: Norm
    gate: Projection
    up: Projection
    down: Projection
    activation: Activation

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None, routing: Routing | None = None) -> Tensor:
        inner = step.backend.glu(x, self.gate, self.up, self.activation, norm=self.norm, routing=routing)
        return step.backend.linear(inner, [self.down], residual=residual, routing=routing)


class Stack(Protocol):
    def __call__(self, x: Tensor, step: Step, residual: None, routing: Routing) -> Tensor:
        """[T, width] -> [T, k, width]: what each of the chosen experts gives."""


@dataclass(frozen=True, eq=False)
class Mixture:
    router_norm: Norm
    router: tuple[Projection, ...]  # a logit for each expert, then one for the shared expert's gate
    top: int
    stack: Stack
    shared: FeedForward | None = None  # every token visits it, weighted by the sigmoid of its gate

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        backend = step.backend
        logits = backend.linear(x, self.router, norm=self.router_norm)
        if self.shared:
            logits, gate = logits[:, :-1], backend.apply(lambda gate: gate.sigmoid(), logits[:, -1:])
            residual = backend.combine(self.shared(x, step, None)[:, None], gate, residual=residual)
        routing = backend.route(logits, self.top)
        assert routing.weights is not None
        return backend.combine(self.stack(x, step, None, routing), routing.weights, residual=residual)
