"""The back ends, and the choice between them. Each is imported, with PyTorch and its compiler, on first use."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union, get_args

from nybble.backends.base import Backend
from nybble.backends.records import Precision
from nybble.errors import InputError, ResourceError

if TYPE_CHECKING:
    import torch

Device = Union[str, "torch.device", Backend]

_GPU_FILES = ("nvidiactl", "kfd", "dxg", "dri/renderD*")  # in /dev: NVIDIA, AMD, any under WSL, and Intel

__all__ = ["Backend", "Device", "available", "is_surely_host", "resolve"]


def available() -> list[torch.device]:
    """The devices that have tuned kernels, the fastest kind first."""
    import torch

    gpus = [torch.device(kind, i) for kind in ("cuda", "xpu") for i in range(getattr(torch, kind).device_count())]
    return [*gpus, torch.device("cpu")]


def is_surely_host(device: Device) -> bool:
    """Whether `resolve` will choose the CPU, as far as that is known without PyTorch."""
    if device == "auto" and sys.platform != "win32":
        return not any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES)
    return device == "cpu"


def resolve(device: Device = "auto", **options: Any) -> Backend:
    """The back end for a PyTorch device, "auto", or "reference" (plain PyTorch on the CPU), with these options set."""
    import torch

    if options.get("precision", "fast") not in get_args(Precision):
        raise InputError(f"precision is {options['precision']!r}, and must be one of {', '.join(get_args(Precision))}")
    if isinstance(device, Backend):
        return replace(device, **options) if options else device
    try:
        where = available()[0] if device == "auto" else torch.device("cpu" if device == "reference" else device)
    except RuntimeError:
        raise InputError(f"device is {device!r}, and must be auto, cpu, cuda, cuda:N, xpu or the like") from None

    if where.type in ("cuda", "xpu"):
        module = getattr(torch, where.type)
        if (where.index or 0) >= module.device_count():
            raise ResourceError(f"there is no device {where}; PyTorch sees {', '.join(map(str, available()))}")
        from nybble.backends.gpu import GpuBackend

        index = module.current_device() if where.index is None else where.index
        return GpuBackend(torch.device(where.type, index), **options)
    if where.type == "cpu" and device != "reference":
        from nybble.backends.cpu import CpuBackend

        return CpuBackend(torch.device("cpu"), **options)
    from nybble.backends.reference import ReferenceBackend

    return ReferenceBackend(where, **options)
