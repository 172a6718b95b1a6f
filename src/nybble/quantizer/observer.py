"""Runs a model on text in float32, with a look at the inputs of every matrix."""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from nybble import gguf, models
from nybble.backends import records as r
from nybble.backends.reference import ReferenceBackend
from nybble.backends.reference.linear import activate, normalize
from nybble.backends.reference.weights import decode
from nybble.errors import InputError
from nybble.formats import Format
from nybble.layers import State
from nybble.quantizer.source import check_weights
from nybble.text import Tokenizer


def text_chunks(tokenizer: Tokenizer, text: str, size: int) -> list[list[int]]:
    """The text's whole chunks. If the model wants a BOS token, that takes the place of each one's first."""
    tokens = tokenizer.encode(text, bos=tokenizer.adds_bos)
    if len(tokens) < size:
        raise InputError(f"the text has {len(tokens)} tokens, and one chunk takes {size}")
    starts = range(0, len(tokens) - size + 1, size)
    return [[tokens[0 if tokenizer.adds_bos else start], *tokens[start + 1 : start + size]] for start in starts]


@dataclass(frozen=True)
class Observer(ReferenceBackend):
    """Weights stay in the file, and are decoded for each use. A subclass does the multiplying."""

    names: dict[r.Matrix, tuple[str, ...]] = field(default_factory=dict)  # the tensors that a matrix's rows came from
    _rows: dict[r.Matrix, npt.NDArray[Any]] = field(default_factory=dict)

    @abstractmethod
    def multiply(
        self, x: Tensor, matrices: Sequence[r.Matrix], routing: r.Routing | None, bypass: Tensor | None
    ) -> Tensor:
        """x times the matrices, side by side. `bypass` is what will be added to the result, before any scale."""

    def load(self, file: gguf.File, context: int) -> models.Model:
        check_weights(file)
        model = models.load(file, self, context)
        self.names.update(model.sources)
        return model

    def weights(self, matrices: Sequence[r.Matrix], expert: int | None = None) -> Tensor:
        """float32 [sum of N, K]"""
        rows = [self._rows[matrix] if expert is None else self._rows[matrix][expert] for matrix in matrices]
        return torch.cat([self._floats(part, m.format) for part, m in zip(rows, matrices, strict=True)])

    def store(self, data: npt.NDArray[Any], format: Format, shape: tuple[int, ...]) -> r.Matrix:
        matrix = r.Matrix(format, shape, ())
        self._rows[matrix] = data
        return matrix

    def free_memory(self) -> int:
        return sys.maxsize

    def embedding(self, ids: Tensor, matrix: r.Matrix, scale: float = 1.0) -> Tensor:
        return self._floats(self._rows[matrix][ids.cpu().numpy()], matrix.format) * scale

    def linear(
        self,
        x: Tensor,
        projections: Sequence[r.Projection],
        *,
        norm: r.Norm | None = None,
        residual: Tensor | None = None,
        routing: r.Routing | None = None,
    ) -> Tensor:
        scale = projections[0].scale
        bypass = residual if residual is None or scale is None else residual / scale
        y = self.multiply(normalize(x, norm), [projection.matrix for projection in projections], routing, bypass)
        parts = y.split_with_sizes([projection.matrix.rows for projection in projections], -1)
        for part, (_, bias, scale) in zip(parts, projections, strict=True):
            if scale is not None:
                part *= scale if routing is None else scale[routing.ids, None]
            if bias is not None:
                part += bias if routing is None else bias[routing.ids]
        return y if residual is None else y.add_(residual)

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
        gated, raised = self.linear(x, [gate, up], norm=norm, routing=routing).chunk(2, -1)
        return activate(gated, raised, activation)

    def _floats(self, rows: npt.NDArray[Any], format: Format) -> Tensor:
        return decode(torch.from_numpy(rows.copy()).to(self.device), format)


def visits(x: Tensor, routing: r.Routing, experts: int) -> Iterator[tuple[int, tuple[Tensor, ...], Tensor]]:
    """For each expert: its number, the (token, slot) indices that chose it, and those tokens' inputs."""
    for expert in range(experts):
        where = (routing.ids == expert).nonzero(as_tuple=True)
        yield expert, where, x[where[: x.ndim - 1]]


def run(model: models.Model, chunks: Sequence[Sequence[int]]) -> Tensor:
    """All the chunks in one step, each as a sequence of its own: [chunks, size] -> [chunks * size, width]."""
    count, size, device = len(chunks), len(chunks[0]), model.backend.device
    pages = -(-size // r.PAGE)

    def upto(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=device)

    owners, table = upto(count).repeat_interleave(size), upto(count * pages).view(count, pages)
    batch = r.Batch(upto(size).repeat(count), owners, upto(count + 1) * size, table, upto(count), size)
    # No step follows, so layers of one shape can share a cache. One that borrows wants the latest of its shape.
    caches = {shape: model.backend.allocate_cache(count * pages, *shape[1:], "f32") for shape in set(model.caches)}
    recurrent = model.allocate([0] * len(model.windows), count, "f32").recurrent
    state = State(tuple(caches[shape] for shape in model.caches), recurrent)
    tokens = torch.tensor(chunks, dtype=torch.int32, device=device).flatten()
    return model.hidden(tokens, [batch] * len(model.windows), state)
