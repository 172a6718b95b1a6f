"""Quantises a matrix so that its outputs, rather than its weights, stay close: GPTQ, a group of columns at a time.

With the inputs' second moments H = L L^T, weight errors E cost |E L + Z|^2, where Z stands for the errors that the
outputs already carry. L is triangular, so going from the last columns to the first, each group can aim at a target
that cancels what it can of the errors so far. Taking whole groups lets the ordinary search choose their scales.
"""

from collections import defaultdict
from typing import NamedTuple, Self

import torch
from torch import Tensor

from nybble.backends import Backend
from nybble.encoding.encoder import Encoder, Line, half_fields
from nybble.encoding.tensors import normalized
from nybble.formats import Format


class Inputs(NamedTuple):
    """What a matrix is multiplied by, with the columns in `order`."""

    order: Tensor  # [K]: the least important first, so that they take up the errors of the rest
    factor: Tensor  # L, [K, K]

    @classmethod
    def of(cls, moments: Tensor, samples: int, run: int) -> Self:
        """From x^T x. Each `run` of columns stays together."""
        energy = moments.diagonal()
        if not energy.max() > 0:
            moments = torch.eye(len(energy), device=moments.device)
            energy = moments.diagonal()
        # The fewer the samples, the more of their correlations are chance. The constants are from held-out text.
        damping = min(0.02 + 0.6 * len(energy) / max(samples, 1), 2)
        typical = energy.median().maximum(1e-6 * energy.max())
        order = torch.arange(len(energy), device=moments.device).view(-1, run)[energy.view(-1, run).sum(1).argsort()]
        order = order.flatten()
        damped = moments[order][:, order]
        damped.diagonal().add_(0.7 * energy[order] + 0.3 * typical, alpha=damping)
        return cls(order, torch.linalg.cholesky(damped))

    def inherited(self, x: Tensor, errors: Tensor) -> Tensor:
        """Z [N, K], for inputs [T, K] whose outputs fall short by `errors` [T, N].

        A fit to all of it would mostly be a fit to noise. So each direction counts as far as two halves of the
        samples agree about it.
        """
        middle = len(x) // 2
        first, second = (
            _solve(self.factor.T, (errors[half].T @ x[half])[:, self.order], upper=True)
            for half in (slice(middle), slice(middle, None))
        )
        both = first + second
        return both * (4 * (first * second).sum(0) / both.square().sum(0)).nan_to_num(0).clamp(0, 1)


def encode(
    backend: Backend, weights: Tensor, format: Format, inputs: Inputs, inherited: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[N, K] -> the file's bytes [N, row bytes], and the weights that they decode to."""
    encoder, size, (rows, columns) = Encoder(format, backend), format.group_size, weights.shape
    groups, factor = (inputs.order[::size] // size).tolist(), inputs.factor
    weights = weights.contiguous()
    shared, fields = None, {}
    if encoder.two_level:
        importance = normalized(factor.square().sum(1))[inputs.order.argsort()]
        shared = encoder.shared(encoder.ideal(weights.view(-1, size), importance.view(-1, size)))
        fields = half_fields(shared)

    errors, decoded = weights.new_empty(rows, columns), torch.empty_like(weights)  # the first in `order`
    parts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for start, group in zip(range(columns - size, -1, -size), reversed(groups), strict=True):
        now, later, own = slice(start, start + size), slice(start + size, None), slice(group * size, (group + 1) * size)
        owed = errors[:, later] @ factor[later, now] + (0 if inherited is None else inherited[:, now])
        target = (weights[:, own] + _solve(factor[now, now], owed, upper=False)).contiguous()
        importance = normalized(factor[now, now].square().sum(1))[None]
        scales, line = encoder.choose(target, importance, shared and _of_block(shared, rows, group // encoder.groups))
        numbers, codes = encoder.round(target, importance, line)
        decoded[:, own] = line.scale[:, None] * codes + (0 if line.offset is None else line.offset[:, None])
        errors[:, now] = weights[:, own] - decoded[:, own]
        for name, values in (scales | numbers).items():
            parts[name][group] = values
    fields |= {name: torch.stack([part[group] for group in sorted(part)], 1) for name, part in parts.items()}
    return encoder.pack(fields).view(rows, -1), decoded


def _of_block(shared: Line, rows: int, block: int) -> Line:
    offset = None if shared.offset is None else shared.offset.view(rows, -1)[:, block]
    return Line(shared.scale.view(rows, -1)[:, block], offset)


def _solve(triangle: Tensor, products: Tensor, upper: bool) -> Tensor:
    """The X for which X triangle = products."""
    solution: Tensor = torch.linalg.solve_triangular(triangle, products, upper=upper, left=False)
    return solution
