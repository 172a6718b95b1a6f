"""Parses and checks what comes before the tensor data of one GGUF file."""

import itertools
import math
import mmap
import struct
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from nybble.errors import FormatError, UnsupportedError
from nybble.formats import BY_ID, BY_NAME, Format

DEFAULT_ALIGNMENT = 32
VALUE_TYPES = (  # by id; the numeric ones are NumPy's names too
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32"),
    *("bool", "string", "array", "uint64", "int64", "float64"),
)

MAX_RANK = 4
MAX_NAME_BYTES = 64
# Several times what the largest published files hold, so that a damaged count in a huge file costs little.
MAX_HEADER_BYTES = 128 << 20
MAX_RECORDS = 1 << 17  # keys, tensors and arrays
MAX_ELEMENTS = 1 << 22  # of all arrays together
MAX_NESTING = 4

_LOOK_ALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer: fetch the file itself with `git lfs pull`",
    (b"<",): "a web page: download the file itself, not the page about it",
    (b"lmgg", b"fmgg", b"tjgg"): "a GGML file, which predates GGUF",
    (b"pk\x03\x04",): "a zip archive or a PyTorch checkpoint",
    (b"\x1f\x8b",): "compressed with gzip",
}


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's record. `shape` is rows first, as in PyTorch; the file holds it in reverse."""

    name: str
    type_id: int
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, type_name: str, shape: tuple[int, ...]) -> Self:
        """The record for a type given by name, such as "Q4_K"."""
        return cls(name, BY_NAME[type_name].id, tuple(shape))

    @property
    def supported(self) -> bool:
        return self.type_id in BY_ID

    @property
    def format(self) -> Format:
        if not self.supported:
            raise UnsupportedError(f"tensor {self.name!r} has the unknown type id {self.type_id}")
        return BY_ID[self.type_id]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_shape(self) -> tuple[int, ...]:
        *rows, columns = self.shape
        if columns % self.format.block_size:
            raise FormatError(
                f"tensor {self.name!r} has rows of {columns} weights, "
                f"which is not whole {self.format.name} blocks of {self.format.block_size}"
            )
        return (*rows, self.format.row_bytes(columns))

    @property
    def nbytes(self) -> int:
        return math.prod(self.byte_shape)


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any]
    types: dict[str, str]
    tensors: dict[str, TensorInfo]
    starts: dict[str, int]  # from the first byte of the file


def parse(buffer: bytes | mmap.mmap) -> Header:
    """The header of a whole file's bytes. Every tensor of a known type lies inside them, clear of the others."""
    _check_magic(buffer[:64])
    cursor = _Cursor(buffer, position=4)
    version = _check_version(cursor.number("I"))
    tensor_count, key_count = cursor.records("tensors"), cursor.records("keys")

    metadata: dict[str, Any] = {}
    types: dict[str, str] = {}
    for _ in range(key_count):
        key = cursor.string()
        if not key or key in metadata:
            raise FormatError(f"the key {key[:80]!r} appears twice" if key else "a metadata key is empty")
        metadata[key], types[key] = cursor.value()

    tensors: dict[str, TensorInfo] = {}
    offsets: dict[str, int] = {}
    for _ in range(tensor_count):
        tensor = cursor.tensor()
        if tensor.name in tensors:
            raise FormatError(f"tensor {tensor.name!r} appears twice")
        tensors[tensor.name], offsets[tensor.name] = tensor, cursor.number("Q")

    alignment = _check_alignment(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    data_start = cursor.position + -cursor.position % alignment
    _check_placement(tensors, offsets, alignment, data_start, len(buffer))
    return Header(version, metadata, types, tensors, {name: data_start + offset for name, offset in offsets.items()})


class _Cursor:
    """Reads values in order, and refuses any count that the file or the limits cannot hold before allocating."""

    def __init__(self, buffer: bytes | mmap.mmap, position: int) -> None:
        self.buffer = buffer
        self.position = position
        self.end = min(len(buffer), MAX_HEADER_BYTES)
        self.records_left = MAX_RECORDS
        self.elements_left = MAX_ELEMENTS

    def overrun(self, what: str) -> FormatError:
        if self.end < len(self.buffer):
            return FormatError(f"damaged: {what} would pass the header's limit of {MAX_HEADER_BYTES >> 20} MiB")
        return FormatError(f"truncated or damaged: {what} would run past the end of the file ({self.end:,} bytes)")

    def take(self, size: int, what: str = "the header") -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > self.end:
            raise self.overrun(what)
        return self.buffer[start : self.position]

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0])

    def count(self, what: str, limit: int) -> int:
        count = self.number("Q")
        if self.position + count > self.end:
            raise self.overrun(f"{count:,} {what}")
        if count > limit:
            raise FormatError(f"damaged: {count:,} {what} are more than a header may hold")
        return count

    def records(self, what: str) -> int:
        count = self.count(what, self.records_left)
        self.records_left -= count
        return count

    def strings(self, count: int) -> list[str]:
        """Vocabularies make this the hot loop, hence the locals. Bytes that are not UTF-8 survive a rewrite."""
        buffer, position, end, length_at = self.buffer, self.position, self.end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end or (position := start + length_at(buffer, position)[0]) > end:
                raise self.overrun("a string")
            strings.append(buffer[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def string(self) -> str:
        return self.strings(1)[0]

    def value_type(self) -> str:
        type_id = self.number("I")
        if type_id >= len(VALUE_TYPES):
            raise FormatError(f"damaged: a metadata value has the unknown type {type_id}")
        return VALUE_TYPES[type_id]

    def value(self) -> tuple[Any, str]:
        """A value and its type; for an array, the type of its elements."""
        kind = self.value_type()
        return self.array(depth=1) if kind == "array" else (self.scalars(kind, 1)[0], kind)

    def scalars(self, kind: str, count: int) -> list[Any]:
        if kind == "string":
            return self.strings(count)
        dtype = np.dtype(kind).newbyteorder("<")
        return list(np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist())

    def array(self, depth: int) -> tuple[list[Any], str]:
        if depth > MAX_NESTING:
            raise FormatError(f"damaged: arrays are nested more than {MAX_NESTING} deep")
        kind = self.value_type()
        if kind == "array":
            return [self.array(depth + 1)[0] for _ in range(self.records("arrays"))], kind
        count = self.count("array elements", self.elements_left)
        self.elements_left -= count
        return self.scalars(kind, count), kind

    def tensor(self) -> TensorInfo:
        name = self.string()
        if len(name.encode("utf-8", "surrogateescape")) > MAX_NAME_BYTES:
            raise FormatError(f"the tensor name starting {name[:40]!r} is longer than {MAX_NAME_BYTES} bytes")
        rank = self.number("I")
        if rank > MAX_RANK:
            raise FormatError(f"tensor {name!r} has {rank} dimensions, and the most is {MAX_RANK}")
        shape = tuple(self.number("Q") for _ in range(rank))[::-1] or (1,)
        if math.prod(size or 1 for size in shape) >= 1 << 56:
            raise FormatError(f"tensor {name!r} has the impossible shape {list(shape)}")
        return TensorInfo(name, self.number("I"), shape)


def _check_magic(start: bytes) -> None:
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise FormatError("the file is empty")
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, description in _LOOK_ALIKES.items():
        if text.startswith(signatures):
            raise FormatError(f"not a GGUF file; it is {description}")
    if start[8:10] == b'{"':
        raise FormatError("not a GGUF file; it is a safetensors file: give the folder that holds it and config.json")
    raise FormatError(f"not a GGUF file; it starts with {start[:4]!r}")


def _check_version(version: int) -> int:
    if version and not version & 0xFFFF:
        raise UnsupportedError("the file is big-endian; convert it with `gguf-convert-endian FILE little`")
    if version not in (2, 3):
        raise UnsupportedError(f"GGUF version {version} is not supported, only 2 and 3")
    return version


def _check_alignment(alignment: Any) -> int:
    # The specification asks for a multiple of 8, and llama.cpp for a power of two.
    if type(alignment) is not int or alignment <= 0 or (alignment % 8 and alignment.bit_count() > 1):
        raise FormatError(f"general.alignment is {alignment!r:.40}, not a power of two or a multiple of 8")
    return alignment


def _check_placement(
    tensors: dict[str, TensorInfo], offsets: dict[str, int], alignment: int, data_start: int, file_size: int
) -> None:
    spans = []
    for name, offset in offsets.items():
        if offset % alignment:
            raise FormatError(f"tensor {name!r} has the offset {offset}, which is not a multiple of {alignment}")
        if size := tensors[name].nbytes if tensors[name].supported else 0:
            spans.append((data_start + offset, data_start + offset + size, name))
    spans.sort()
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end:
            raise FormatError(f"tensors {first!r} and {second!r} are overlapping, by {end - start:,} bytes")
    if spans and spans[-1][1] > file_size:
        _, end, name = spans[-1]
        raise FormatError(f"truncated or damaged: tensor {name!r} ends at byte {end:,}, but the file has {file_size:,}")
