"""Checks of arguments. A message is built only for a fault, as these run for every call and under `torch.compile`."""

import torch
from torch import Tensor

from nybble.errors import InputError
from nybble.tensor import QTensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)


def check_weights(name: str, w: QTensor, rank: int) -> None:
    if not isinstance(w, QTensor):
        raise InputError(f"{name} is a {type(w).__name__}, and must be a QTensor")
    if w.ndim != rank:
        raise InputError(f"{name} has shape {tuple(w.shape)}, and must have {rank} axes")


def check_tensor(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(x, Tensor):
        raise InputError(f"{name} is a {type(x).__name__}, and must be a torch.Tensor")
    if x.dtype not in dtypes:
        raise InputError(f"{name} is {x.dtype}, and must be one of {dtypes}")
    if device is not None and x.device != device:
        raise InputError(f"{name} is on {x.device}, and must be on {device} with the other arguments")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}, and must be one of {', '.join(choices)}")


def is_watched(*tensors: Tensor | None) -> bool:
    """Whether autograd, a compiler or a tracer must see what is done with these."""
    return is_traced(*tensors) or needs_gradient(*tensors)


def is_traced(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return bool(has_mode) or any(x is not None and type(x) not in _PLAIN for x in tensors)


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


_PLAIN = (Tensor, torch.nn.Parameter)
