"""The instruction sets: all that differs between processors."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

from llvmlite import binding

from nybble.backends.cpu.language import VOID
from nybble.backends.cpu.values import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Value,
    concat,
    constant,
    external,
    minimum,
    opaque,
    size_of,
    splat,
    typed,
    vector,
    where,
)


@dataclass(frozen=True)
class Isa:
    """The generic form, which leaves the choice of instructions to LLVM and assumes no extension."""

    name: ClassVar[str] = "generic"
    machine: ClassVar[str] = ""  # any
    features: ClassVar[tuple[str, ...]] = ()
    tuning: ClassVar[tuple[str, ...]] = ()  # for LLVM
    register_bytes: ClassVar[int] = 16
    tile: ClassVar[int] = 2  # how many vectors of 16 sums the registers hold, beside their operands
    panels: ClassVar[int] = 1  # that a tile of many tokens multiplies at once
    ahead: ClassVar[int] = 768  # bytes by which a prefetch leads the weights in use
    streams: ClassVar[int] = 4  # in which wide weights are prefetched: a Zen 3 gets a seventh more so, and a Zen 5 less
    unsigned_weights: ClassVar[bool] = False  # what `dot4` takes
    has_pairs: ClassVar[bool] = False  # whether to prefer `dot2` and `add_pairs`, which it then has
    has_words: ClassVar[bool] = False  # whether `dot_pair` is quicker than float32
    adds_freely: ClassVar[bool] = False  # whether it has units that can add but not multiply: see `words`

    def runs_here(self) -> bool:
        return self.machine in ("", HOST) and _host_features().issuperset(self.features)

    def tokens_at_once(self, integers: bool) -> int:
        """The widest tile of a product with one panel."""
        return self.tile

    def dot4(self, sums: Value, weights: Value, x: Value) -> Value:
        """To each int32 lane, adds the products of four bytes of weights with four signed bytes."""
        words = weights.view(I16)
        factors = (words & 255, words >> 8) if self.unsigned_weights else _halves(words)
        for factor, numbers in zip(factors, _halves(x.view(I16)), strict=True):
            sums = sum(_halves((factor * numbers).view(I32)), sums)
        return sums

    def dot_pair(self, sums: Value, x: Value, pair: Value) -> Value:
        """To each int32 lane, adds the products of two int16 of x with the two in the scalar `pair`."""
        low, high = (splat(half.to(I16), sums.lanes).to(I32) for half in (pair, pair >> 16))
        return sums + x[::2].to(I32) * low + x[1::2].to(I32) * high

    def lookup(self, table: Sequence[int], nibbles: Value) -> Value:
        """Bytes below 16 pick bytes of the table."""
        choices = [constant(entry, I8, nibbles.lanes) for entry in table]
        for bit in (1, 2, 4, 8):
            is_set = nibbles & bit > 0
            choices = [where(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def from_half(self, bits: Value) -> Value:
        """int16 -> float32"""
        wide = bits.widen(I32)
        moved = (wide & 0x7FFF) << 13
        magnitude = where(moved >= 0x0F800000, moved | 0x7F800000, (moved.view(F32) * 2.0**112).view(I32))
        return (magnitude | (wide & 0x8000) << 16).view(F32)

    def to_half(self, x: Value) -> Value:
        magnitude = x.view(I32) & 0x7FFFFFFF
        normal = minimum(magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1) >> 13, 0x7C00)
        subnormal = (magnitude.view(F32) + 0.5).view(I32) & 0x7FF
        bits = where(magnitude > 0x7F800000, 0x7E00, where(magnitude < 113 << 23, subnormal, normal))
        return (bits | x.view(I32) >> 16 & 0x8000).to(I16)

    def settled(self, sums: Value) -> Value:
        """The same value. It stops LLVM from moving loads and sums about, which takes too many registers."""
        return sums

    def pause(self) -> None:
        """Tells the processor that a loop is only waiting."""

    def _by_register(self, instruction: Callable[..., Value], *vectors: Value) -> Value:
        pieces = [whole.split(self.register_bytes // size_of(whole.dtype)) for whole in vectors]
        return concat([instruction(*registers) for registers in zip(*pieces, strict=True)])


def _halves(x: Value) -> tuple[Value, Value]:
    """The low and the high half of each lane, as signed numbers. Shifts are cheaper than shuffles everywhere."""
    bits = 4 * size_of(x.dtype)
    return (x << bits).signed_shift(bits), x.signed_shift(bits)


class _Extended(Isa):
    """With instructions for float16."""

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16).view(I16)


class Avx2(_Extended):
    name, machine, register_bytes, tile, has_pairs, has_words = "avx2", "x86_64", 32, 6, True, True
    features: ClassVar[tuple[str, ...]] = ("avx2", "fma", "f16c", "bmi", "bmi2")
    adds_freely = True

    def tokens_at_once(self, integers: bool) -> int:
        return 4 if integers and self.has_pairs else self.tile

    def dot2(self, weights: Value, x: Value) -> Value:
        """To int16 lanes, the saturating sums of the products of two unsigned with two signed bytes."""
        return self._by_register(partial(external, "llvm.x86.avx2.pmadd.ub.sw", typed(I16, 16)), weights, x)

    def add_pairs(self, x: Value, factors: Value) -> Value:
        """To int32 lanes, the sums of the products of two int16."""
        return self._by_register(partial(external, "llvm.x86.avx2.pmadd.wd", typed(I32, 8)), x, factors)

    def dot_pair(self, sums: Value, x: Value, pair: Value) -> Value:
        return self.dot_pairs(sums, x, splat(pair, sums.lanes).view(I16))

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        """The same, with a pair for each lane."""
        return self.settled(sums + self.settled(self.add_pairs(x, y)))

    def lookup(self, table: Sequence[int], nibbles: Value) -> Value:
        entries = vector([*table] * (self.register_bytes // 16), I8)
        name = "llvm.x86.avx2.pshuf.b" if self.register_bytes == 32 else "llvm.x86.avx512.pshuf.b.512"
        return self._by_register(partial(external, name, entries.ir.type, entries), nibbles)

    def settled(self, sums: Value) -> Value:
        return self._by_register(lambda part: opaque(part, "v"), sums)

    def pause(self) -> None:
        external("llvm.x86.sse2.pause", VOID)


class AvxVnni(Avx2):
    name, unsigned_weights, has_pairs, adds_freely = "avx-vnni", True, False, False
    features = (*Avx2.features, "avxvnni")
    tuning = ("fast-dpwssd",)  # or LLVM splits that instruction in two

    def dot4(self, sums: Value, weights: Value, x: Value) -> Value:
        return self._accumulate("vpdpbusd", sums, weights, x)

    def dot_pairs(self, sums: Value, x: Value, y: Value) -> Value:
        return self._accumulate("vpdpwssd", sums, x, y)

    def _accumulate(self, instruction: str, sums: Value, weights: Value, x: Value) -> Value:
        name, result = f"llvm.x86.avx512.{instruction}.{8 * self.register_bytes}", typed(I32, self.register_bytes // 4)
        return self._by_register(partial(external, name, result), sums, weights.view(I32), x.view(I32))


class Avx512Vnni(AvxVnni):
    name, register_bytes, tile, ahead, streams = "avx512-vnni", 64, 8, 4096, 1
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

    def tokens_at_once(self, integers: bool) -> int:
        return 12


class Zen5(Avx512Vnni):
    """Its loads limit a tile of one panel, and its first-level cache has room for two."""

    name, panels, adds_freely = "avx512-zen5", 2, True
    features = (*Avx512Vnni.features, "sse4a", "avx512vp2intersect")  # no other processor has both


class ArmDot(_Extended):
    name, machine, tile = "arm-dot", "aarch64", 4
    features = ("dotprod",)

    def dot4(self, sums: Value, weights: Value, x: Value) -> Value:
        return self._by_register(
            partial(external, "llvm.aarch64.neon.sdot.v4i32.v16i8", typed(I32, 4)), sums, weights, x
        )

    def lookup(self, table: Sequence[int], nibbles: Value) -> Value:
        entries = vector(table, I8)
        return self._by_register(partial(external, "llvm.aarch64.neon.tbl1.v16i8", entries.ir.type, entries), nibbles)

    def pause(self) -> None:
        external("llvm.aarch64.hint", VOID, I32(1))


ALL = (Zen5(), Avx512Vnni(), AvxVnni(), Avx2(), ArmDot(), Isa())  # the fastest first
HOST = platform.machine().replace("arm64", "aarch64")


def supported() -> list[Isa]:
    return [isa for isa in ALL if isa.runs_here()]


@cache
def _host_features() -> set[str]:
    if platform.machine() == "arm64":  # macOS, where LLVM lists no features and every processor has this one
        return {"dotprod"}
    return {name for name, present in binding.get_host_cpu_features().items() if present}
