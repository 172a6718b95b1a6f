"""PyTorch modules whose weights stay packed, and frozen."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nybble import formats, ops
from nybble.backends.records import Precision
from nybble.errors import InputError
from nybble.ops.checks import check_weights
from nybble.tensor import QTensor


class Weight(QTensor):
    """A module's QTensor. Like a Parameter it moves and loads in place, so modules that share one stay tied."""

    dtype = torch.float32  # of the floats that it stands for
    requires_grad = False

    @classmethod
    def of(cls, tensor: QTensor, dtype: torch.dtype | None = None) -> Self:
        weight = tensor if isinstance(tensor, cls) else cls(tensor.matrix, tensor.backend, tensor.shape)
        weight.dtype = dtype or weight.dtype
        return weight

    def assign(self, tensor: QTensor) -> None:
        QTensor.__init__(self, tensor.matrix, tensor.backend, tensor.shape)

    @property
    def data(self) -> Tensor:
        raise InputError("a packed weight cannot be changed or merged into; its values are in .dequantize()")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Tensor:
        """For a parent that reaches past its child for the weight, as an output layer that is tied does."""
        if function is not F.linear:
            raise InputError(f"{function.__name__} cannot take a packed weight; its values are in .dequantize()")
        return _linear(*args, **kwargs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"dtype": self.dtype}


class Packed(torch.nn.Module):
    """In a state dict, `weight` is the blocks as a GGUF file holds them, and `weight_type` is their type id."""

    weight: Any  # a Weight, where PyTorch's modules declare a Tensor
    scale: Tensor | None
    precision: Precision = "fast"

    def _start(self, weight: QTensor, rank: int, scale: Tensor | None) -> None:
        torch.nn.Module.__init__(self)  # and not that of PyTorch's layer, which would make a dense weight
        check_weights("weight", weight, rank)
        self.weight = Weight.of(weight)
        self.register_buffer("scale", scale)

    def _keep_bias(self, bias: Tensor | None) -> None:
        if bias is not None and bias.shape != self.weight.shape[:-1]:
            raise InputError(f"bias has shape {tuple(bias.shape)}, but weight has {tuple(self.weight.shape)}")
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias))

    def extra_repr(self) -> str:
        return repr(self.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self.weight
        probe = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if probe.device != weight.device:
            weight.assign(weight.to(probe.device))
        weight.dtype = probe.dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = torch.from_numpy(self.weight.file_rows())
        destination[f"{prefix}weight_type"] = torch.tensor(self.weight.format.id, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        found = {key: state.pop(key, None) for key in (f"{prefix}weight", f"{prefix}weight_type")}
        (blocks, type_id), weight = found.values(), self.weight
        missing += [key for key in found if found[key] is None]
        if blocks is not None:
            format = None if type_id is None else formats.BY_ID.get(int(type_id))
            if format and blocks.shape == (*weight.shape[:-1], format.row_bytes(weight.shape[-1])):
                weight.assign(QTensor.from_bytes(blocks, format, weight.shape, weight.backend))
            else:
                errors.append(f"{prefix}weight is not the blocks of a packed weight of shape {tuple(weight.shape)}")
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)


class Linear(Packed, torch.nn.Linear):
    """x weight^T * scale + bias, for a weight [N, K]"""

    def __init__(
        self, weight: QTensor, bias: Tensor | None = None, *, scale: Tensor | None = None, precision: Precision = "fast"
    ) -> None:
        self._start(weight, 2, scale)
        self._keep_bias(bias)
        (self.out_features, self.in_features), self.precision = weight.shape, precision

    def forward(self, input: Tensor) -> Tensor:
        if self.scale is None:
            return ops.linear(input, self.weight, self.bias, precision=self.precision)
        return _affine(ops.linear(input, self.weight, precision=self.precision), self.scale, self.bias)


class Embedding(Packed, torch.nn.Embedding):
    """Rows of a weight [N, K] times `scale`, in the module's dtype. An id out of range gives zeros."""

    def __init__(self, weight: QTensor, *, scale: Tensor | None = None) -> None:
        self._start(weight, 2, scale)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.max_norm, self.norm_type = None, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    def forward(self, input: Tensor) -> Tensor:
        return _affine(ops.embedding(input, self.weight).to(self.weight.dtype), self.scale, None)


class Experts(Packed):
    """A `Linear` for each expert: weight [E, N, K], bias [E, N] and scale [E]."""

    bias: Tensor | None

    def __init__(
        self, weight: QTensor, bias: Tensor | None = None, *, scale: Tensor | None = None, precision: Precision = "fast"
    ) -> None:
        self._start(weight, 3, scale)
        self._keep_bias(bias)
        self.precision = precision

    def forward(self, input: Tensor, ids: Tensor) -> Tensor:
        """[T, K] or [T, k, K], and [T, k] -> [T, k, N]. An id out of range gives zeros."""
        y = ops.experts(input, self.weight, ids, precision=self.precision)
        if self.scale is None and self.bias is None:
            return y
        known = ids.clamp(0, self.weight.shape[0] - 1)
        bias = None if self.bias is None else self.bias[known] * (known == ids)[..., None]
        return _affine(y, None if self.scale is None else self.scale[known, None], bias)


def _linear(input: Tensor, weight: QTensor, bias: Tensor | None = None) -> Tensor:
    """With the names of `F.linear`'s arguments."""
    return ops.linear(input, weight, bias)


def _affine(y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if scale is None else y * scale.to(y.dtype)
    return y if bias is None else y + bias.to(y.dtype)
