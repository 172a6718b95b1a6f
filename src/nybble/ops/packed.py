"""The operations on packed weights."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from nybble.backends.records import Activation, Precision
from nybble.errors import InputError
from nybble.ops import registered, replay
from nybble.ops.checks import (
    FLOATS,
    INTEGERS,
    check_choice,
    check_tensor,
    check_weights,
    is_traced,
    is_watched,
    needs_gradient,
)
from nybble.tensor import QTensor

_ACTIVATIONS, _PRECISIONS = get_args(Activation), get_args(Precision)


def linear(x: Tensor, w: QTensor, bias: Tensor | None = None, *, precision: Precision = "fast") -> Tensor:
    """x w^T + bias: [..., K] and [N, K] -> [..., N], in x's dtype."""
    check_weights("w", w, rank=2)
    x = _checked(x, w, precision)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, w.device)
        if bias.shape != w.shape[:1]:
            raise InputError(f"bias has shape {tuple(bias.shape)}, but w has {w.shape[0]} rows")
    if expand := _expansion(x, w, bias, precision):
        y: Tensor = registered.ExpandedLinear.apply(x, expand)
        return y if bias is None else y.add_(bias)
    run, rows = _linear_for(x, bias), _rows(x)
    if run is registered.linear and rows.is_cpu and rows.shape[0] == 1:
        y = replay.matvec(rows, w, bias, precision)
    else:
        y = run(rows, [*w.matrix.streams], w.signature, bias, None, precision)
    return y.view(*x.shape[:-1], w.shape[0])


def experts(x: Tensor, w: QTensor, ids: Tensor, *, precision: Precision = "fast") -> Tensor:
    """x [T, K] or [T, k, K], w [E, N, K] and ids [T, k] -> [T, k, N]. An id out of range gives zeros."""
    check_weights("w", w, rank=3)
    check_tensor("ids", ids, INTEGERS)
    rows, indices = _inputs(x, w, ids, precision)
    return _linear_for(rows, ids)(rows, [*w.matrix.streams], w.signature, None, indices, precision)


def glu(
    x: Tensor,
    gate: QTensor,
    up: QTensor,
    activation: Activation = "silu",
    *,
    ids: Tensor | None = None,
    precision: Precision = "fast",
) -> Tensor:
    """activation(x gate^T) * (x up^T), with the shapes of `linear`, or with `ids` those of `experts`."""
    check_weights("gate", gate, rank=2 if ids is None else 3)
    check_weights("up", up, rank=gate.ndim)
    if up.shape != gate.shape:
        raise InputError(f"up has shape {tuple(up.shape)}, but gate has {tuple(gate.shape)}")
    if type(up.backend) is not type(gate.backend) or up.device != gate.device:
        raise InputError(f"up is on {up.backend.describe()}, but gate is on {gate.backend.describe()}")
    check_choice("activation", activation, _ACTIVATIONS)
    rows, indices = _inputs(x, gate, ids, precision)
    run = registered.glu_op if is_watched(rows, ids) else registered.glu
    gates, ups = [*gate.matrix.streams], [*up.matrix.streams]
    y = run(rows, gates, gate.signature, ups, up.signature, activation, indices, precision)
    return y.view(*x.shape[:-1], gate.shape[0]) if ids is None else y


def embedding(ids: Tensor, w: QTensor) -> Tensor:
    """[...] and [N, K] -> float32 [..., K]. An id out of range gives zeros."""
    check_weights("w", w, rank=2)
    indices = _indices(ids, w).flatten()
    run = registered.embedding_op if is_watched(ids) else registered.embedding
    return run(indices, [*w.matrix.streams], w.signature).view(*ids.shape, w.shape[1])


def _linear_for(*tensors: Tensor | None) -> Callable[..., Tensor]:
    if is_traced(*tensors):
        return registered.linear_op
    return registered.EagerLinear.apply if needs_gradient(*tensors) else registered.linear


def _expansion(x: Tensor, w: QTensor, bias: Tensor | None, precision: Precision) -> Callable[[], Tensor] | None:
    if is_traced(x, bias):
        return None
    backend = registered.backend_for(w.signature, precision)
    return backend.expansion(w.matrix, x.numel() // (w.shape[1] or 1), x.dtype)


def _checked(x: Tensor, w: QTensor, precision: Precision) -> Tensor:
    """In autocast's type, if that is on."""
    check_tensor("x", x, FLOATS, w.device)
    check_choice("precision", precision, _PRECISIONS)
    if not x.ndim or x.shape[-1] != w.shape[-1]:
        raise InputError(f"x has shape {tuple(x.shape)}, but the weights have {w.shape[-1]} columns")
    kind = w.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def _inputs(x: Tensor, w: QTensor, ids: Tensor | None, precision: Precision) -> tuple[Tensor, Tensor | None]:
    x = _checked(x, w, precision)
    if ids is None:
        return _rows(x), None
    indices = _indices(ids, w)
    if ids.ndim != 2 or x.ndim not in (2, 3) or x.shape[:-1] != ids.shape[: x.ndim - 1]:
        raise InputError(f"ids has shape {tuple(ids.shape)} and x {tuple(x.shape)}, not [T, k] and [T, (k,) K]")
    return x, indices


def _indices(ids: Tensor, w: QTensor) -> Tensor:
    check_tensor("ids", ids, INTEGERS, w.device)
    return ids if ids.dtype == torch.int32 else ids.clamp(-1, w.shape[0]).int()  # narrowing alone could wrap into range
