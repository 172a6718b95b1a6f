"""The encoders' kernels in plain PyTorch, which GPUs run too. `codebook` gives the shapes."""

import torch
from torch import Tensor

from nybble.backends.codebook import LEAST_SCALE, Codebook, Sums, packing_moves
from nybble.formats import Format, Grid, Integer
from nybble.formats.codec import denormalize, normal_bytes

_DISTANCES = 1 << 26  # held at once


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's least and greatest weight."""
    return x.amin(1), x.amax(1)


def best_candidate(
    book: Codebook, x: Tensor, w: Tensor, scales: Tensor, offsets: Tensor | None, refit: bool
) -> tuple[Tensor, Sums]:
    """Of the scales and offsets [C, G], which one leaves each group the least error, and the sums that it gives.

    With `refit`, a candidate is judged by the error left after `Sums.step`. Without offsets, only the first three
    sums are defined.
    """
    w = w.repeat(len(x) // len(w), 1)
    errors, candidates = [], []
    for index, scale in enumerate(scales):
        offset = None if offsets is None else offsets[index]
        c = round_to_codes(book, x, w, scale, offset)[1]
        r = x - scale[:, None] * c - (0 if offset is None else offset[:, None])
        sums = Sums(*(product.sum(1) for product in (w * r * r, w * r * c, w * c * c, w * r, w * c, w)))
        scale_step, offset_step = sums.step(offsets is not None)
        errors.append(sums.rr - refit * (scale_step * sums.rc + offset_step * sums.r))
        candidates.append(torch.stack(sums))
    choice = torch.stack(errors).argmin(0)
    return choice, Sums(*torch.stack(candidates).take_along_dim(choice[None, None], 0)[0])


def round_to_codes(book: Codebook, x: Tensor, w: Tensor, scale: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """For a scale and offset [G]: the stored numbers, int32 [G, n], and the codes that they stand for.

    On a grid, a weight's number is twice the index of its vector, plus its sign bit.
    """
    inverse = scale.reciprocal().where(scale.abs() > LEAST_SCALE, 0)
    targets = (x if offset is None else x - offset[:, None]) * inverse[:, None]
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


def pack_blocks(format: Format, fields: dict[str, Tensor]) -> Tensor:
    """int32 [blocks, values] for each field -> uint8 [blocks, block bytes], on the CPU."""
    blocks = fields["q"].new_zeros(len(fields["q"]), normal_bytes(format))
    for name, values in fields.items():
        index, byte, shift, mask = packing_moves(format, name).to(values.device).T
        blocks.index_add_(1, byte, (values[:, index] & mask) << shift >> 16)
    return torch.from_numpy(denormalize(format, blocks.byte().cpu().numpy()))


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
    """Of all the grid's vectors, where the CPU's kernel tries only some."""
    vectors = torch.tensor(book.vectors, dtype=torch.float32, device=targets.device)
    count, width = vectors.shape
    terms = torch.cat([w.view(-1, width), (-2 * w * targets).view(-1, width)], 1)
    powers = torch.cat([vectors.square(), vectors], 1).T
    indices = torch.cat([(part @ powers).argmin(1) for part in torch.split(terms, _DISTANCES // count)])
    return indices.repeat_interleave(width).view(targets.shape), vectors[indices].view(targets.shape)
