"""Quantises one tensor."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble import backends, formats
from nybble.backends import Backend, Device
from nybble.encoding.encoder import Encoder
from nybble.errors import InputError
from nybble.formats import Format, Plain
from nybble.tensor import QTensor

_LEAST_IMPORTANCE = 1e-6  # of the mean: a column that no input ever reached still keeps its rough value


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
    columns = columns.reshape(-1, shape[-1])
    pieces = [
        encode_rows(backend, "tensor", matrix[rows], format, weight)
        for matrix, weight in zip(weights.reshape(len(columns), -1, shape[-1]), columns, strict=True)
        for rows in row_ranges(len(matrix), shape[-1], backend.device)
    ]
    return QTensor.from_bytes(np.concatenate(pieces), format, shape, backend)


def row_ranges(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Enough weights at a time to keep the device busy, and few enough for the search's temporaries."""
    weights = max(1 << 20, torch.get_num_threads() << 18) if device.type == "cpu" else 1 << 24
    step = max(1, weights // max(1, columns))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def encode_rows(
    backend: Backend, name: str, rows: Tensor, format: Format, importance: Tensor | None = None
) -> npt.NDArray[np.uint8]:
    """Floats [N, K] and importance [K] -> the file's bytes [N, row bytes]. `name` is for error messages."""
    rows = rows.to(backend.device, torch.float32).contiguous()
    check_range(name, rows, format)
    if isinstance(format.code, Plain):
        return rows.to(getattr(torch, format.code.dtype)).cpu().view(torch.uint8).numpy()
    w = rows.new_ones(rows.shape[-1]) if importance is None else normalized(importance.to(rows.device))
    encoder = Encoder(format, backend)
    fields = encoder.encode(rows.view(-1, format.group_size), w.view(-1, format.group_size))
    return encoder.pack(fields).view(len(rows), -1).numpy()


def check_range(name: str, weights: Tensor, format: Format) -> None:
    """A format's scales are float16 or smaller, so weights of more than about that range would be cut off."""
    least, most = (float(extreme) for extreme in weights.aminmax())
    if not -torch.inf < least <= most < torch.inf:
        raise InputError(f"{name} holds NaN or infinite weights")
    if format.name not in ("F32", "BF16") and max(most, -least) > torch.finfo(torch.float16).max:
        raise InputError(f"{name} holds a weight of {max(most, -least):.3g}, which is too large for {format.name}")


def normalized(importance: Tensor) -> Tensor:
    """[..., K] -> float32, positive and at most about 1."""
    importance = importance.double()
    importance = (importance / importance.amax(-1, keepdim=True)).nan_to_num(1)
    return (importance + _LEAST_IMPORTANCE * importance.mean(-1, keepdim=True)).float()


def _as_tensor(values: Tensor | npt.NDArray[np.floating]) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
