"""Memory and control flow of the kernel language."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from llvmlite import ir

from nybble.backends.cpu.values import (
    BUILDER,
    F32,
    I8,
    I32,
    I64,
    Int,
    Number,
    Type,
    Value,
    constant,
    external,
    lift,
    size_of,
    suffix,
    typed,
    vector,
)

Record = Any  # a dataclass or a named tuple as a kernel sees it: with Arrays for its tensors and Values for its numbers

LINE = 64  # bytes in a cache line
WIDE = 16  # lanes of 32 bits in the widest register
VOID, ADDRESS = ir.VoidType(), ir.PointerType()


@dataclass(frozen=True)
class Pointer:
    """An address of any alignment. Offsets are in bytes, and 64 bits wide."""

    ir: Any

    @classmethod
    def of(cls, address: Value) -> "Pointer":
        return cls(BUILDER.get().inttoptr(address.ir, ADDRESS))

    @property
    def address(self) -> Value:
        return Value(BUILDER.get().ptrtoint(self.ir, I64))

    def __add__(self, offset: Int) -> "Pointer":
        return Pointer(BUILDER.get().gep(self.ir, [lift(offset, I64).ir], source_etype=I8))

    def load(self, dtype: Type, lanes: int = 0, *, at: Int = 0) -> Value:
        return Value(BUILDER.get().load((self + at).ir, typ=typed(dtype, lanes), align=1))

    def store(self, value: Value, *, at: Int = 0) -> None:
        BUILDER.get().store(value.ir, (self + at).ir, align=1)

    def prefetch(self, size: int = LINE) -> None:
        for offset in range(0, size, LINE):
            external("llvm.prefetch.p0", VOID, self + offset, I32(0), I32(3), I32(1))

    def atomic_load(self) -> Value:
        return Value(BUILDER.get().load_atomic(self.ir, "acquire", 8, typ=I64))

    def atomic_add(self, amount: Value) -> Value:
        """Returns what was there before."""
        return Value(BUILDER.get().atomic_rmw("add", self.ir, amount.ir, "acq_rel"))

    def array(self, dtype: Type, *shape: int) -> "Array":
        strides = (size_of(dtype) * prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Array(self, dtype, tuple(constant(size, I64) for size in shape), tuple(strides))


class Lanes(NamedTuple):
    """An index for neighbours on an array's last axis. Those outside `mask` read as zero, and are not written."""

    start: Int = 0
    width: int = WIDE
    mask: Value | None = None


Index = Int | Lanes


@dataclass(frozen=True)
class Array:
    """Indexed on every axis it gives a Value, with int32 scalars widened; on fewer, an Array."""

    pointer: Pointer
    dtype: Type
    shape: tuple[Value, ...]
    strides: tuple[Int, ...]  # in bytes

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Any:
        pointer, axes, last = self._locate(key)
        if axes < len(self.shape):
            return Array(pointer, self.dtype, self.shape[axes:], self.strides[axes:])
        if not isinstance(last, Lanes):
            return pointer.load(self.dtype).to(I64 if self.dtype == I32 else self.dtype)
        if last.mask is None:
            return pointer.load(self.dtype, last.width)
        name, zeros = f"llvm.masked.load.{suffix(self.dtype, last.width)}.p0", constant(0, self.dtype, last.width)
        return external(name, zeros.ir.type, pointer, I32(1), last.mask, zeros)

    def __setitem__(self, key: Index | tuple[Index, ...], number: Number) -> None:
        pointer, _, last = self._locate(key)
        value = lift(number, self.dtype, last.width if isinstance(last, Lanes) else 0)
        if isinstance(last, Lanes) and last.mask is not None:
            external(f"llvm.masked.store.{suffix(self.dtype, last.width)}.p0", VOID, value, pointer, I32(1), last.mask)
        else:
            pointer.store(value)

    def _locate(self, key: Index | tuple[Index, ...]) -> tuple[Pointer, int, Index]:
        indices = key if isinstance(key, tuple) and not isinstance(key, Lanes) else (key,)
        pointer = self.pointer
        for index, stride in zip(indices, self.strides, strict=False):
            pointer += index.start * size_of(self.dtype) if isinstance(index, Lanes) else index * stride
        return pointer, len(indices), indices[-1]


def scratch(size: int) -> Pointer:
    """Bytes on the thread's stack."""
    builder = BUILDER.get()
    with builder.goto_entry_block():
        slot = builder.alloca(ir.ArrayType(I8, size))
    slot.type, slot.align = ADDRESS, min(LINE, size & -size)
    return Pointer(slot)


def local(*shape: int, dtype: Type = F32) -> Array:
    return scratch(size_of(dtype) * prod(shape)).array(dtype, *shape)


class Variable:
    """A Value that changes in a loop or under a condition. It lives in registers, unless it is given a home."""

    def __init__(self, initial: Value, home: Pointer | None = None) -> None:
        self._dtype, self._lanes = initial.dtype, initial.lanes
        self._slot = home or scratch(size_of(initial.dtype) * max(initial.lanes, 1))
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._dtype, self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value)


def when(condition: Value) -> AbstractContextManager[None]:
    return BUILDER.get().if_then(condition.ir)  # type: ignore[no-any-return]


def repeat(condition: Any) -> Iterator[None]:
    """`for _ in repeat(lambda: x.value < 9)` is a while loop at run time."""
    builder = BUILDER.get()
    head, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(condition().ir, body, end)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(end)


def loop(start: Int, stop: Int | None = None, step: int = 1) -> Iterator[Value]:
    """`range` at run time."""
    index = Variable(lift(0 if stop is None else start, I64))
    for _ in repeat(lambda: index.value < (start if stop is None else stop)):
        yield index.value
        index.value += step


def strips(stop: Value, start: Int = 0) -> Iterator[Lanes]:
    """A loop over whole vectors, then a masked one for what is left."""
    whole = stop - (stop - start) % WIDE
    for at in loop(start, whole, WIDE):
        yield Lanes(at)
    with when(whole < stop):
        yield Lanes(whole, WIDE, vector(range(WIDE), I32) < stop - whole)


def call(routine: Value, *args: Int | Pointer) -> None:
    """Calls the compiled function at this address."""
    builder = BUILDER.get()
    words = [(arg.address if isinstance(arg, Pointer) else lift(arg, I64)).ir for arg in args]
    builder.call(builder.inttoptr(routine.ir, ir.FunctionType(VOID, [I64] * len(words)).as_pointer()), words)
