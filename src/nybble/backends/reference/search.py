"""The encoders in plain PyTorch. A GPU replaces the two steps that visit every weight for each candidate.

Those take G groups of n weights, `x` [G, n], and their importance `w` [P, n], of which group g uses row g % P.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble.backends.codebook import LEAST_SCALE, Codebook
from nybble.backends.encoder import Candidates, Encoder, Line, Sums
from nybble.formats import Format, Grid, Integer, Plain
from nybble.formats.bits import Array
from nybble.formats.codec import denormalize, normal_bytes

_DISTANCES = 1 << 26  # held at once


class ReferenceSearch:
    """A `Search` on any of PyTorch's devices."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.weights_at_once = device, 1 << (20 if device.type == "cpu" else 24)

    def encode(self, format: Format, x: Array, w: Array, shared: Array = None) -> npt.NDArray[np.uint8]:
        return self.blocks(format, self.placed(x), self.placed(w), shared).cpu().numpy()

    def approximate(self, format: Format, x: Array, w: Array, shared: Array = None) -> Tensor:
        groups = _Groups(self, format, self.placed(x).contiguous(), self.placed(w))
        scale, offset = line = groups.choose(None if shared is None else Line(*shared.T))[1]
        weights: Tensor = scale[:, None] * self.round_to_codes(groups.book, groups.x, groups.w, line)[1]
        return weights if offset is None else weights + offset[:, None]

    def placed(self, values: Array) -> Tensor:
        return values if isinstance(values, Tensor) else torch.tensor(values, device=self.device)

    def blocks(self, format: Format, x: Tensor, w: Tensor, shared: Tensor | None) -> Tensor:
        """`encode`, with the result on the device."""
        x = (x.view(torch.bfloat16) if x.dtype == torch.int16 else x).float().contiguous()
        if isinstance(format.code, Plain):
            return x.to(getattr(torch, format.code.dtype)).view(torch.uint8)
        groups = _Groups(self, format, x, w)
        given = None if shared is None else Line(*shared.reshape(-1, 2).repeat_interleave(groups.in_block, 0).T)
        fields, line = groups.choose(given)
        fields["q"] = self.round_to_codes(groups.book, groups.x, groups.w, line)[0]
        blocks = x.new_zeros(x.numel() // format.block_size, normal_bytes(format), dtype=torch.int32)
        for name, (index, byte, shift, mask) in _moves(groups.book, self.device).items():
            values = fields[name].half().view(torch.int16) if name in "dm" else fields[name]
            blocks.index_add_(1, byte, (values.int().view(len(blocks), -1)[:, index] & mask) << shift >> 16)
        stored: Tensor = denormalize(format, blocks.byte(), partial(torch.as_tensor, device=self.device))
        return stored.reshape(len(x), -1)

    def best_candidate(self, book: Codebook, x: Tensor, w: Tensor, lines: Line, refit: bool) -> tuple[Tensor, Sums]:
        """As `Encoder.best`, for scales and offsets [C, G]. It gives each group's candidate by its index."""
        w = w.repeat(len(x) // len(w), 1)
        errors, candidates = [], []
        for index, scale in enumerate(lines.scale):
            offset = None if lines.offset is None else lines.offset[index]
            c = self.round_to_codes(book, x, w, Line(scale, offset))[1]
            r = x - scale[:, None] * c - (0 if offset is None else offset[:, None])
            products = [w * r * r, w * r * c, w * c * c] + ([] if offset is None else [w * r, w * c, w])
            candidates.append(sums := torch.stack(products).sum(2))
            errors.append(Sums(*sums).least_error(torch.where) if refit else sums[0])
        choice = torch.stack(errors).argmin(0)
        return choice, Sums(*torch.stack(candidates).take_along_dim(choice[None, None], 0)[0])

    def round_to_codes(self, book: Codebook, x: Tensor, w: Tensor, line: Line) -> tuple[Tensor, Tensor]:
        """For a scale and offset [G]: the stored numbers, int32 [G, n], and the codes that they stand for."""
        inverse = line.scale.reciprocal().where(line.scale.abs() > LEAST_SCALE, 0)
        targets = (x if line.offset is None else x - line.offset[:, None]) * inverse[:, None]
        if isinstance(book.format.code, Grid):
            w = w.repeat(len(x) // len(w), 1)
            numbers, codes = _round_to_grid(book, targets.reshape(-1, book.span), w.view(-1, book.span))
            return numbers.view(x.shape).int(), codes.view(x.shape)
        if isinstance(book.format.code, Integer):
            steps = targets.clamp_(book.low, book.high).sub_(book.low).round_()
            return steps.int().add_(book.numbers[book.low]), steps.add_(book.low)
        table, stored = x.new_tensor([*book.numbers]), x.new_tensor([*book.numbers.values()], dtype=torch.int32)
        ranks = torch.bucketize(targets, (table[1:] + table[:-1]) / 2, out_int32=True)
        return stored[ranks], table[ranks]


class _Groups(Encoder):
    def __init__(self, search: ReferenceSearch, format: Format, x: Tensor, w: Tensor) -> None:
        super().__init__(format)
        self.search, self.x, self.w = search, x.view(-1, format.group_size), w.view(-1, format.group_size)
        self.in_block = format.block_size // format.group_size

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition, a, b)

    def to_half(self, values: Tensor) -> Tensor:
        return values.half().float()

    def take(self, table: tuple[float, ...], indices: Tensor) -> Tensor:
        return _constant(table, indices.device)[indices.long()]

    def over_blocks(self, values: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        values = values.view(-1, self.in_block)
        while values.shape[1] > 1:
            values = combine(*values.chunk(2, 1))
        return values.expand(-1, self.in_block).flatten()

    def extremes(self) -> tuple[Tensor, Tensor]:
        return self.x.amin(1), self.x.amax(1)

    def best(self, candidates: Candidates, line: Callable[..., Line], refit: bool) -> tuple[list[Tensor], Sums]:
        columns = _constant(candidates, self.x.device).T
        choice, sums = self.search.best_candidate(self.book, self.x, self.w, line(*columns[:, :, None]), refit)
        return list(columns[:, choice]), sums


# A copy to the device would wait for all the work before it.
@cache
def _constant(values: tuple[float, ...] | Candidates, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def _moves(book: Codebook, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(moves.T.copy(), device=device) for name, moves in book.moves.items()}


def _round_to_grid(book: Codebook, targets: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    if book.shift:
        (clear, codes), (set_, shifted) = (_nearest(book, targets - shift, w) for shift in (0, book.shift))
        shifted += book.shift
        signs = (w * ((targets - shifted).square() - (targets - codes).square())).sum(1, keepdim=True) < 0
        return torch.where(signs, 2 * set_ + 1, 2 * clear), torch.where(signs, shifted, codes)
    signs, sizes = targets < 0, targets.abs()
    if book.parity:
        cost = w * sizes * (sizes + 2 * book.low).clamp(min=4 * book.low)
        signs ^= torch.zeros_like(signs).scatter_(1, cost.argmin(1, keepdim=True), signs.sum(1, keepdim=True) % 2 == 1)
    indices, codes = _nearest(book, targets.where(~signs, -targets), w)
    return 2 * indices + signs, codes.where(~signs, -codes)


def _nearest(book: Codebook, targets: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """Of all the grid's vectors, where the kernels try only some."""
    vectors = torch.tensor(book.vectors, dtype=torch.float32, device=targets.device)
    count, width = vectors.shape
    terms = torch.cat([w.view(-1, width), (-2 * w * targets).view(-1, width)], 1)
    powers = torch.cat([vectors.square(), vectors], 1).T
    indices = torch.cat([(part @ powers).argmin(1) for part in torch.split(terms, _DISTANCES // count)])
    return indices.repeat_interleave(width).view(targets.shape), vectors[indices].view(targets.shape)
