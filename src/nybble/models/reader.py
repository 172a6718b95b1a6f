"""Turns a plan into a model that runs, by reading from a file that has passed the survey."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble.backends import Backend
from nybble.backends.records import Matrix
from nybble.gguf import File
from nybble.models.adapted import Adapted, Delta
from nybble.models.loader import check_memory, too_little
from nybble.models.model import Model
from nybble.models.plan import Excerpt, Indices, mapped
from nybble.models.weights import Values, Weights
from nybble.nn.loading import dense


class Outline(Weights):
    """Reads a file's small tensors, onto the CPU."""

    def __init__(self, file: File) -> None:
        super().__init__(file.tensors, file.tensors)
        self.file = file

    def values(self, name: str, *shape: int) -> Values:
        return dense(self.file, name).view(shape).numpy()

    def constant(self, values: Values) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device="cpu")


class Reader:
    """Moves parts of a plan to one back end, and lets go of the file's pages behind it."""

    def __init__(
        self, file: File, backend: Backend, deltas: Mapping[str, Delta], advance: Callable[[float], None]
    ) -> None:
        self._file, self._advance = file, advance
        self._adapted = Adapted(backend, file, deltas) if deltas else None
        self.backend = cast(Backend, self._adapted or backend)
        self.sources: dict[Matrix, tuple[str, ...]] = {}
        self._originals: list[object] = []
        self._copies: dict[int, Any] = {}

    def model(self, plan: Model) -> Model:
        # The largest tensors come first: each is held twice for a moment, and little else is resident yet.
        _, model = self.part((plan.output, plan))
        return replace(model, backend=self.backend, sources=self.sources)

    def part[Tree](self, tree: Tree) -> Tree:
        self._originals.append(tree)
        return mapped(tree, self._leaf, self._copies)

    def _leaf(self, leaf: object) -> object:
        if not isinstance(leaf, Excerpt):
            return leaf.to(self.backend.device) if isinstance(leaf, Tensor) else leaf
        matrix = self.backend.store(self._blocks(leaf), leaf.format, leaf.shape)
        self.sources[matrix] = leaf.names
        if self._adapted:
            self._adapted.attach(matrix, leaf)
        for name in leaf.names:
            self._file.release(name)
        self._advance(leaf.nbytes)
        return matrix

    def _blocks(self, excerpt: Excerpt) -> NDArray[np.uint8]:
        """uint8 [*shape[:-1], row bytes]. No other byte of the file is touched."""
        format, (*experts, rows, columns) = excerpt.format, excerpt.kept
        tensors = [self._file.data(name) for name in excerpt.names]
        tensors = [
            data.reshape(len(data) if experts else 1, -1, data.shape[-1] // format.block_bytes, format.block_bytes)
            for data in tensors
        ]
        blocks, parts = columns[:: format.block_size] // format.block_size, []
        for data, (start, end) in zip(tensors, pairwise([0, *accumulate(t.shape[1] for t in tensors)]), strict=True):
            if len(own := rows[(start <= rows) & (rows < end)] - start):
                parts.append(data[_run(experts[0]) if experts else slice(None)][:, _run(own)][:, :, _run(blocks)])
        joined = np.concatenate(parts, 1) if len(parts) > 1 else np.ascontiguousarray(parts[0])
        return joined.reshape(*excerpt.shape[:-1], -1)


@contextmanager
def room_for(file: File, needed: int, backend: Backend) -> Iterator[None]:
    """Refuses weights that will not fit, or that turn out not to: reordered, they take a little more than the file."""
    free = backend.free_memory()
    check_memory(file, needed, free, backend.device)
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise too_little(file, needed, free, backend.device) from None


def _run(indices: Indices) -> slice | Indices:
    """A slice if they have no gap, which takes a view."""
    return slice(indices[0], indices[-1] + 1) if indices[-1] - indices[0] + 1 == len(indices) else indices
