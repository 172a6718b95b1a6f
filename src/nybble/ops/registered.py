"""The operations as `torch.library` sees them, with their shapes and gradients. Arguments are trusted.

An operator takes only tensors and plain values, so a weight comes as its streams and its `QTensor.signature`.
x is [T, K], or with ids [T, k] it may be [T, k, K] and there is no bias.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from nybble import backends
from nybble.backends import Backend
from nybble.backends.expanded import multiply_transposed
from nybble.backends.records import Activation, Matrix, Projection, Routing
from nybble.backends.reference.linear import activate
from nybble.ops.checks import is_watched
from nybble.tensor import SIGNATURES


def linear(
    x: Tensor, w: list[Tensor], signature: str, bias: Tensor | None, ids: Tensor | None, precision: str
) -> Tensor:
    backend, matrix = backend_for(signature, precision), _matrix(w, signature)
    if ids is None:
        return backend.product(x, matrix, bias)
    return backend.linear(_floats(x), [Projection(matrix)], routing=_routing(ids)).to(x.dtype)


def linear_transposed(y: Tensor, w: list[Tensor], signature: str, ids: Tensor | None, precision: str) -> Tensor:
    """[T, N] -> [T, K], or with ids [T, k, N] -> [T, k, K]: y times the weights, not their transpose."""
    backend, matrix = backend_for(signature, precision), _matrix(w, signature)
    if ids is None:
        return multiply_transposed(backend, y, matrix)
    chosen, visits = ids.flatten().sort(stable=True)
    starts = torch.searchsorted(chosen, torch.arange(matrix.shape[0] + 1, device=ids.device)).tolist()
    rows, x = y.flatten(0, 1), y.new_zeros(ids.numel(), matrix.columns)
    for expert, (start, end) in enumerate(pairwise(starts)):
        if end > start:
            x[visits[start:end]] = multiply_transposed(backend, rows[visits[start:end]], matrix, expert)
    return x.view(*ids.shape, matrix.columns)


def glu(
    x: Tensor,
    gate: list[Tensor],
    gate_signature: str,
    up: list[Tensor],
    up_signature: str,
    activation: str,
    ids: Tensor | None,
    precision: str,
) -> Tensor:
    gates, ups = Projection(_matrix(gate, gate_signature)), Projection(_matrix(up, up_signature))
    backend = backend_for(gate_signature, precision)
    return backend.glu(_floats(x), gates, ups, cast(Activation, activation), routing=_routing(ids)).to(x.dtype)


def embedding(ids: Tensor, w: list[Tensor], signature: str) -> Tensor:
    return SIGNATURES[signature].backend.embedding(ids.contiguous(), _matrix(w, signature))


@cache
def backend_for(signature: str, precision: str) -> Backend:
    return backends.resolve(SIGNATURES[signature].backend, precision=precision)


def _matrix(streams: list[Tensor], signature: str) -> Matrix:
    _, format, shape = SIGNATURES[signature]
    return Matrix(format, shape, tuple(streams))


def _floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _routing(ids: Tensor | None) -> Routing | None:
    return None if ids is None else Routing(ids.contiguous())


linear_op = torch.library.custom_op("nybble::linear", linear, mutates_args=())
linear_transposed_op = torch.library.custom_op("nybble::linear_transposed", linear_transposed, mutates_args=())
glu_op = torch.library.custom_op("nybble::glu", glu, mutates_args=())
embedding_op = torch.library.custom_op("nybble::embedding", embedding, mutates_args=())


# Shapes


def _like(x: Tensor, ids: Tensor | None, signature: str, axis: int) -> Tensor:
    return x.new_empty(*(x.shape[:1] if ids is None else ids.shape), SIGNATURES[signature].shape[axis])


linear_op.register_fake(lambda x, w, signature, bias, ids, precision: _like(x, ids, signature, -2))
linear_transposed_op.register_fake(lambda y, w, signature, ids, precision: _like(y, ids, signature, -1))
glu_op.register_fake(lambda x, gate, signature, up, _, activation, ids, precision: _like(x, ids, signature, -2))
embedding_op.register_fake(lambda ids, w, signature: _like(ids, None, signature, -1).float())


# Gradients. Weights are constants, so they are kept beside the saved tensors, which hooks may copy or offload.


def _input_gradient(y: Tensor, axes: int, w: list[Tensor], signature: str, ids: Tensor | None, precision: str) -> Any:
    x = (linear_transposed_op if is_watched(y) else linear_transposed)(y, w, signature, ids, precision)
    return x.sum(1) if x.ndim > axes else x  # one input served all of a token's experts


def _remember_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.axes, ctx.weight, ctx.precision = inputs[0].ndim, inputs[1:3], inputs[-1]
    ctx.save_for_backward(inputs[-2])


def _linear_backward(ctx: Any, y: Tensor) -> tuple[Any, ...]:
    (w, signature), (ids,) = ctx.weight, ctx.saved_tensors
    x = _input_gradient(y, ctx.axes, w, signature, ids, ctx.precision) if ctx.needs_input_grad[0] else None
    bias = y.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
    return x, [None] * len(w), None, bias, None, None


def _transposed_backward(ctx: Any, x: Tensor) -> tuple[Any, ...]:
    (w, signature), (ids,) = ctx.weight, ctx.saved_tensors
    return linear_op(x, w, signature, None, ids, ctx.precision), [None] * len(w), None, None, None


def _remember_glu(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weights, ctx.activation, ctx.precision = (inputs[1:3], inputs[3:5]), inputs[5], inputs[-1]
    ctx.save_for_backward(inputs[0], inputs[-2])


def _glu_backward(ctx: Any, y: Tensor) -> tuple[Any, ...]:
    """The fused kernel keeps neither product, so both are made again."""
    (x, ids), (gate, up), again = ctx.saved_tensors, ctx.weights, torch.is_grad_enabled()
    products = [linear_op(x.float(), w, signature, None, ids, ctx.precision) for w, signature in ctx.weights]
    with torch.enable_grad():
        gated, raised = (product.requires_grad_() for product in products)
        slopes = torch.autograd.grad(activate(gated, raised, ctx.activation), products, y.float(), create_graph=again)
    first, second = (
        _input_gradient(slope, x.ndim, w, signature, ids, ctx.precision)
        for slope, (w, signature) in zip(slopes, ctx.weights, strict=True)
    )
    return (first + second).to(x.dtype), [None] * len(gate[0]), None, [None] * len(up[0]), None, None, None, None


linear_op.register_autograd(_linear_backward, setup_context=_remember_linear)
linear_transposed_op.register_autograd(_transposed_backward, setup_context=_remember_linear)
glu_op.register_autograd(_glu_backward, setup_context=_remember_glu)


class EagerLinear(torch.autograd.Function):
    """`linear_op` for autograd alone. The operator costs the host more time than a GPU takes over most matrices."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = linear(*inputs)
        _remember_linear(ctx, inputs, y)
        return y.detach()  # autograd would not let a view be changed in place

    @staticmethod
    def backward(ctx: Any, y: Tensor) -> tuple[Any, ...]:
        x, _, *others = _linear_backward(ctx, y)
        return x, None, *others


class ExpandedLinear(torch.autograd.Function):
    """The leanest form, for a `Backend.expansion`. The host, and not the GPU, sets the pace of a training step."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, expand: Callable[[], Tensor]) -> Tensor:
        ctx.expand = expand
        return torch.nn.functional.linear(x, expand())

    @staticmethod
    def backward(ctx: Any, y: Tensor) -> tuple[Tensor, None]:
        return y @ ctx.expand(), None
