"""Fills any PyTorch module from a GGUF file, by the names of its state dict."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble import backends, formats
from nybble.backends.reference.weights import decode
from nybble.errors import FormatError, UnsupportedError
from nybble.gguf import File
from nybble.nn.modules import Embedding, Linear, Packed, Weight
from nybble.tensor import QTensor

# Only these very classes: a subclass may do anything with its weight.
_PACKED_FORMS: dict[type, type[Packed]] = {torch.nn.Linear: Linear, torch.nn.Embedding: Embedding}


class _Slot(NamedTuple):
    key: str
    owner: torch.nn.Module
    attribute: str
    value: Any  # a Tensor or a Weight


def load_gguf[Module: torch.nn.Module](
    module: Module,
    path: str | os.PathLike[str],
    device: backends.Device | None = None,
    *,
    rename: Callable[[str], str] = str,
    strict: bool = True,
) -> Module:
    """Changes `module` in place, and returns it. It may have been built on the meta device.

    Each `torch.nn.Linear` and `Embedding` becomes nybble's, and other tensors are expanded. `rename` turns a name in
    the file into one of the module's. With `strict`, each side must have all that the other has.
    """
    file, slots = File(path), list(_slots(module))
    sources = _match(file, slots, {rename(name): name for name in file.tensors}, strict)
    given = None if device is None else backends.resolve(device)
    loaded: dict[tuple[str, bool], Any] = {}
    for slot in (slot for slot in slots if slot.key in sources):
        name, owner, old = sources[slot.key], slot.owner, slot.value
        backend = given or getattr(old, "backend", None) or backends.resolve(_home(old))
        packs = isinstance(old, Weight) or (_can_pack(slot) and file.tensors[name].shape == old.shape)
        if (name, packs) not in loaded and packs:
            tensor = QTensor.from_bytes(file.data(name), file.tensors[name].format, old.shape, backend)
            loaded[name, packs] = Weight.of(tensor, old.dtype)
            file.release(name)
        elif (name, packs) not in loaded:
            values = dense(file, name).view(old.shape).to(backend.device, old.dtype)
            is_parameter = isinstance(old, torch.nn.Parameter)
            loaded[name, packs] = torch.nn.Parameter(values, old.requires_grad) if is_parameter else values
        if packs and not isinstance(owner, Packed):
            del owner.weight
            owner.__class__ = _PACKED_FORMS[type(owner)]  # which keeps its hooks, and every reference to it
            owner.register_buffer("scale", None)
        setattr(owner, slot.attribute, loaded[name, packs])
    return module


def dense(file: File, name: str) -> Tensor:
    """The tensor's values on the CPU: float32, unless the file has a wider or an integer type."""
    format, data = file.tensors[name].format, torch.tensor(file.data(name), device="cpu")
    file.release(name)
    if format in formats.WEIGHTS:
        return decode(data, format)
    assert isinstance(format.code, formats.Plain)
    return data.view(getattr(torch, format.code.dtype))


def _slots(module: torch.nn.Module) -> Iterator[_Slot]:
    for prefix, owner in module.named_modules(remove_duplicate=False):
        kept = [item for item in owner.named_buffers(recurse=False) if item[0] not in owner._non_persistent_buffers_set]
        packed = [("weight", owner.weight)] if isinstance(owner, Packed) else []
        for attribute, value in (*packed, *owner.named_parameters(recurse=False), *kept):
            yield _Slot(f"{prefix}.{attribute}".removeprefix("."), owner, attribute, value)


def _match(file: File, slots: list[_Slot], names: dict[str, str], strict: bool) -> dict[str, str]:
    """The file's tensor for each key. Whatever is wrong is found here, before the module changes."""
    tied = {id(slot.value): names[slot.key] for slot in slots if slot.key in names}
    sources = {slot.key: names.get(slot.key, tied[id(slot.value)]) for slot in slots if id(slot.value) in tied}
    missing = [slot.key for slot in slots if slot.key not in sources]
    unused = sorted(file.tensors.keys() - sources.values())
    for faults, problem in ((missing, "it lacks the module's"), (unused, "the module has no place for its")):
        if faults and strict:
            others = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            raise FormatError(f"{file.path}: {problem} tensor {faults[0]!r}{others}")

    for key, _, _, value in (slot for slot in slots if slot.key in sources):
        tensor = file.tensors[sources[key]]
        if tensor.format not in formats.WEIGHTS and not isinstance(tensor.format.code, formats.Plain):
            raise UnsupportedError(f"{file.path}: tensor {tensor.name!r} has the type {tensor.format.name}")
        # ComfyUI's files reshape a tensor whose rows are not whole blocks.
        was_reshaped = file.metadata.get(f"comfy.gguf.orig_shape.{tensor.name}") == list(value.shape)
        alike = _squeezed(tensor.shape) == _squeezed(value.shape) or was_reshaped
        if not (alike and tensor.numel == value.shape.numel()) or (
            isinstance(value, Weight) and tensor.shape != value.shape
        ):
            raise FormatError(
                f"{file.path}: tensor {tensor.name!r} has the shape {list(tensor.shape)}, "
                f"and the module's {key!r} has {list(value.shape)}"
            )
    return sources


def _can_pack(slot: _Slot) -> bool:
    return slot.attribute == "weight" and type(slot.owner) in _PACKED_FORMS and not getattr(slot.owner, "max_norm", 0)


def _home(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
