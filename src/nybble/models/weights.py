"""Where an architecture gets its tensors. It is built twice: over a survey that reads nothing, then over the file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from nybble import formats
from nybble.backends import Backend
from nybble.backends.records import Matrix, Projection
from nybble.errors import FormatError, UnsupportedError
from nybble.gguf import File, TensorInfo
from nybble.nn.loading import dense

Shape = tuple[int, ...]


class Weights(ABC):
    """Tensors by name and expected shape. A projection is named without its `.weight`, `.bias` or `.scale`."""

    def __init__(self, backend: Backend, names: Collection[str]) -> None:
        self.backend, self.names = backend, names
        self.sources: dict[Matrix, tuple[str, ...]] = {}
        self.skipped: set[str] = set()

    @abstractmethod
    def vector(self, name: str, *shape: int) -> Tensor:
        """A small tensor, in float32."""

    @abstractmethod
    def matrices(self, parts: Mapping[str, Shape], pieces: int = 1) -> list[Matrix]:
        """The rows of these tensors, which have one format, joined and then cut into equal pieces."""

    @abstractmethod
    def info(self, name: str, shape: Shape) -> TensorInfo: ...

    def has(self, name: str) -> bool:
        return name in self.names

    def skip(self, *prefixes: str) -> None:
        """Declares that tensors whose names start so are rightly unused."""
        self.skipped.update(prefixes)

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
            scale = torch.ones(matrix.shape[:-2] or 1, dtype=torch.float32, device=self.backend.device)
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
        biases = [self.vector(f"{name}.bias", *shape[:-1]) for name, shape in parts.items() if self.has(f"{name}.bias")]
        scales = [self._scale(name, shape) for name, shape in parts.items()]
        return Projection(matrix, torch.cat(biases) if biases else None, scales[0])

    def _scale(self, name: str, shape: Shape) -> Tensor | None:
        self.skip(f"{name}.input_scale")  # for hardware that rounds the activations to 4 bits too
        return self.optional(f"{name}.scale", *(shape[:-2] or (1,)))


class Survey(Weights):
    """Notes and checks what is asked for, and hands out stand-ins. With no tensors to check against, it only notes."""

    def __init__(self, backend: Backend, names: Collection[str], tensors: Mapping[str, TensorInfo] | None) -> None:
        super().__init__(backend, names)
        self.tensors = tensors
        self.wanted: dict[str, TensorInfo] = {}

    def vector(self, name: str, *shape: int) -> Tensor:
        return torch.ones(1).expand(self.info(name, shape).shape).view(shape)

    def matrices(self, parts: Mapping[str, Shape], pieces: int = 1) -> list[Matrix]:
        tensors = [self.info(name, shape) for name, shape in parts.items()]
        return [Matrix(tensors[0].format, _piece_shape(list(parts.values()), pieces), ())] * pieces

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


class Outline(Survey):
    """Reads only a file's small tensors."""

    def __init__(self, backend: Backend, file: File) -> None:
        super().__init__(backend, file.tensors, file.tensors)
        self.file = file

    def vector(self, name: str, *shape: int) -> Tensor:
        return dense(self.file, name).view(shape)


class Reader(Weights):
    """Moves a surveyed file's tensors to the back end, and lets go of each one's pages."""

    def __init__(self, backend: Backend, file: File, advance: Callable[[float], None]) -> None:
        super().__init__(backend, file.tensors)
        self.file, self.advance = file, advance

    def vector(self, name: str, *shape: int) -> Tensor:
        values = dense(self.file, name)
        self._finish(name)
        return values.view(shape).to(self.backend.device)

    def matrices(self, parts: Mapping[str, Shape], pieces: int = 1) -> list[Matrix]:
        format, shape = self.file.tensors[next(iter(parts))].format, _piece_shape(list(parts.values()), pieces)
        rows = [self.file.data(name).reshape(*shape[:-2], -1, format.row_bytes(shape[-1])) for name in parts]
        cut = np.split(np.concatenate(rows, -2) if len(rows) > 1 else rows[0], pieces, -2)
        matrices = [self.backend.store(np.ascontiguousarray(piece), format, shape) for piece in cut]
        self.sources |= dict.fromkeys(matrices, tuple(parts))
        for name in parts:
            self._finish(name)
        return matrices

    def info(self, name: str, shape: Shape) -> TensorInfo:
        return self.file.tensors[name]

    def _finish(self, name: str) -> None:
        self.file.release(name)
        self.advance(self.file.tensors[name].nbytes)


def _piece_shape(shapes: Sequence[Shape], pieces: int) -> Shape:
    """A vector counts as one row."""
    rows = sum(shape[-2] if len(shape) > 1 else 1 for shape in shapes)
    return (*shapes[0][:-2], rows // pieces, shapes[0][-1])


def _squeezed(shape: Shape) -> Shape:
    """Writers differ on whether they keep leading axes of size 1."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
