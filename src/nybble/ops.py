"""The public operations. Each checks its arguments, then runs on the back end that holds the weights."""

from typing import get_args

import torch
from torch import Tensor

from nybble import backends
from nybble.backends.records import Activation, Precision, Projection, Routing
from nybble.errors import InputError
from nybble.tensor import QTensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int32, torch.int64)


def linear(x: Tensor, w: QTensor, bias: Tensor | None = None, *, precision: Precision = "fast") -> Tensor:
    """x w^T + bias: [..., K] and [N, K] -> [..., N], in x's dtype."""
    _check_weights("w", w, ranks=(2,))
    rows = _rows(x, w)
    if bias is not None:
        _check_tensor("bias", bias, _FLOATS, w.device)
        _require(bias.shape == w.shape[:1], f"bias has shape {tuple(bias.shape)}, but w has {w.shape[0]} rows")
        bias = bias.detach().float().contiguous()
    y = backends.resolve(w.backend, precision=precision).linear(rows, [Projection(w.matrix, bias)])
    return y.view(*x.shape[:-1], w.shape[0]).to(x.dtype)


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
    _check_weights("gate", gate, ranks=(2 if ids is None else 3,))
    _check_weights("up", up, ranks=(gate.ndim,))
    _require(up.shape == gate.shape, f"up has shape {tuple(up.shape)}, but gate has {tuple(gate.shape)}")
    same_place = type(up.backend) is type(gate.backend) and up.device == gate.device
    _require(same_place, f"up is on {up.backend.describe()}, but gate is on {gate.backend.describe()}")
    _require(activation in get_args(Activation), f"activation is {activation!r}, not one of {get_args(Activation)}")
    rows, routing = (_rows(x, gate), None) if ids is None else _routed(x, gate, ids)
    backend = backends.resolve(gate.backend, precision=precision)
    y = backend.glu(rows, Projection(gate.matrix), Projection(up.matrix), activation, routing=routing)
    return y.view(*(x.shape[:-1] if ids is None else ids.shape), gate.shape[-2]).to(x.dtype)


def experts(x: Tensor, w: QTensor, ids: Tensor, *, precision: Precision = "fast") -> Tensor:
    """x [T, K] or [T, k, K], w [E, N, K] and ids [T, k] -> [T, k, N]. An id out of range gives zeros."""
    _check_weights("w", w, ranks=(3,))
    rows, routing = _routed(x, w, ids)
    backend = backends.resolve(w.backend, precision=precision)
    return backend.linear(rows, [Projection(w.matrix)], routing=routing).to(x.dtype)


def route(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """[T, E] -> the ids [T, top] of each token's largest logits, and the softmax over those."""
    _check_tensor("logits", logits, _FLOATS)
    _require(logits.ndim == 2, f"logits has shape {tuple(logits.shape)}, and must be [tokens, experts]")
    _require(1 <= top <= logits.shape[1], f"top is {top}, but there are {logits.shape[1]} experts")
    routing = backends.resolve(logits.device).route(logits.detach().float().contiguous(), top)
    assert routing.weights is not None
    return routing.ids, routing.weights.to(logits.dtype)


def embedding(ids: Tensor, w: QTensor) -> Tensor:
    """[...] and [N, K] -> float32 [..., K]. An id out of range gives zeros."""
    _check_weights("w", w, ranks=(2,))
    return w.backend.embedding(_indices(ids, w).flatten(), w.matrix).view(*ids.shape, w.shape[1])


def _rows(x: Tensor, w: QTensor) -> Tensor:
    _check_tensor("x", x, _FLOATS, w.device)
    _require(x.shape[-1:] == w.shape[-1:], f"x has shape {tuple(x.shape)}, but the weights have {w.shape[-1]} columns")
    _require(not (x.requires_grad and torch.is_grad_enabled()), "x requires a gradient, which nybble does not compute")
    return x.float().reshape(x.shape[:-1].numel(), x.shape[-1]).contiguous()


def _routed(x: Tensor, w: QTensor, ids: Tensor) -> tuple[Tensor, Routing]:
    rows, indices = _rows(x, w), _indices(ids, w)
    fits = ids.ndim == 2 and x.shape[:-1] in (ids.shape[:1], ids.shape)
    _require(fits, f"ids has shape {tuple(ids.shape)} and x {tuple(x.shape)}; they must be [T, k] and [T, (k,) K]")
    return rows.view(x.shape), Routing(indices)


def _indices(ids: Tensor, w: QTensor) -> Tensor:
    _check_tensor("ids", ids, _INTEGERS, w.device)
    # Narrowing alone could wrap a large id into range.
    return (ids if ids.dtype == torch.int32 else ids.clamp(-1, w.shape[0]).int()).contiguous()


def _check_weights(name: str, w: QTensor, ranks: tuple[int, ...]) -> None:
    _require(isinstance(w, QTensor), f"{name} is a {type(w).__name__}, and must be a QTensor")
    _require(w.ndim in ranks, f"{name} has shape {tuple(w.shape)}, and must have {ranks[0]} axes")


def _check_tensor(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    _require(isinstance(x, Tensor), f"{name} is a {type(x).__name__}, and must be a torch.Tensor")
    _require(x.dtype in dtypes, f"{name} is {x.dtype}, and must be one of {dtypes}")
    _require(device in (None, x.device), f"{name} is on {x.device}, but the weights are on {device}")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InputError(message)
