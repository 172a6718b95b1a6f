"""One rank's part of a plan: whole KV heads, whole experts, and whole blocks of a feed-forward layer's width.

Each rank's part of a layer gives a share of its output, and `Summed` adds the shares up. The first rank also has what
is not cut: the embedding, the output, and the biases and residual that are to be added once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import gcd, lcm
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nybble.backends import Backend
from nybble.backends.records import Projection, Routing
from nybble.errors import InputError
from nybble.layers import (
    DeltaNetLayer,
    FeedForward,
    Layer,
    Mixture,
    Parallel,
    PostNorm,
    Scaled,
    SelfAttention,
    Step,
    within,
)
from nybble.layers.feed_forward import Stack
from nybble.models import Model
from nybble.models.plan import Excerpt, Mask

if TYPE_CHECKING:
    from torch import Tensor

Total = Callable[[Backend, "Tensor"], "Tensor"]  # the sum of all ranks' tensors
_UNIT = 32  # columns that the kernels take together


@dataclass(frozen=True, eq=False)
class Summed:
    share: Layer | None  # None adds nothing
    total: Total
    adds_residual: bool

    def __call__(self, x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
        if self.share is None:
            return self.total(step.backend, step.backend.apply(lambda x: x.new_zeros(x.shape), x))
        return self.total(step.backend, self.share(x, step, residual if self.adds_residual else None))


@dataclass(frozen=True, eq=False)
class SomeExperts:
    """Those from `first` on. The others' ids fall out of range, and give zeros."""

    stack: Stack
    first: int

    def __call__(self, x: Tensor, step: Step, residual: None, routing: Routing) -> Tensor:
        return self.stack(x, step, residual, Routing(step.backend.apply(lambda ids: ids - self.first, routing.ids)))


def _unchanged(x: Tensor, step: Step, residual: Tensor | None) -> Tensor:
    return x


def cut(plan: Model, rank: int, ranks: int, total: Total | None = None) -> Model:
    """Without `total`, the part can only be measured."""
    cutter = _Cutter(plan, rank, ranks, cast(Total, total))
    layers = cutter.whole(_unchanged), *map(cutter.layer, plan.layers)  # the first hands the embeddings round
    if cutter.most < ranks:
        raise InputError(f"the model cannot be split among {ranks} ranks, but at most {cutter.most}: {cutter.reason}")
    part = replace(plan, layers=layers, caches=tuple(cutter.caches), slots=tuple(cutter.slots))
    if rank:
        row = _narrowed(Projection(plan.embedding), -2, np.arange(plan.vocabulary_size) == 0)
        part = replace(part, embedding=row.matrix, output=row)
    return part


class _Cutter:
    def __init__(self, plan: Model, rank: int, ranks: int, total: Total) -> None:
        self.rank, self.ranks, self.total = rank, ranks, total
        self.caches, self.slots = list(plan.caches), list(plan.slots)
        self.attentions = list(within(plan.layers, SelfAttention))
        self.most, self.reason = ranks, ""

    def layer(self, layer: Layer) -> Layer:
        """Sums as late as it can: before a norm, or at the layer's end."""
        match layer:
            case PostNorm(inner) | Scaled(inner):
                return replace(layer, layer=self.layer(inner))
            case Parallel(first, second) if isinstance(first, PostNorm):
                return Parallel(self.layer(first), self.layer(second))
            case SelfAttention() | DeltaNetLayer() | FeedForward() | Mixture() | Parallel():
                return Summed(self.share(layer), self.total, not self.rank)
        return self.whole(layer)

    def whole(self, layer: Layer) -> Layer:
        return Summed(None if self.rank else layer, self.total, not self.rank)

    def share(self, layer: Any) -> Layer:
        match layer:
            case SelfAttention():
                return self.attention(layer)
            case DeltaNetLayer():
                return self.delta_net(layer)
            case Mixture():
                return self.mixture(layer)
            case Parallel(first, second):
                return Parallel(self.share(first), self.share(second))
        return self.feed_forward(layer)

    def attention(self, layer: SelfAttention) -> SelfAttention:
        group, size = layer.heads // layer.kv_heads, layer.head_size
        block = lcm(*(_block(other.output) for other in self.attentions if other.cache == layer.cache))
        kept = self.deal(layer.kv_heads, block // gcd(block, group * size), "KV heads in a layer", layer.output)
        heads = kept.repeat(group)
        queries = heads.repeat(size * (2 if layer.gated else 1))
        others = sum(part.matrix.rows for part in layer.qkv) - len(queries)  # K and V, K alone, or neither
        self.caches[layer.cache] = self.caches[layer.cache]._replace(heads=int(kept.sum()))
        return replace(
            layer,
            qkv=_side_by_side(layer.qkv, np.concatenate([queries, np.resize(kept.repeat(size), others)])),
            output=self.columns(layer.output, heads.repeat(size)),
            heads=int(heads.sum()),
            kv_heads=int(kept.sum()),
            spec=replace(layer.spec, sinks=_picked(layer.spec.sinks, heads)),
        )

    def delta_net(self, layer: DeltaNetLayer) -> DeltaNetLayer:
        spec, size, block = layer.spec, len(layer.spec.norm.weight), _block(layer.output)
        keys = self.deal(spec.key_heads, block // gcd(block, size), "recurrent key heads", layer.output)
        heads = np.resize(keys, len(spec.decay_rate))
        values = heads.repeat(size)
        channels = np.concatenate([keys.repeat(size), keys.repeat(size), values])
        history, memory = self.slots[layer.state]
        self.slots[layer.state] = (history[0], int(channels.sum())), (int(heads.sum()), *memory[1:])
        return replace(
            layer,
            inputs=_side_by_side(layer.inputs, np.concatenate([channels, values, heads, heads])),
            output=self.columns(layer.output, values),
            spec=replace(
                spec,
                key_heads=int(keys.sum()),
                convolution=_picked(spec.convolution, channels),
                decay_rate=_picked(spec.decay_rate, heads),
                decay_bias=_picked(spec.decay_bias, heads),
            ),
        )

    def feed_forward(self, layer: FeedForward) -> FeedForward:
        width = layer.down.matrix.columns
        kept = self.deal(width, gcd(width, lcm(_block(layer.down), _UNIT)), "feed-forward columns", layer.down)
        gate, up = (_narrowed(half, -2, kept) for half in (layer.gate, layer.up))
        return replace(layer, gate=gate, up=up, down=self.columns(layer.down, kept))

    def mixture(self, layer: Mixture) -> Mixture:
        stack = cast(FeedForward, layer.stack)
        kept = self.deal(stack.down.matrix.shape[0], 1, "experts", stack.down)
        gate, up, down = (_narrowed(part, -3, kept) for part in (stack.gate, stack.up, stack.down))
        own, first = replace(stack, gate=gate, up=up, down=down), int(kept.argmax())
        shared = self.feed_forward(layer.shared) if layer.shared else None
        return replace(layer, stack=SomeExperts(own, first) if first else own, shared=shared)

    def columns(self, projection: Projection, kept: Mask) -> Projection:
        return _narrowed(projection._replace(bias=None) if self.rank else projection, -1, kept)

    def deal(self, count: int, together: int, things: str, reader: Projection) -> Mask:
        """This rank's run of them. The last ranks get any that are left over, as the first has more else to do."""
        if count % together:
            together = count
        lots = count // together
        if lots < self.most:
            blocks = f", and {reader.matrix.format.name} blocks keep them together in {together}s" * (together > 1)
            self.most, self.reason = lots, f"it has {count} {things}{blocks}"
        owners = (np.arange(1, lots + 1) * self.ranks - 1) // lots
        return cast(Mask, (owners == self.rank).repeat(together))


def _block(projection: Projection) -> int:
    return projection.matrix.format.block_size


def _side_by_side(projections: tuple[Projection, ...], rows: Mask) -> tuple[Projection, ...]:
    masks = np.split(rows, np.cumsum([part.matrix.rows for part in projections[:-1]], dtype=int))
    return tuple(_narrowed(part, -2, mask) for part, mask in zip(projections, masks, strict=True))


def _narrowed(projection: Projection, axis: int, kept: Mask) -> Projection:
    """To some experts (axis -3), rows (-2, and no experts) or columns (-1)."""
    matrix, bias, scale = projection
    return Projection(
        cast(Excerpt, matrix).narrowed(axis, kept),
        bias if axis == -1 else _picked(bias, kept),
        _picked(scale, kept) if axis == -3 else scale,
    )


def _picked(values: Any, kept: Mask) -> Any:
    return None if values is None else values[kept]
