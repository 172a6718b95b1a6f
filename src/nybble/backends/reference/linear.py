"""Projections, norms and mixtures of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble.backends.records import CLAMP, CLAMPED_SLOPE, Activation, Norm, Projection, Routing
from nybble.backends.reference.weights import decode


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def project(x: Tensor, projection: Projection, routing: Routing | None) -> Tensor:
    matrix, bias, scale = projection
    if routing is None:
        y = x @ decode(matrix.streams[0], matrix.format).T
        y = y if scale is None else y * scale
        return y if bias is None else y + bias

    ids = routing.ids
    x = (x[:, None] if x.ndim == 2 else x).expand(*ids.shape, -1)
    y = x.new_zeros(*ids.shape, matrix.rows)
    for expert in set(ids.flatten().tolist()) & set(range(matrix.shape[0])):
        part = x[ids == expert] @ decode(matrix.streams[0][expert], matrix.format).T
        part = part if scale is None else part * scale[expert]
        y[ids == expert] = part if bias is None else part + bias[expert]
    return y


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == "clamped":
        gate = gate.clamp(max=CLAMP)
        return gate * torch.sigmoid(CLAMPED_SLOPE * gate) * (up.clamp(-CLAMP, CLAMP) + 1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def route(logits: Tensor, top: int) -> Routing:
    values, ids = logits.sort(dim=-1, descending=True, stable=True)
    return Routing(ids[:, :top].int().contiguous(), values[:, :top].softmax(-1))
