"""A loaded model: an embedding, layers that each add to the residual stream, and an output projection."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from nybble import formats
from nybble.backends import Backend
from nybble.backends.records import PAGE, Batch, CacheType, Matrix, Norm, Projection, RecurrentState
from nybble.errors import InputError
from nybble.layers import FeedForward, Layer, Mixture, State, Step, within

if TYPE_CHECKING:
    from torch import Tensor


class CacheShape(NamedTuple):
    window: int | None
    heads: int
    head_size: int


class Holding(NamedTuple):
    """One device's share of the state, and the memory that it has for that."""

    shapes: Model
    device: str
    free: int


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    backend: Backend
    embedding: Matrix
    embedding_scale: float
    layers: tuple[Layer, ...]
    late_layers: tuple[Layer, ...]  # those that `logits` runs; see `postponed`
    output_norm: Norm
    output: Projection
    logit_cap: float  # 0 for none
    context_length: int  # that it was trained for
    caches: tuple[CacheShape, ...]
    slots: tuple[tuple[tuple[int, ...], ...], ...]  # for each recurrent layer, the shapes of one slot's tensors
    sources: Mapping[Matrix, tuple[str, ...]]  # every matrix, and the file's tensors that its rows came from

    def hidden(self, tokens: Tensor, batches: Sequence[Batch], state: State) -> Tensor:
        """int32 [T] -> [T, width]. `batches` has one for each of `windows`, and they differ only in their pages."""
        x = self.backend.embedding(tokens, self.embedding, self.embedding_scale)
        return Step(self.backend, tokens, x, dict(zip(self.windows, batches, strict=True)), state).through(
            self.layers, x
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary]"""
        hidden = Step(self.backend, hidden, hidden, {}, State((), ())).through(self.late_layers, hidden)
        logits = self.backend.linear(hidden, [self.output], norm=self.output_norm)
        return self.backend.apply(self._capped, logits) if self.logit_cap else logits

    def postponed(self) -> Model:
        """A last layer that takes each token alone is left to `logits`, so that most of a prompt skips it."""
        if not all(isinstance(part, FeedForward | Mixture) for part in within(self.layers[-1:], object)):
            return self
        return replace(self, layers=self.layers[:-1], late_layers=self.layers[-1:] + self.late_layers)

    def _capped(self, logits: Tensor) -> Tensor:
        return (logits / self.logit_cap).tanh_().mul_(self.logit_cap)

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.rows

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.sources)

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """The kinds of attention layer, each with its own pool of pages. None, which sees everything, is first."""
        return tuple(sorted({cache.window for cache in self.caches}, key=lambda window: window or 0))

    @property
    def is_recurrent(self) -> bool:
        return bool(self.slots)

    @property
    def slot_bytes(self) -> int:
        return sum(4 * prod(shape) for layer in self.slots for shape in layer)

    def page_bytes(self, kv_type: CacheType) -> tuple[int, ...]:
        """The size of a page of each of `windows`, in all its layers."""
        if kv_type not in get_args(CacheType):
            raise InputError(f"kv_type is {kv_type!r}, and must be one of {', '.join(get_args(CacheType))}")
        format, sizes = formats.named(kv_type), dict.fromkeys(self.windows, 0)
        for window, heads, size in self.caches:
            if size % format.block_size:
                raise InputError(f"kv_type {kv_type} needs heads of a multiple of 32, and this model's are {size}")
            sizes[window] += 2 * PAGE * heads * format.row_bytes(size)
        return tuple(sizes.values())

    def allocate(self, pages: Sequence[int], slots: int, kv_type: CacheType) -> State:
        """That many pages of each of `windows`. No memory is touched."""
        import torch

        caches, recurrent = [], []
        pools: list[list[Tensor]] = [[] for _ in range(len(self.windows) + 1)]
        for index, (window, heads, size) in enumerate(self.caches):
            kind = self.windows.index(window)
            caches.append(self._keeper_of_cache(index).allocate_cache(pages[kind], heads, size, kv_type))
            pools[kind] += caches[-1].tensors
        for index, layer in enumerate(self.slots):
            device = self._keeper_of_slots(index).device
            parts = (torch.empty(slots, *shape, dtype=torch.float32, device=device) for shape in layer)
            recurrent.append(RecurrentState(*parts))
            pools[-1] += recurrent[-1]
        as_bytes = tuple([tensor.view(torch.uint8) for tensor in pool] for pool in pools)
        return State(tuple(caches), tuple(recurrent), as_bytes)

    # A model on several devices overrides these.

    @property
    def waits_for_host(self) -> bool:
        """Whether each step has work for the CPU, so that the device cannot run ahead."""
        return False

    def compile(self, step: Callable[[], Tensor]) -> None:
        self.backend.compile(step)

    def describe(self) -> str:
        return self.backend.describe()

    def holdings(self) -> list[Holding]:
        return [Holding(self, str(self.backend.device), self.backend.free_memory())]

    def _keeper_of_cache(self, index: int) -> Backend:
        return self.backend

    def _keeper_of_slots(self, index: int) -> Backend:
        return self.backend

    def extended[Kind: Model](self, kind: type[Kind], **more: Any) -> Kind:
        """As a subclass, whose own fields are `more`."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(Model)}, **more)
