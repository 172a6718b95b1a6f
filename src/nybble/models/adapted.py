"""A model with a LoRA adapter. The packed weights stay as they are, and the adapter's products are added to theirs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import formats
from nybble.backends import Backend
from nybble.backends.records import Activation, Matrix, Norm, Projection, Routing
from nybble.backends.reference.linear import activate
from nybble.gguf import File
from nybble.models.plan import Excerpt
from nybble.nn.loading import dense

LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight")


class Delta(NamedTuple):
    """Adds b @ a to a weight. Both are float32, with an axis for experts first if the weight has one."""

    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]


def _joined(file: File, names: Sequence[str], deltas: Mapping[str, Delta]) -> Delta:
    """One delta for the rows of all these tensors."""
    parts = [_unscaled(file, name, deltas[name]) if name in deltas else _nothing(file, name) for name in names]
    if len(parts) == 1:
        return parts[0]
    return Delta(torch.cat([part.a for part in parts]), torch.block_diag(*(part.b for part in parts)))  # type: ignore[no-untyped-call]


def _nothing(file: File, name: str) -> Delta:
    rows, columns = (1, *file.tensors[name].shape)[-2:]
    return Delta(torch.empty(0, columns), torch.empty(rows, 0))


def _unscaled(file: File, name: str, delta: Delta) -> Delta:
    """A projection's scale will multiply the delta too. That is right for all of it but the part from the file."""
    scale = file.tensors.get(name.removesuffix("weight") + "scale")
    if scale is None or scale.numel != delta.b.shape[:-2].numel():
        return delta
    return Delta(delta.a, delta.b / dense(file, scale.name).view(*delta.b.shape[:-2], 1, 1))


def _stored(backend: Backend, values: Tensor) -> Matrix:
    data = values.flatten().contiguous().view(torch.uint8).view(*values.shape[:-1], -1).numpy()
    return backend.store(data, formats.named("F32"), tuple(values.shape))


class Adapted:
    """Stands in for a back end. It calls only that one's operations, so a step can be recorded as ever.

    `deltas` are by the names of the file's tensors, and fit them. `output.weight` may stand for a tied embedding.
    """

    def __init__(self, backend: Backend, file: File, deltas: Mapping[str, Delta]) -> None:
        self.plain, self._file, self._deltas = backend, file, deltas
        self.products: dict[Matrix, tuple[Matrix, ...]] = {}  # a and b
        self.lookups: dict[Matrix, tuple[Matrix, ...]] = {}  # b, and the transpose of a

    def attach(self, matrix: Matrix, excerpt: Excerpt) -> None:
        """Gives a matrix the same excerpt of its deltas, if it has any."""
        is_tied = excerpt.names == ("token_embd.weight",) and "output.weight" not in self._file.tensors
        for names in (excerpt.names, ("output.weight",)) if is_tied else (excerpt.names,):
            if any(name in self._deltas for name in names):
                a, b = _joined(self._file, names, self._deltas)
                *experts, rows, columns = map(torch.from_numpy, excerpt.kept)
                a, b = a[tuple(experts)][..., columns], b[tuple(experts)][..., rows, :]
                table, factors = (self.lookups, (b, a.mT)) if names[0] in LOOKED_UP else (self.products, (a, b))
                table[matrix] = tuple(_stored(self.plain, factor) for factor in factors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def embedding(self, ids: Tensor, matrix: Matrix, scale: float = 1.0) -> Tensor:
        rows = self.plain.embedding(ids, matrix, scale)
        if matrix not in self.lookups:
            return rows
        first, second = self.lookups[matrix]
        return self.plain.linear(self.plain.embedding(ids, first, scale), [Projection(second)], residual=rows)

    def linear(
        self,
        x: Tensor,
        projections: Sequence[Projection],
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        plain, start = self.plain, 0
        y = plain.linear(x, projections, norm=norm, residual=residual, routing=routing)
        for matrix, _, scale in projections:
            if matrix in self.products:
                a, b = self.products[matrix]
                narrow = plain.linear(x, [Projection(a)], norm=norm, routing=routing)
                widened = partial(plain.linear, narrow, [Projection(b, None, scale)], routing=routing)
                if len(projections) == 1 and routing is None:
                    y = widened(residual=y)
                else:
                    y = plain.apply(partial(_added, start), y, widened())
            start += matrix.rows
        return y

    def glu(
        self,
        x: Tensor,
        gate: Projection,
        up: Projection,
        activation: Activation = "silu",
        *,
        norm: Norm | None = None,
        routing: Routing | None = None,
    ) -> Tensor:
        if gate.matrix not in self.products and up.matrix not in self.products:
            return self.plain.glu(x, gate, up, activation, norm=norm, routing=routing)
        halves = (self.linear(x, [half], norm=norm, routing=routing) for half in (gate, up))
        return self.plain.apply(partial(activate, activation=activation), *halves)


def _added(start: int, y: Tensor, part: Tensor) -> Tensor:
    total = y.clone()
    total[..., start : start + part.shape[-1]] += part
    return total
