"""How arguments reach a kernel: as a list of 64-bit words, with a signature that the kernel is compiled for.

Tensors become Arrays and numbers become Values. Records and lists keep their form. None, booleans, strings and
whatever is wrapped in `Fixed` stay as they are, and specialise the kernel.
"""

import struct
from array import array
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nybble.backends.cpu.compiler import Routine, address_of
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import Array, Pointer, loop
from nybble.backends.cpu.values import F32, I8, I32, I64, Value, size_of

_DTYPES = {torch.float32: F32, torch.int32: I32, torch.uint8: I8}
Signature = tuple[Any, ...]


class Fixed(NamedTuple):
    """A compile-time constant. Its repr is part of the key to the disk cache."""

    value: Hashable


@dataclass(frozen=True)
class Kernel:
    function: Routine

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"


class Launch:
    """`kernel(isa, task, *arguments)` for each task below `tasks`, in any order and on any thread."""

    def __init__(self, isa: Isa, kernel: Routine, tasks: int, *arguments: Any) -> None:
        self.tasks, self.words = tasks, array("q")
        self.tensors: list[Tensor] = []
        self.address = address_of(entry, isa, Kernel(kernel), self._flatten(list(arguments)))

    def _flatten(self, argument: Any) -> Signature:
        if argument is None or type(argument) in (bool, str):
            return "fixed", argument
        if isinstance(argument, int):
            self.words.append(argument)
            return ("int",)
        if isinstance(argument, Tensor):
            self.tensors.append(argument)
            self.words.fromlist([argument.data_ptr(), *argument.shape, *argument.stride()])
            return "array", argument.dtype, argument.ndim
        if isinstance(argument, float):
            self.words.frombytes(struct.pack("f4x", argument))
            return ("float",)
        if isinstance(argument, Fixed):
            return "fixed", argument.value
        if isinstance(argument, list):
            return "list", *map(self._flatten, argument)
        if isinstance(argument, tuple):
            return "record", argument._fields, *map(self._flatten, argument)  # type: ignore[attr-defined]
        return "record", tuple(vars(argument)), *map(self._flatten, vars(argument).values())


def entry(isa: Isa, kernel: Kernel, signature: Signature, first: Value, stop: Value, words: Pointer) -> None:
    arguments = _rebuild(signature, (words + 8 * index for index in count()))
    for task in loop(first, stop):
        kernel.function(isa, task, *arguments)


def _rebuild(signature: Signature, words: Iterator[Pointer]) -> Any:
    match signature:
        case "fixed", value:
            return value
        case "array", dtype, axes:
            pointer, element = Pointer.of(next(words).load(I64)), _DTYPES[dtype]
            shape, strides = ([next(words).load(I64) for _ in range(axes)] for _ in range(2))
            return Array(pointer, element, tuple(shape), tuple(stride * size_of(element) for stride in strides))
        case "list", *items:
            return [_rebuild(item, words) for item in items]
        case "record", names, *items:
            return SimpleNamespace(**{name: _rebuild(item, words) for name, item in zip(names, items, strict=True)})
    return next(words).load(I64 if signature == ("int",) else F32)
