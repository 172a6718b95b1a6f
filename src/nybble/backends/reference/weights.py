"""Weights stay as the file has them, and are decoded for each use."""

from functools import partial
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from nybble import formats
from nybble.backends.records import Matrix

_WEIGHTS_AT_ONCE = 1 << 22  # bounds the decoder's temporaries


def store(data: npt.NDArray[Any], format: formats.Format, shape: tuple[int, ...], device: torch.device) -> Matrix:
    return Matrix(format, shape, (torch.tensor(data, device=device),))


def decode(rows: Tensor, format: formats.Format) -> Tensor:
    """uint8 [..., row bytes] -> float32 [..., K]"""
    if isinstance(format.code, formats.Plain):
        values = rows.flatten().view(getattr(torch, format.code.dtype)) if rows.numel() else rows
        return values.to(torch.float32, copy=True).view(*rows.shape[:-1], rows.shape[-1] // format.block_bytes)
    chunks = torch.split(rows.reshape(-1, format.block_bytes), _WEIGHTS_AT_ONCE // format.block_size)
    constant = partial(torch.as_tensor, device=rows.device)
    weights = torch.cat([formats.decode(format, blocks, constant) for blocks in chunks])
    return weights.view(*rows.shape[:-1], rows.shape[-1] // format.block_bytes * format.block_size)


def embedding(ids: Tensor, matrix: Matrix, scale: float) -> Tensor:
    inside = ids.clamp(0, matrix.rows - 1)
    return torch.where((inside == ids)[:, None], decode(matrix.streams[0][inside], matrix.format) * scale, 0)
