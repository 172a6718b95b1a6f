"""Where an architecture gets its tensors. It gets stand-ins for the matrices, and so builds a plan."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from nybble import formats
from nybble.backends.records import Matrix, Projection
from nybble.errors import FormatError, UnsupportedError
from nybble.gguf import TensorInfo
from nybble.models.plan import Excerpt, all_of

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Values = NDArray[np.floating]


class Weights:
    """Tensors by name and expected shape. A projection is named without its `.weight`, `.bias` or `.scale`.

    It notes and checks what is asked for, and reads nothing. With no `tensors` to check against, it only notes.
    """

    def __init__(self, names: Collection[str], tensors: Mapping[str, TensorInfo] | None) -> None:
        self.names, self.tensors = names, tensors
        self.wanted: dict[str, TensorInfo] = {}
        self.skipped: set[str] = set()

    def values(self, name: str, *shape: int) -> Values:
        """A small tensor, on the host."""
        self.info(name, shape)
        return np.broadcast_to(np.float32(1), shape)

    def constant(self, values: Values) -> Tensor:
        """As a layer holds it."""
        return cast("Tensor", values)  # an architecture only scales it, and takes its length

    def matrices(self, parts: Mapping[str, Shape], pieces: int = 1) -> list[Matrix]:
        """The rows of these tensors, which have one format, joined and then cut into equal pieces."""
        first, *_ = (self.info(name, shape) for name, shape in parts.items())
        *experts, _, columns = _as_matrix(parts[first.name])
        rows = all_of(sum(_as_matrix(shape)[-2] for shape in parts.values())).reshape(pieces, -1)
        kept = [(*map(all_of, experts), piece, all_of(columns)) for piece in rows]
        return [Excerpt(first.format, tuple(map(len, axes)), (), tuple(parts), axes) for axes in kept]

    def has(self, name: str) -> bool:
        return name in self.names

    def skip(self, *prefixes: str) -> None:
        """Declares that tensors whose names start so are rightly unused."""
        self.skipped.update(prefixes)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.constant(self.values(name, *shape))

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.vector(name, *shape) if self.has(name) else None

    def matrix(self, name: str, *shape: int) -> Matrix:
        return self.matrices({name: shape})[0]

    def projection(self, name: str, *shape: int, factor: float = 1.0) -> Projection:
        """`factor` multiplies its output."""
        return self.completed(name, self.matrix(f"{name}.weight", *shape), factor)

    def completed(self, name: str, matrix: Matrix, factor: float = 1.0) -> Projection:
        bias, scale = self.optional(f"{name}.bias", *matrix.shape[:-1]), self._scale(name, matrix.shape)
        if factor == 1:
            return Projection(matrix, bias, scale)
        if scale is None:
            scale = self.constant(np.ones(matrix.shape[:-2] or 1))
        return Projection(matrix, None if bias is None else bias * factor, scale * factor)

    def halves(self, name: str, *shape: int) -> tuple[Projection, Projection]:
        """Two projections that the file holds as the upper and lower rows of one tensor."""
        upper, lower = self.matrices({f"{name}.weight": shape}, pieces=2)
        scale = self._scale(name, shape)
        return Projection(upper, None, scale), Projection(lower, None, scale)

    def side_by_side(self, parts: Mapping[str, Shape]) -> tuple[Projection, ...]:
        """Projections of one input. Neighbours of one format become one matrix, and so one pass."""

        def kind(name: str) -> tuple[object, ...]:
            format = self.info(f"{name}.weight", parts[name]).format
            return format, self.has(f"{name}.bias"), self.has(f"{name}.scale") and name

        return tuple(self._joined({name: parts[name] for name in run}) for _, run in groupby(parts, kind))

    def _joined(self, parts: Mapping[str, Shape]) -> Projection:
        (matrix,) = self.matrices({f"{name}.weight": shape for name, shape in parts.items()})
        biases = [self.values(f"{name}.bias", *shape[:-1]) for name, shape in parts.items() if self.has(f"{name}.bias")]
        scales = [self._scale(name, shape) for name, shape in parts.items()]
        return Projection(matrix, self.constant(np.concatenate(biases)) if biases else None, scales[0])

    def _scale(self, name: str, shape: Shape) -> Tensor | None:
        self.skip(f"{name}.input_scale")  # for hardware that rounds the activations to 4 bits too
        return self.optional(f"{name}.scale", *(shape[:-2] or (1,)))

    def info(self, name: str, shape: Shape) -> TensorInfo:
        tensor = TensorInfo.of(name, "F32", shape) if self.tensors is None else self.tensors.get(name)
        if tensor is None:
            raise FormatError(f"tensor {name!r} is missing")
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise FormatError(f"tensor {name!r} has the shape {list(tensor.shape)}; the metadata implies {list(shape)}")
        if tensor.format not in formats.WEIGHTS:
            raise UnsupportedError(f"tensor {name!r} has the type {tensor.format.name}, which does not hold weights")
        self.wanted[name] = tensor
        return tensor

    def refuse_unused(self) -> None:
        skipped = tuple(self.skipped)
        if unused := [name for name in self.names if name not in self.wanted and not name.startswith(skipped)]:
            others = f" (and {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise UnsupportedError(f"tensor {unused[0]!r}{others} would be left unused by this architecture")


def _as_matrix(shape: Shape) -> Shape:
    return shape if len(shape) > 1 else (1, *shape)


def _squeezed(shape: Shape) -> Shape:
    """Writers differ on whether they keep leading axes of size 1."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
