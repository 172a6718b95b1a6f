"""A step's batches as a flat list of tensors, to cross to another device or process."""

from collections.abc import Sequence

from torch import Tensor

from nybble.backends.records import Batch


def flattened(batches: Sequence[Batch]) -> list[Tensor]:
    first = batches[0]
    return [first.positions, first.owners, first.starts, first.slots, *(batch.pages for batch in batches)]


def rebuilt(tensors: Sequence[Tensor], longest: int) -> list[Batch]:
    positions, owners, starts, slots, *tables = tensors
    return [Batch(positions, owners, starts, pages, slots, longest) for pages in tables]
