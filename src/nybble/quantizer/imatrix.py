"""Measures an importance matrix: the mean square of each matrix's inputs, for each expert."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nybble import gguf
from nybble.backends.records import Matrix, Routing
from nybble.errors import FormatError
from nybble.progress import progress
from nybble.quantizer.importance import Entry, ImportanceMatrix
from nybble.quantizer.observer import Observer, run, visits

_TOKENS_AT_ONCE = 4096  # enough to repay the decoding of the weights


@torch.inference_mode()
def measure(file: gguf.File, chunks: Sequence[Sequence[int]], device: torch.device, dataset: str) -> ImportanceMatrix:
    """Over token ids [chunks, size]. Like llama-imatrix, it covers the layers' matrices, and not the output."""
    meter, size = _Meter(device), len(chunks[0])
    step = max(1, _TOKENS_AT_ONCE // size)
    model = meter.load(file, size)
    with progress("Measuring importance", len(chunks)) as advance:
        for part in (chunks[start : start + step] for start in range(0, len(chunks), step)):
            run(model, part)
            advance(len(part))
    entries = {}
    for name, (sums, counts) in meter.totals.items():
        if not sums.isfinite().all():
            raise FormatError(f"{file.path}: the inputs of {name!r} are NaN or infinite")
        if name.startswith("blk."):
            entries[name] = Entry(sums.cpu().numpy(), counts.cpu().numpy())
    return ImportanceMatrix(entries, [dataset], len(chunks), size)


@dataclass(frozen=True)
class _Meter(Observer):
    totals: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def multiply(self, x: Tensor, matrices: Sequence[Matrix], routing: Routing | None, bypass: Tensor | None) -> Tensor:
        if routing is None:
            self._note(matrices, 0, x)
            return x @ self.weights(matrices).T
        y = x.new_empty(*routing.ids.shape, sum(matrix.rows for matrix in matrices))
        for expert, where, inputs in visits(x, routing, matrices[0].shape[0]):
            self._note(matrices, expert, inputs)
            y[where] = inputs @ self.weights(matrices, expert).T
        return y

    def _note(self, matrices: Sequence[Matrix], expert: int, x: Tensor) -> None:
        squares, experts = x.square().sum(0), (*matrices[0].shape[:-2], 1)[0]
        for name in {name for matrix in matrices for name in self.names[matrix]}:
            if name not in self.totals:
                self.totals[name] = x.new_zeros(experts, len(squares)), x.new_zeros(experts, 1)
            self.totals[name][0][expert] += squares
            self.totals[name][1][expert] += len(x)
