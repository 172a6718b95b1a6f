"""Scalars and vectors of the kernel language.

A kernel is a Python function that runs once, at compile time: each operator on a `Value` emits an LLVM instruction.
Python's own loops therefore unroll, and its conditions specialise. A vector may have any number of lanes; LLVM
splits it into registers. Nothing is reassociated or contracted, so the order written is the order computed.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from llvmlite import ir

Type = Any  # one of LLVM's scalar types
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()

BUILDER: ContextVar[Any] = ContextVar("builder")  # of the function that is being compiled


def size_of(dtype: Type) -> int:
    return 4 if dtype == F32 else 2 if dtype == F16 else int(dtype.width) // 8


def _operator(on_integers: str, on_floats: str = "", swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        a, b = _alike(other, self) if swapped else _alike(self, other)
        return Value(getattr(BUILDER.get(), on_floats if a.dtype == F32 else on_integers)(a.ir, b.ir))

    return method


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        (a, b), builder = _alike(self, other), BUILDER.get()
        return Value((builder.fcmp_ordered if a.dtype == F32 else builder.icmp_signed)(symbol, a.ir, b.ir))

    return method


class Value:
    """Numbers and scalars broadcast. `//`, `%` and `>>` are unsigned, and comparisons signed."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.dtype: Type = value.type.element if self.lanes else value.type

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", swapped=True), _operator("lshr")
    signed_shift = _operator("ashr")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return Value(BUILDER.get().fneg(self.ir)) if self.dtype == F32 else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until run time: use `when` or `where`")

    def __getitem__(self, key: "int | Value | slice | Sequence[int]") -> "Value":
        """One lane, or a vector of several."""
        if isinstance(key, int | Value):
            return Value(BUILDER.get().extract_element(self.ir, lift(key, I64).ir))
        return _shuffle(self, self, range(self.lanes)[key] if isinstance(key, slice) else key)

    def to(self, dtype: Type) -> "Value":
        """The same signed numbers in another type."""
        if dtype == self.dtype:
            return self
        narrows = size_of(dtype) < size_of(self.dtype)
        if self.dtype in (F16, F32):
            return self._cast("fptosi" if dtype == I32 else "fptrunc" if narrows else "fpext", dtype)
        return self._cast("sitofp" if dtype == F32 else "trunc" if narrows else "sext", dtype)

    def widen(self, dtype: Type) -> "Value":
        """The same unsigned numbers in a wider integer type."""
        return self._cast("zext", dtype)

    def view(self, dtype: Type) -> "Value":
        """The same bits."""
        return Value(BUILDER.get().bitcast(self.ir, typed(dtype, self.lanes * size_of(self.dtype) // size_of(dtype))))

    def split(self, lanes: int) -> list["Value"]:
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    def resized(self, lanes: int) -> "Value":
        """Cut short, or extended with zeros."""
        return _shuffle(self, constant(0, self.dtype, self.lanes), [min(lane, self.lanes) for lane in range(lanes)])

    def _cast(self, instruction: str, dtype: Type) -> "Value":
        return Value(getattr(BUILDER.get(), instruction)(self.ir, typed(dtype, self.lanes)))


Int = Value | int
Number = Value | float


def typed(dtype: Type, lanes: int) -> Type:
    return ir.VectorType(dtype, lanes) if lanes else dtype


def constant(number: float, dtype: Type, lanes: int = 0) -> Value:
    one = ir.Constant(dtype, float(number) if dtype == F32 else int(number))
    return _spelled(typed(dtype, lanes), f"splat ({one})") if lanes else Value(one)


def vector(numbers: Sequence[int], dtype: Type) -> Value:
    text = ", ".join(f"{dtype} {number}" for number in numbers)
    return _spelled(typed(dtype, len(numbers)), f"<{text}>")


def lift(x: Number, dtype: Type, lanes: int = 0) -> Value:
    """A number or a scalar in this type, and in every lane."""
    if not isinstance(x, Value):
        return constant(x, dtype, lanes)
    return x if x.lanes else splat(x.to(dtype), lanes) if lanes else x.to(dtype)


def splat(x: Value, lanes: int) -> Value:
    first = Value(BUILDER.get().insert_element(typed(x.dtype, lanes)(ir.Undefined), x.ir, I32(0)))
    return first[[0] * lanes]


def joined(scalars: Sequence[Value]) -> Value:
    """As the lanes of a vector."""
    lanes = typed(scalars[0].dtype, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        lanes = BUILDER.get().insert_element(lanes, scalar.ir, I32(lane))
    return Value(lanes)


def concat(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = concat(parts[: len(parts) // 2]), concat(parts[len(parts) // 2 :])
    width = max(first.lanes, second.lanes)
    order = [*range(first.lanes), *range(width, width + second.lanes)]
    return _shuffle(first.resized(width), second.resized(width), order)


def where(condition: Value, a: Number, b: Number) -> Value:
    a, b = _alike(a, b)
    a, b = (lift(side, a.dtype, condition.lanes) for side in (a, b))
    return Value(BUILDER.get().select(condition.ir, a.ir, b.ir))


def maximum(a: Value, b: Number) -> Value:
    """Of two floats, NaN if `a` is."""
    return where(a < b, b, a)


def minimum(a: Value, b: Number) -> Value:
    return where(a > b, b, a)


def clamp(x: Value, low: Number, high: Number) -> Value:
    return minimum(maximum(x, low), high)


def fma(a: Value, b: Number, c: Number) -> Value:
    """a * b + c, rounded once on any processor that can."""
    lanes = max(getattr(term, "lanes", 0) for term in (a, b, c))
    return overloaded("llvm.fmuladd", *(lift(term, F32, lanes) for term in (a, b, c)))


def external(name: str, result: Type, *args: Any) -> Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    builder, args = BUILDER.get(), tuple(getattr(arg, "ir", arg) for arg in args)
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return Value(builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), args))


def overloaded(name: str, *args: Value) -> Value:
    """Calls an intrinsic whose result and arguments have one type."""
    return external(f"{name}.{suffix(args[0].dtype, args[0].lanes)}", args[0].ir.type, *args)


def opaque(x: Value, register_class: str) -> Value:
    """The same register, of which the optimiser knows nothing."""
    signature = ir.FunctionType(x.ir.type, [x.ir.type])
    return Value(BUILDER.get().asm(signature, "", f"={register_class},0,~{{memory}}", [x.ir], side_effect=True))


def suffix(dtype: Type, lanes: int) -> str:
    return f"v{lanes}{dtype.intrinsic_name}" if lanes else str(dtype.intrinsic_name)


def _spelled(type: Type, text: str) -> Value:
    """A constant from its text, where llvmlite would make an object of every lane."""
    value = ir.FormattedConstant(I8, text)
    value.type = type
    return Value(value)


def _alike(a: Number, b: Number) -> tuple[Value, Value]:
    """In the type of the first that is a vector, or else of the first that is a Value."""
    lead = max((x for x in (a, b) if isinstance(x, Value)), key=lambda x: x.lanes)
    return lift(a, lead.dtype, lead.lanes), lift(b, lead.dtype, lead.lanes)


def _shuffle(a: Value, b: Value, order: Sequence[int]) -> Value:
    if list(order) == list(range(a.lanes)):
        return a
    return Value(BUILDER.get().shuffle_vector(a.ir, b.ir, typed(I32, len(order))(list(order))))
