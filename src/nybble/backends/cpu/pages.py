"""How one head's page of the KV cache is laid out, written and read.

Both halves of attention multiply a broadcast number by 16 lanes. So keys lie in strips of 16 slots, with a lane for
each slot, and values in strips of 16 dimensions. A slot's bytes are its own: writing one disturbs no other.
"""

from dataclasses import dataclass
from itertools import pairwise

from nybble.backends.cache_codes import FLOAT_TYPES, LEVELS, rotation_size
from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, loop, scratch
from nybble.backends.cpu.panels import from_bfloat
from nybble.backends.cpu.values import (
    F32,
    I8,
    I16,
    I32,
    Type,
    Value,
    clamp,
    constant,
    maximum,
    minimum,
    splat,
    vector,
    where,
)
from nybble.backends.records import PAGE, CacheType

GROUP = 32  # values that share a scale


@dataclass(frozen=True)
class FloatPages:
    """Keys are [PAGE / 16, width, 16] and values [width / 16, PAGE, 16]."""

    isa: Isa
    type: CacheType
    size: int  # of a head

    @property
    def width(self) -> int:
        """The head's size, padded with zeros to whole strips."""
        return -(-self.size // WIDE) * WIDE

    @property
    def page_bytes(self) -> int:
        return PAGE * self.width * FLOAT_TYPES[self.type].itemsize

    def rotated(self, x: Value) -> Value:
        """To the basis that the cache is in, or back."""
        return x

    def write_key(self, page: Pointer, slot: Value, head: Array) -> None:
        for first in loop(0, self.width, WIDE):
            numbers = self._narrowed(head[Lanes(first)])
            for lane in range(WIDE):
                self._keys(page)[slot // WIDE, first + lane, slot % WIDE] = numbers[lane]

    def write_value(self, page: Pointer, slot: Value, head: Array) -> None:
        for strip in loop(self.width // WIDE):
            self._values(page)[strip, slot, Lanes()] = self._narrowed(head[Lanes(strip * WIDE)])

    def keys(self, page: Pointer, strip: Value, first: Value, step: int) -> Value:
        """Dimension `first + step` of a strip of slots; `first` is a multiple of 16, and `step` is below it."""
        return self._widened(self._keys(page)[strip, first][Lanes(step * WIDE)])

    def values(self, page: Pointer, strip: Value, slot: Value) -> Value:
        """A strip of a slot's dimensions."""
        return self._widened(self._values(page)[strip, slot, Lanes()])

    @property
    def _dtype(self) -> Type:
        return F32 if self.type == "f32" else I16

    def _keys(self, page: Pointer) -> Array:
        return page.array(self._dtype, PAGE // WIDE, self.width, WIDE)

    def _values(self, page: Pointer) -> Array:
        return page.array(self._dtype, self.width // WIDE, PAGE, WIDE)

    def _narrowed(self, x: Value) -> Value:
        if self.type != "bf16":
            return self.isa.to_half(x) if self.type == "f16" else x
        bits = x.view(I32)
        return where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16)

    def _widened(self, x: Value) -> Value:
        return x if self.type == "f32" else self.isa.from_half(x) if self.type == "f16" else from_bfloat(x)


class CodedPages(FloatPages):
    """A group is its codes, then a float16 scale. Codes are signed bytes, or else 16 bytes with dimension j in the
    low nibble of byte j and j + 16 in the high, then any fifth bits as 32 in order.

    Values are [groups, PAGE] of those. Keys are [PAGE / 16, groups], with each byte and scale given for 16 slots.
    """

    @property
    def page_bytes(self) -> int:
        return PAGE * self.width // GROUP * (self._code_bytes + 2)

    def rotated(self, x: Value) -> Value:
        size = rotation_size(self.size)
        for distance in (1 << level for level in range(size.bit_length() - 1)):
            signs = vector([-1 if lane & distance else 1 for lane in range(x.lanes)], I32).to(F32)
            x = x[[lane ^ distance for lane in range(x.lanes)]] + x * signs
        return x * size**-0.5

    def write_key(self, page: Pointer, slot: Value, head: Array) -> None:
        packed = scratch(2 * GROUP)
        for group in loop(self.width // GROUP):
            self._pack(head[Lanes(group * GROUP, GROUP)], packed)
            start = self._key_group(page, slot // WIDE, group)
            for byte in loop(self._code_bytes):
                start.store(packed.load(I8, at=byte), at=byte * WIDE + slot % WIDE)
            start.store(packed.load(I16, at=self._code_bytes), at=self._code_bytes * WIDE + slot % WIDE * 2)

    def write_value(self, page: Pointer, slot: Value, head: Array) -> None:
        for group in loop(self.width // GROUP):
            self._pack(head[Lanes(group * GROUP, GROUP)], self._value_group(page, group, slot))

    def keys(self, page: Pointer, strip: Value, first: Value, step: int) -> Value:
        start, half = self._key_group(page, strip, first // GROUP), first // WIDE % 2
        scales = self.isa.from_half(start.load(I16, WIDE, at=self._code_bytes * WIDE))
        if self._bits == 8:
            return (start + half * WIDE * WIDE).load(I8, WIDE, at=step * WIDE).to(I32).to(F32) * scales
        fifths = (start + half * 2 * WIDE).load(I8, WIDE, at=(WIDE + step // 8) * WIDE).widen(I32) >> step % 8
        return self._levels(start.load(I8, WIDE, at=step * WIDE), half, fifths) * scales

    def values(self, page: Pointer, strip: Value, slot: Value) -> Value:
        start, half = self._value_group(page, strip // 2, slot), strip % 2
        scale = self.isa.from_half(splat(start.load(I16, at=self._code_bytes), WIDE))
        if self._bits == 8:
            return start.load(I8, WIDE, at=half * WIDE).to(I32).to(F32) * scale
        fifths = splat(start.load(I32, at=WIDE), WIDE) >> vector(range(WIDE), I32) + half * WIDE
        return self._levels(start.load(I8, WIDE), half, fifths) * scale

    @property
    def _bits(self) -> int:
        return (len(LEVELS[self.type]) - 1).bit_length()

    @property
    def _code_bytes(self) -> int:
        return GROUP * self._bits // 8

    @property
    def _is_table(self) -> bool:
        return LEVELS[self.type][1] - LEVELS[self.type][0] > 1

    def _key_group(self, page: Pointer, strip: Value, group: Value) -> Pointer:
        return page + (strip * (self.width // GROUP) + group) * (WIDE * (self._code_bytes + 2))

    def _value_group(self, page: Pointer, group: Value, slot: Value) -> Pointer:
        return page + (group * PAGE + slot) * (self._code_bytes + 2)

    def _levels(self, nibbles: Value, half: Value, fifths: Value) -> Value:
        """LLVM drops the load behind `fifths` where it is not used."""
        levels = LEVELS[self.type]
        if self._is_table:
            codes = (nibbles.view(I32) >> 4 * half & 0x0F0F0F0F).view(I8)
            return self.isa.lookup(levels, codes.resized(4 * WIDE))[:WIDE].to(I32).to(F32)
        codes = nibbles.widen(I32) >> 4 * half & 15
        return ((codes | (fifths & 1) << 4 if self._bits == 5 else codes) + levels[0]).to(F32)

    def _pack(self, x: Value, out: Pointer) -> None:
        levels = LEVELS[self.type]
        high, low = maths.fold(x, maximum), maths.fold(x, minimum)
        half = self.isa.to_half(where(high >= -low, high, low) / levels[0])
        scale = self.isa.from_half(half)[0]
        targets = where(scale * scale > 0, x / scale, 0)
        if self._is_table:
            codes = constant(0, I32, GROUP)
            for below, above in pairwise(levels):
                codes += (targets > (below + above) / 2).widen(I32)
        else:
            codes = maths.rounded(clamp(targets, levels[0], levels[-1])) - (0 if self._bits == 8 else levels[0])
        out.store((codes if self._bits == 8 else codes[:WIDE] & 15 | codes[WIDE:] << 4).to(I8))
        if self._bits == 5:
            out.store(maths.total(codes >> 4 << vector(range(GROUP), I32)), at=WIDE)
        out.store(half, at=self._code_bytes)


def pages_of(isa: Isa, type: CacheType, size: int) -> FloatPages:
    return (FloatPages if type in FLOAT_TYPES else CodedPages)(isa, type, size)
