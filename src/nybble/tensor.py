"""A quantised tensor: the one resident copy of a weight, in the form that its device's kernels read."""

from math import prod
from operator import index
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from nybble import backends, formats
from nybble.backends import Backend, Device
from nybble.backends.records import Matrix
from nybble.errors import InputError
from nybble.formats import Format

Raw = bytes | bytearray | memoryview | npt.NDArray[np.uint8] | Tensor


class Signature(NamedTuple):
    """All that is known of a weight besides its streams."""

    backend: Backend
    format: Format
    shape: tuple[int, ...]


SIGNATURES: dict[
    str, Signature
] = {}  # by `QTensor.signature`, as a registered operator can take a string but no object


class QTensor:
    """Weights of shape [K], [N, K] or [E, N, K], with blocks along K. It never changes once made."""

    def __init__(self, matrix: Matrix, backend: Backend, shape: tuple[int, ...]) -> None:
        self.matrix, self.backend, self.shape = matrix, backend, torch.Size(shape)
        self.signature = f"{matrix.format.name} {matrix.shape} {backend}"
        SIGNATURES[self.signature] = Signature(backend, matrix.format, matrix.shape)

    @classmethod
    def from_bytes(cls, raw: Raw, format: str | Format, shape: tuple[int, ...], device: Device = "cpu") -> Self:
        """From blocks as a GGUF file holds them. `shape` has the rows first, as in PyTorch."""
        format, shape = formats.named(format), tuple(map(index, shape))
        if format not in formats.WEIGHTS:
            raise InputError(f"format {format.name} does not hold weights")
        if not shape or min(shape) < 0 or shape[-1] % format.block_size:
            raise InputError(f"shape {shape} does not have rows of whole {format.name} blocks of {format.block_size}")
        if isinstance(raw, Tensor):
            raw = raw.cpu().numpy()
        data = raw if isinstance(raw, np.ndarray) else np.frombuffer(raw, np.uint8)
        if data.dtype != np.uint8:
            raise InputError(f"raw is {data.dtype}, and must be bytes or uint8")
        row_bytes = format.row_bytes(shape[-1])
        if data.size != (needed := prod(shape[:-1]) * row_bytes):
            raise InputError(f"raw has {data.size} bytes, but {format.name} of shape {shape} takes {needed}")

        stored = shape if len(shape) in (2, 3) else (prod(shape[:-1]), shape[-1])
        backend = backends.resolve(device)
        return cls(backend.store(data.reshape(*stored[:-1], row_bytes), format, stored), backend, shape)

    @property
    def format(self) -> Format:
        return self.matrix.format

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Resident, which is a little more than the file's bytes for some formats."""
        return self.matrix.nbytes

    def to(self, device: Device) -> Self:
        backend = backends.resolve(device)
        if type(backend) is type(self.backend) and backend.device == self.device:
            return type(self)(self.matrix, backend, self.shape)
        return self.from_bytes(self.file_rows(), self.format, self.shape, backend)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise InputError(f"dtype is {dtype}, and must be float32, float16 or bfloat16")
        return self.backend.dequantize(self.matrix, dtype).view(self.shape)

    def file_rows(self) -> npt.NDArray[np.uint8]:
        """The blocks as a GGUF file holds them, in a new array [*shape[:-1], row bytes]."""
        return self.backend.fetch(self.matrix).reshape(*self.shape[:-1], self.format.row_bytes(self.shape[-1]))

    def to_bytes(self) -> bytes:
        return self.file_rows().tobytes()

    def permute(self, *axes: int) -> Self:
        """A copy with its axes in this order. The last holds the blocks, and stays last."""
        if sorted(axes) != [*range(self.ndim)] or axes[-1] != self.ndim - 1:
            raise InputError(f"axes are {axes}, and must be an order of {self.ndim} axes that ends with the last")
        shape = tuple(self.shape[axis] for axis in axes)
        return self.from_bytes(self.file_rows().transpose(axes), self.format, shape, self.backend)

    def __getitem__(self, key: int | slice | tuple[int | slice, ...]) -> Self:
        """A copy of some experts, rows or whole blocks of columns."""
        key = key if isinstance(key, tuple) else (key,)
        if len(key) > self.ndim or not all(isinstance(part, int | slice) for part in key):
            raise InputError(f"a QTensor of shape {tuple(self.shape)} takes up to {self.ndim} integers or slices")
        *rows, columns = key + (slice(None),) * (self.ndim - len(key))
        start, stop, step = columns.indices(self.shape[-1]) if isinstance(columns, slice) else (0, 0, 0)
        if step != 1 or start % self.format.block_size or stop % self.format.block_size:
            raise InputError(f"columns are sliced in whole {self.format.name} blocks of {self.format.block_size}")
        data = self.file_rows()[(*rows, slice(self.format.row_bytes(start), self.format.row_bytes(stop)))]
        return self.from_bytes(data, self.format, (*data.shape[:-1], max(0, stop - start)), self.backend)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Streams never change, so copies share them."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.file_rows(), self.format, tuple(self.shape), self.backend)

    def __repr__(self) -> str:
        return f"QTensor({self.format.name}, {tuple(self.shape)}, device='{self.device}')"
