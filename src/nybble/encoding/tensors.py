"""Quantises one tensor."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble import backends, formats
from nybble.backends import Device
from nybble.encoding.rows import check_range, normalized, row_ranges
from nybble.errors import InputError
from nybble.formats import Format
from nybble.tensor import QTensor


def quantize(
    tensor: Tensor | npt.NDArray[np.floating],
    format: str | Format,
    importance: Tensor | npt.NDArray[np.floating] | None = None,
    *,
    device: Device | None = None,
) -> QTensor:
    """Float weights [..., K] in `format`, with the least squared error that the search finds.

    `importance` weights each column's error: [K], or [E, K] for experts [E, N, K]. The mean square of each input is
    the usual choice. The search runs on `device`, and the result lies there; by default that is the tensor's.
    """
    format, weights = formats.named(format), _as_tensor(tensor)
    shape = tuple(weights.shape)
    if format not in formats.WEIGHTS:
        raise InputError(f"format {format.name} does not hold weights")
    if not weights.is_floating_point() or not shape or not weights.numel():
        raise InputError(f"tensor is {weights.dtype} of shape {shape}, and must hold floating-point weights")
    if shape[-1] % format.block_size:
        raise InputError(f"rows of {shape[-1]} weights are not whole {format.name} blocks of {format.block_size}")
    columns = torch.ones(shape[-1]) if importance is None else _as_tensor(importance)
    if columns.shape not in (shape[-1:], shape[:-2] + shape[-1:]):
        raise InputError(f"importance has the shape {tuple(columns.shape)}, which does not fit weights of {shape}")
    if not (columns.isfinite() & (columns >= 0)).all():
        raise InputError("importance must be finite and not negative")

    backend = backends.resolve(weights.device if device is None else device)
    search, columns = backend.search(torch.get_num_threads()), columns.reshape(-1, shape[-1]).double().cpu()
    matrices = weights.reshape(len(columns), -1, shape[-1])
    data = np.empty((*matrices.shape[:2], format.row_bytes(shape[-1])), np.uint8)
    for matrix, w, out in zip(matrices, map(normalized, columns.numpy()), data, strict=True):
        for rows in row_ranges(search, *matrix.shape):
            x = matrix[rows].to(backend.device, torch.float32)
            check_range("tensor", x, format, InputError)
            out[rows] = search.encode(format, x, w)
    return QTensor.from_bytes(data, format, shape, backend)


def _as_tensor(values: Tensor | npt.NDArray[np.floating]) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
