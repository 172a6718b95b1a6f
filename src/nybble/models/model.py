"""A loaded model: an embedding, layers that each add to the residual stream, and an output projection."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from nybble.backends import Backend
from nybble.backends.cache_codes import LEVELS
from nybble.backends.records import Batch, CacheType, KVCache, Matrix, Norm, Projection, RecurrentState
from nybble.errors import InputError
from nybble.nn import Layer, State, Step


class CacheShape(NamedTuple):
    window: int | None
    heads: int
    head_size: int


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    backend: Backend
    embedding: Matrix
    embedding_scale: float
    layers: tuple[Layer, ...]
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
        step = Step(self.backend, tokens, x, dict(zip(self.windows, batches, strict=True)), state)
        for layer in self.layers:
            x = layer(x, step, residual=x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, width] -> [rows, vocabulary]"""
        logits = self.backend.linear(hidden, [self.output], norm=self.output_norm)
        return self.backend.apply(self._capped, logits) if self.logit_cap else logits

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
        return sum(torch.float32.itemsize * prod(shape) for layer in self.slots for shape in layer)

    def page_bytes(self, kv_type: CacheType) -> tuple[int, ...]:
        """The size of a page of each of `windows`, in all its layers."""
        sizes = dict.fromkeys(self.windows, 0)
        for shape, layers in Counter(self.caches).items():
            sizes[shape.window] += layers * sum(part.nbytes for part in self._cache(shape, 1, kv_type).tensors)
        return tuple(sizes.values())

    def allocate(self, pages: Sequence[int], slots: int, kv_type: CacheType) -> State:
        """That many pages of each of `windows`. No memory is touched."""
        pools, device = dict(zip(self.windows, pages, strict=True)), self.backend.device
        return State(
            tuple(self._cache(shape, pools[shape.window], kv_type) for shape in self.caches),
            tuple(
                RecurrentState(*(torch.empty(slots, *shape, dtype=torch.float32, device=device) for shape in layer))
                for layer in self.slots
            ),
        )

    def _cache(self, shape: CacheShape, pages: int, kv_type: CacheType) -> KVCache:
        if kv_type not in get_args(CacheType):
            raise InputError(f"kv_type is {kv_type!r}, and must be one of {', '.join(get_args(CacheType))}")
        if kv_type in LEVELS and shape.head_size % 32:
            raise InputError(
                f"kv_type {kv_type} needs heads of a multiple of 32, and this model's are {shape.head_size}"
            )
        return self.backend.allocate_cache(pages, shape.heads, shape.head_size, kv_type)
