"""An architecture's tensors, read from a file that has passed the survey."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from nybble.backends import Backend
from nybble.backends.records import Matrix
from nybble.gguf import File, TensorInfo
from nybble.models.weights import Shape, Survey, Values, Weights, piece_shape
from nybble.nn.loading import dense


class Outline(Survey):
    """Reads only a file's small tensors."""

    def __init__(self, file: File) -> None:
        super().__init__(file.tensors, file.tensors)
        self.file = file

    def values(self, name: str, *shape: int) -> Values:
        return dense(self.file, name).view(shape).numpy()

    def constant(self, values: Values) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")


class Reader(Weights):
    """Moves a surveyed file's tensors to the back end, and lets go of each one's pages."""

    def __init__(self, backend: Backend, file: File, advance: Callable[[float], None]) -> None:
        super().__init__(backend, file.tensors)
        self.file, self.advance = file, advance

    def values(self, name: str, *shape: int) -> Values:
        values = dense(self.file, name)
        self._finish(name)
        return values.view(shape).numpy()

    def constant(self, values: Values) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.backend.device)

    def matrices(self, parts: Mapping[str, Shape], pieces: int = 1) -> list[Matrix]:
        format, shape = self.file.tensors[next(iter(parts))].format, piece_shape(list(parts.values()), pieces)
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
