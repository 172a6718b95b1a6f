"""Quantises a model's matrices in the order in which it uses them, on the inputs that they will really get.

The text runs through the model twice in one batch. The first copy meets the original weights. The second meets each
matrix just after it is quantised, and that matrix aims at the first copy's outputs, making up for earlier errors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble import backends, formats, gguf
from nybble.backends import Backend, Device
from nybble.backends.encoder import Search
from nybble.backends.records import Matrix, Routing
from nybble.backends.reference.linear import normalize
from nybble.encoding.rows import check_range
from nybble.errors import FormatError, ResourceError
from nybble.gguf import TensorInfo
from nybble.models import Model
from nybble.progress import progress
from nybble.quantizer import feedback
from nybble.quantizer.observer import Observer, run, text_chunks, visits
from nybble.text import Tokenizer

CHUNK = 512


@torch.inference_mode()
def calibrate(
    source: gguf.File, targets: Sequence[TensorInfo], text: str, most_chunks: int, device: Device
) -> dict[str, NDArray[np.uint8]]:
    """The bytes of those `targets` that the model multiplies by. The chunks are taken from all over the text."""
    chunks = text_chunks(Tokenizer(source.metadata), text, CHUNK)
    count = min(most_chunks, len(chunks))
    chunks = [chunks[index * len(chunks) // count] for index in range(count)]
    wanted = {t.name: t for t in targets if t.format in formats.QUANTIZED and not t.name.endswith("token_embd.weight")}
    if not wanted:
        return {}
    backend = backends.resolve(device)
    search = backend.search(torch.get_num_threads())
    with progress("Calibrating", sum(tensor.numel for tensor in wanted.values())) as advance:
        calibrator = _Calibrator(backend.device, encoders=search, source=source, targets=wanted, advance=advance)
        model = calibrator.load(source, CHUNK)
        _check_memory(backend, model, source, count)
        hidden = run(model, chunks + chunks)
        if "output.weight" in wanted:
            calibrator.quantize(normalize(hidden, model.output_norm).chunk(2)[1], [model.output.matrix])
    return {name: np.stack(experts) for name, experts in calibrator.results.items()}


def _check_memory(backend: Backend, model: Model, source: gguf.File, chunks: int) -> None:
    visited = source.metadata.get(f"{source.metadata['general.architecture']}.expert_used_count", 1)
    layers = [matrix for matrix, names in model.sources.items() if names[0].startswith("blk.")]
    widest = max(max(matrix.shape[-2:]) * (visited if len(matrix.shape) > 2 else 1) for matrix in layers)
    # Two copies of the text, each with about five such activations at once; and three matrices of moments.
    needed = 4 * (10 * chunks * CHUNK * widest + 3 * max(matrix.columns for matrix in layers) ** 2)
    if needed > (free := backend.free_memory()):
        raise ResourceError(
            f"calibrating on {chunks} chunks takes about {needed / 1e9:.1f} GB on {backend.device}, "
            f"and {free / 1e9:.1f} GB are free: give fewer with --chunks"
        )


@dataclass(frozen=True, kw_only=True)
class _Calibrator(Observer):
    encoders: Search
    source: gguf.File
    targets: Mapping[str, TensorInfo]
    advance: Callable[[float], None]
    results: dict[str, list[NDArray[np.uint8]]] = field(default_factory=lambda: defaultdict(list))  # by expert

    def route(self, logits: Tensor, top: int) -> Routing:
        """Both copies visit the same experts, or their outputs could not be compared."""
        ids = super().route(logits.chunk(2)[0], top).ids.repeat(2, 1)
        return Routing(ids, logits.gather(1, ids.long()).softmax(-1))

    def multiply(self, x: Tensor, matrices: Sequence[Matrix], routing: Routing | None, bypass: Tensor | None) -> Tensor:
        if routing is None:
            return self._both_copies(x, matrices, bypass)
        assert routing.weights is not None
        y = x.new_empty(*routing.ids.shape, sum(matrix.rows for matrix in matrices))
        # An expert sees few tokens. Where all experts read the same input, the others' tokens are a good prior.
        everyone = x.chunk(2)[1] if x.ndim == 2 else None
        prior = None if everyone is None else everyone.T @ everyone / len(everyone)
        for expert, where, inputs in visits(x, routing, matrices[0].shape[0]):
            shares = routing.weights[where][len(inputs) // 2 :]
            y[where] = self._both_copies(inputs, matrices, None, expert, shares / shares.mean(), prior)
        return y

    def _both_copies(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        bypass: Tensor | None,
        expert: int | None = None,
        shares: Tensor | None = None,
        prior: Tensor | None = None,
    ) -> Tensor:
        half = len(x) // 2
        y = x @ self.weights(matrices, expert).T
        errors = y[:half] - y[half:]
        if bypass is not None:
            errors += bypass[:half] - bypass[half:]
        inputs = x[half:]
        if shares is not None:
            inputs, errors = inputs * shares.sqrt()[:, None], errors * shares.sqrt()[:, None]
        torch.matmul(x[half:], self.quantize(inputs, matrices, errors, expert, prior).T, out=y[half:])
        return y

    def quantize(
        self,
        x: Tensor,
        matrices: Sequence[Matrix],
        errors: Tensor | None = None,
        expert: int | None = None,
        prior: Tensor | None = None,
    ) -> Tensor:
        """Notes the bytes of the targets among `matrices`, and returns all their rows as they will be."""
        weights = self.weights(matrices, expert)
        names = list(dict.fromkeys(name for matrix in matrices for name in self.names[matrix]))
        if not (sizes := [self.targets[name].format.group_size for name in names if name in self.targets]):
            return weights
        moments, samples = x.T @ x, len(x)
        if prior is not None:
            moments, samples = moments + len(prior) * prior, samples + 2 * len(prior)
        if not moments.isfinite().all():
            raise FormatError(f"{self.source.path}: the inputs of {names[0]!r} are NaN or infinite")
        inputs = feedback.Inputs.of(moments, samples, max(sizes))
        start = 0
        for name in names:
            rows = slice(start, start := start + math.prod(self.source.tensors[name].shape[-2:-1]))
            if target := self.targets.get(name):
                check_range(f"tensor {name!r}", weights[rows], target.format, FormatError)
                inherited = None if errors is None else inputs.inherited(x, errors[:, rows])
                data, weights[rows] = feedback.encode(self.encoders, weights[rows], target.format, inputs, inherited)
                self.results[name].append(data.copy())  # out of pinned memory
                self.advance(weights[rows].numel())
        return weights
