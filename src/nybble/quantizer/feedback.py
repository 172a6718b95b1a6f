"""Quantises a matrix so that its outputs, rather than its weights, stay close: GPTQ, a group of columns at a time.

With the inputs' second moments H = L L^T, weight errors E cost |E L + Z|^2, where Z stands for the errors that the
outputs already carry. L is triangular, so going from the last columns to the first, each group can aim at a target
that cancels what it can of the errors so far. Taking whole groups lets the ordinary search choose their scales.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nybble.backends.encoder import Search, has_shared
from nybble.encoding.rows import halves_of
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
    search: Search, weights: Tensor, format: Format, inputs: Inputs, inherited: Tensor | None = None
) -> tuple[NDArray[np.uint8], Tensor]:
    """[N, K] -> the file's bytes [N, row bytes], and the weights that they decode to."""
    size, factor, columns = format.group_size, inputs.factor, weights.shape[1]
    groups, places = (inputs.order[::size] // size).tolist(), inputs.order.argsort()
    squares = factor.view(len(groups), size, len(groups), size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    importance = _shares(squares.square().sum(2)).flatten()[places]
    shared = _shared(search, weights, format, _shares(factor.square().sum(1))[places]) if has_shared(format) else None

    errors, targets, decoded = (weights.new_empty(weights.shape) for _ in range(3))  # the first in `order`
    for start, group in zip(range(columns - size, -1, -size), reversed(groups), strict=True):
        now, later, own = slice(start, start + size), slice(start + size, None), slice(group * size, (group + 1) * size)
        owed = errors[:, later] @ factor[later, now] + (0 if inherited is None else inherited[:, now])
        targets[:, own] = target = weights[:, own] + _solve(factor[now, now], owed, upper=False)
        halves = None if shared is None else shared[:, own.start // format.block_size]
        decoded[:, own] = torch.as_tensor(search.approximate(format, target, importance[own], halves))
        errors[:, now] = weights[:, own] - decoded[:, own]
    return search.encode(format, targets, importance, shared), decoded  # it makes the same choices again


def _shared(search: Search, weights: Tensor, format: Format, importance: Tensor) -> Tensor:
    """[N, blocks, 2]: the d and m that the weights get without feedback."""
    halves = halves_of(format, search.encode(format, weights, importance))
    return weights.new_tensor(halves).view(len(weights), -1, 2)


def _shares(importance: Tensor) -> Tensor:
    return importance / importance.amax(-1, keepdim=True)


def _solve(triangle: Tensor, products: Tensor, upper: bool) -> Tensor:
    """The X for which X triangle = products."""
    solution: Tensor = torch.linalg.solve_triangular(triangle, products, upper=upper, left=False)
    return solution
