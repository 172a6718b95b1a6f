"""A model with a LoRA adapter. The packed weights stay as they are, and the adapter's products are added to theirs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from nybble import formats
from nybble.backends import Backend
from nybble.backends.records import Activation, Matrix, Norm, Projection, Routing
from nybble.backends.reference.linear import activate
from nybble.errors import UnsupportedError
from nybble.gguf import File
from nybble.models.model import Model
from nybble.nn.loading import dense

LOOKED_UP = ("token_embd.weight", "per_layer_token_embd.weight")


class Delta(NamedTuple):
    """Adds b @ a to a weight. Both are float32, with an axis for experts first if the weight has one."""

    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]


def adapt(model: Model, file: File, deltas: Mapping[str, Delta]) -> Model:
    """`deltas` are by the names of the file's tensors, and fit them. `output.weight` may stand for a tied embedding."""
    pieces: dict[tuple[str, ...], list[Matrix]] = defaultdict(list)
    for matrix, names in model.sources.items():
        pieces[names].append(matrix)
    pieces.setdefault(("output.weight",), [model.output.matrix])
    if strays := deltas.keys() - {name for names in pieces for name in names}:
        raise UnsupportedError(f"the adapter changes {min(strays)!r}, which is not a matrix that the model uses")

    adapted = _Adapted(model.backend)
    for names, matrices in pieces.items():
        if any(name in deltas for name in names):
            a, b = _joined(file, names, deltas)
            table = adapted.lookups if names[0] in LOOKED_UP else adapted.products
            for matrix, rows in zip(matrices, b.chunk(len(matrices), -2), strict=True):
                factors = (rows, a.mT) if names[0] in LOOKED_UP else (a, rows)
                table[matrix] = tuple(_stored(model.backend, factor) for factor in factors)
    return replace(model, backend=cast(Backend, adapted))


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


class _Adapted:
    """Stands in for a back end. It calls only that one's operations, so a step can be recorded as ever."""

    def __init__(self, backend: Backend) -> None:
        self.plain = backend
        self.products: dict[Matrix, tuple[Matrix, ...]] = {}  # a and b
        self.lookups: dict[Matrix, tuple[Matrix, ...]] = {}  # b, and the transpose of a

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
