"""The operations of ggml that PyTorch lacks in that form. They run on any device, and autograd sees through them."""

from collections.abc import Sequence
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble import backends, formats
from nybble.backends.reference import attention, linear
from nybble.encoding.tensors import quantize
from nybble.errors import InputError
from nybble.formats import Format
from nybble.ops.checks import FLOATS, INTEGERS, check_tensor, is_watched
from nybble.tensor import QTensor

_NUMBERS = (*FLOATS, torch.float64, torch.int8, torch.int16, *INTEGERS)


def route(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """[T, E] -> the ids [T, top] of each token's largest logits, and the softmax over those."""
    check_tensor("logits", logits, FLOATS)
    if logits.ndim != 2:
        raise InputError(f"logits has shape {tuple(logits.shape)}, and must be [tokens, experts]")
    if not 1 <= top <= logits.shape[1]:
        raise InputError(f"top is {top}, but there are {logits.shape[1]} experts")
    run = linear.route if is_watched(logits) else backends.resolve(logits.device).route
    routing = run(logits.float().contiguous(), top)
    assert routing.weights is not None
    return routing.ids, routing.weights.to(logits.dtype)


def hadamard(x: Tensor, size: int | None = None) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of each `size` values of the last axis, by default all of them."""
    _check_rows("x", x, FLOATS)
    size = x.shape[-1] if size is None else size
    if size < 1 or size & (size - 1) or x.shape[-1] % size:
        raise InputError(f"size is {size}, and must be a power of two that divides x's rows of {x.shape[-1]}")
    if is_watched(x):
        return attention.hadamard(x.float(), size).to(x.dtype)
    return backends.resolve(x.device).hadamard(x.contiguous().view(-1, size)).view(x.shape)


def copy(
    source: Tensor | QTensor, target: Tensor | torch.dtype | str | Format, shape: Sequence[int] | None = None
) -> Tensor | QTensor:
    """The source's values, in row-major order, in another type or shape. Floats become integers by truncation.

    A tensor as `target` is filled, whatever its shape and strides. A dtype gives a new tensor, and a format a QTensor.
    """
    if not isinstance(source, QTensor):
        check_tensor("source", source, _NUMBERS)
    if isinstance(target, Tensor) and shape is not None:
        raise InputError("shape is for a dtype or format as the target; a tensor has its own")
    shape = tuple(target.shape if isinstance(target, Tensor) else source.shape if shape is None else shape)
    if prod(shape) != prod(source.shape) or min(shape, default=0) < 0:
        raise InputError(f"source has shape {tuple(source.shape)}, which does not fill a target of {shape}")
    if isinstance(target, Tensor | torch.dtype):
        values = _values(source).reshape(shape)
        if isinstance(target, Tensor):
            return target.copy_(values.clone() if values.device == target.device else values)  # they may overlap
        return values.to(target, memory_format=torch.contiguous_format, copy=True)
    if not isinstance(target, str | Format):
        raise InputError(f"target is a {type(target).__name__}, and must be a torch.Tensor, a dtype or a format")
    if isinstance(source, QTensor) and source.format == formats.named(target):
        return QTensor.from_bytes(source.file_rows(), target, shape, source.backend)
    device = source.backend if isinstance(source, QTensor) else source.device
    return quantize(_values(source).reshape(shape).float(), target, device=device)


def acc(x: Tensor, y: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
    """A copy of x, with y added to the view of it that has y's shape. Strides and offset count x's elements."""
    check_tensor("x", x, FLOATS)
    check_tensor("y", y, FLOATS, x.device)
    if len(strides) != y.ndim or min((*strides, offset)) < 0:
        raise InputError(f"strides are {tuple(strides)} and offset {offset}: y needs {y.ndim} strides, none negative")
    span = 1
    for stride, size in sorted(zip(strides, y.shape, strict=True)) if y.numel() else ():
        if size > 1 and stride < span:
            raise InputError(f"strides {tuple(strides)} make the view of shape {tuple(y.shape)} overlap itself")
        span += stride * (size - 1)
    if y.numel() and offset + span > x.numel():
        raise InputError(f"offset and strides reach element {offset + span - 1}, but x has {x.numel()}")
    total = x.clone(memory_format=torch.contiguous_format)
    total.as_strided(y.shape, strides, offset).add_(y)
    return total


def col2im_1d(columns: Tensor, stride: int, channels: int, padding: int = 0) -> Tensor:
    """[T, channels * taps] -> [channels, (T - 1) * stride + taps - 2 * padding]: the sum of overlapping windows."""
    check_tensor("columns", columns, FLOATS)
    if stride < 1 or channels < 1 or padding < 0:
        raise InputError(f"stride, channels and padding are {stride, channels, padding}; the least are (1, 1, 0)")
    if columns.ndim != 2 or not columns.numel() or columns.shape[1] % channels:
        raise InputError(f"columns has shape {tuple(columns.shape)}, and must be [T, {channels} * taps]")
    taps = columns.shape[1] // channels
    if (length := (len(columns) - 1) * stride + taps - 2 * padding) < 1:
        raise InputError(f"padding is {padding}, which leaves nothing of a signal of {length + 2 * padding}")
    signal = F.fold(columns.T.float(), (1, length), (1, taps), padding=(0, padding), stride=(1, stride))
    return signal[:, 0].to(columns.dtype)


def argsort(x: Tensor, descending: bool = False) -> Tensor:
    """The int32 indices that sort each row. Equal values keep their order."""
    _check_rows("x", x, _NUMBERS)
    return x.argsort(dim=-1, descending=descending, stable=True).int()


def cross_entropy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The float32 mean over rows of -sum(labels * log_softmax(logits)). A label of 0 may have a logit of -inf."""
    _check_labels(logits, labels)
    surprises = -logits.float().log_softmax(-1)
    return (labels * surprises.masked_fill(surprises.isinf() & (labels == 0), 0)).sum(-1).mean()


def cross_entropy_loss_back(gradient: Tensor | float, logits: Tensor, labels: Tensor) -> Tensor:
    """gradient * (softmax(logits) - labels) / rows. Where each row of labels sums to 1, that is autograd's result."""
    _check_labels(logits, labels)
    if isinstance(gradient, Tensor) and gradient.numel() != 1:
        raise InputError(f"gradient has shape {tuple(gradient.shape)}, and must be one number")
    slopes = (logits.float().softmax(-1) - labels) / prod(logits.shape[:-1])
    return (slopes * gradient).view(logits.shape).to(logits.dtype)


def _values(source: Tensor | QTensor) -> Tensor:
    return source.dequantize() if isinstance(source, QTensor) else source


def _check_rows(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, x, dtypes)
    if not x.ndim:
        raise InputError(f"{name} has no axes, and must have rows")


def _check_labels(logits: Tensor, labels: Tensor) -> None:
    _check_rows("logits", logits, FLOATS)
    check_tensor("labels", labels, FLOATS, logits.device)
    if labels.shape != logits.shape:
        raise InputError(f"labels has shape {tuple(labels.shape)}, but logits has {tuple(logits.shape)}")
