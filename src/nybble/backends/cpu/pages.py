"""How one head's page of the KV cache is laid out, written and read.

Both halves of attention multiply a broadcast number by 16 lanes. So keys lie in strips of 16 slots, with a lane for
each slot, and values in strips of 16 dimensions. A slot's bytes are its own: writing one disturbs no other.
"""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

from nybble.backends.cache_codes import FLOAT_TYPES, LEVELS, code_bits, reaches, rotation_size
from nybble.backends.cpu import maths
from nybble.backends.cpu.hadamard import transformed
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import WIDE, Array, Lanes, Pointer, local, loop
from nybble.backends.cpu.panels import QUADS, VECTOR, from_bfloat, plane
from nybble.backends.cpu.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Value,
    clamp,
    concat,
    constant,
    maximum,
    minimum,
    splat,
    where,
)
from nybble.backends.records import PAGE, CacheType
from nybble.formats.layout import UNIT

KEYS, VALUES = range(2)
_INT16 = 2**15 - 1


class Page(NamedTuple):
    """Keys or values, ready to be multiplied."""

    numbers: Array  # keys [PAGE / 16, width, 16] or values [width / 16, PAGE, 16]; if coded, [.., .. / 2, 16 * 2]
    scales: Array | None = None  # float32 [width / 32, PAGE]
    peaks: Array | None = None  # of values, [PAGE]: the slot's largest scale. `scales` are then finite fractions of it


@dataclass(frozen=True)
class FloatPages:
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

    def query(self, x: Value) -> Value:
        """In the form that meets the keys."""
        return x

    def write(self, kind: int, page: Pointer, slot: Value, head: Array) -> None:
        numbers = self.read(kind, page).numbers
        for first in loop(0, self.width, WIDE):
            strip = self._narrowed(head[Lanes(first)])
            if kind == VALUES:
                numbers[first // WIDE, slot, Lanes()] = strip
            else:
                for lane in range(WIDE):
                    numbers[slot // WIDE, first + lane, slot % WIDE] = strip[lane]

    def read(self, kind: int, page: Pointer) -> Page:
        return Page(page.array(F32 if self.type == "f32" else I16, *self._shape(kind)))

    def widened(self, x: Value) -> Value:
        """A page's numbers as float32."""
        return x if self.type == "f32" else self.isa.from_half(x) if self.type == "f16" else from_bfloat(x)

    def _shape(self, kind: int) -> tuple[int, int, int]:
        return (self.width // WIDE, PAGE, WIDE) if kind == VALUES else (PAGE // WIDE, self.width, WIDE)

    def _narrowed(self, x: Value) -> Value:
        if self.type != "bf16":
            return self.isa.to_half(x) if self.type == "f16" else x
        bits = x.view(I32)
        return where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16)


class CodedPages(FloatPages):
    """[PAGE / 16, width / 32] tiles, each like a unit of a panel: bit planes of the codes, then 16 float16 scales.

    Numbers that are summed lie in pairs: a quad of keys is [2, 16 slots, 2 dimensions], and one of values
    [8, 4 dimensions, 2 slots]. `read` spreads the codes over bytes in the first-level cache, 64 at a time, and leaves
    the scales to be applied to whole sums.
    """

    @property
    def page_bytes(self) -> int:
        return PAGE // WIDE * self.width // UNIT * self._tile_bytes

    def rotated(self, x: Value) -> Value:
        return transformed(x, rotation_size(self.size))

    def query(self, x: Value) -> Value:
        """The bits of its int16 codes, and then their scale."""
        steps, scale = in_int16_range(x)
        return concat([maths.rounded(steps).to(I16).view(F32), splat(scale, x.lanes // 2)])

    def write(self, kind: int, page: Pointer, slot: Value, head: Array) -> None:
        for unit in loop(self.width // UNIT):
            codes, scale = self._quantized(head[Lanes(unit * UNIT, UNIT)])
            quads, tile, lane = codes.to(I8).view(I32), self._tile(page, slot // WIDE, unit), slot % WIDE
            words = [constant(0, I32)] * self._bits
            for first_bit, bits in self._planes:
                for quad in range(QUADS):
                    word, shift = divmod(quad * bits, 8)
                    words[first_bit + word] |= (quads[quad] >> first_bit & ((1 << bits) - 1) * 0x01010101) << shift
            for index, packed in enumerate(words):
                for byte in range(4):
                    at = lane // 2 * 8 + byte * 2 + lane % 2 if kind == VALUES else byte // 2 * 32 + lane * 2 + byte % 2
                    tile.store((packed >> 8 * byte).to(I8), at=index * VECTOR + at)
            tile.store(scale, at=self._bits * VECTOR + 2 * lane)

    def read(self, kind: int, page: Pointer) -> Page:
        strips, length, _ = self._shape(kind)
        numbers, scales = local(strips, length // 2, 2 * WIDE, dtype=I8), local(self.width // UNIT, PAGE)
        interleaved = [quad * 8 + pair for pair in range(8) for quad in range(4)]
        for strip in loop(PAGE // WIDE):
            for unit in loop(self.width // UNIT):
                tile = self._tile(page, strip, unit)
                scales[unit, Lanes(strip * WIDE)] = self.isa.from_half(tile.load(I16, WIDE, at=self._bits * VECTOR))
                for half in range(2):
                    quads = concat([self._levels(tile, 4 * half + quad).view(I64) for quad in range(4)])
                    if kind == VALUES:
                        numbers[2 * unit + half, strip * 8].pointer.store(quads[interleaved])
                    else:
                        numbers[strip, unit * WIDE + half * 8].pointer.store(quads)
        return Page(numbers, scales, self._relative(scales) if kind == VALUES else None)

    @property
    def _bits(self) -> int:
        return code_bits(self.type)

    @property
    def _planes(self) -> list[tuple[int, int]]:
        """The first bit of each, and how many it has."""
        return [(0, 4), (4, 1)] if self._bits == 5 else [(0, self._bits)]

    @property
    def _tile_bytes(self) -> int:
        return self._bits * VECTOR + 2 * WIDE

    @property
    def _is_table(self) -> bool:
        return LEVELS[self.type][1] - LEVELS[self.type][0] > 1

    def _relative(self, scales: Array) -> Array:
        peaks, units = local(PAGE), range(self.width // UNIT)
        for slots in map(Lanes, loop(0, PAGE, WIDE)):
            peaks[slots] = peak = reduce(maximum, (_size(scales[unit, slots]) for unit in units)).view(F32)
            for unit in units:
                fraction = scales[unit, slots] / peak
                scales[unit, slots] = where(maths.magnitude(fraction) <= 1, fraction, 0)
        return peaks

    def _tile(self, page: Pointer, strip: Value, unit: Value) -> Pointer:
        return page + (strip * (self.width // UNIT) + unit) * self._tile_bytes

    def _levels(self, tile: Pointer, quad: int) -> Value:
        parts = [plane(tile + first_bit * VECTOR, bits, quad, first_bit) for first_bit, bits in self._planes]
        codes, levels = sum(parts[1:], parts[0]).view(I8), LEVELS[self.type]
        return self.isa.lookup(levels, codes) if self._is_table else codes + levels[0]

    def _quantized(self, x: Value) -> tuple[Value, Value]:
        """The index of each number's level, and their float16 scale."""
        high, low = maths.fold(x, maximum)[0], maths.fold(x, minimum)[0]
        unit = where(high >= -low, high, low) / LEVELS[self.type][0]
        steps = x / where(unit != 0, unit, 1)
        tries: list[tuple[Value, ...]] = []
        for reach in reaches(self._bits):
            codes, levels = self._nearest(steps * reach)
            overlap = maths.total(steps * levels)
            fit = overlap / maximum(maths.total(levels * levels), 1)
            tries.append((fit * overlap, fit, codes))
        _, fit, codes = reduce(lambda a, b: tuple(map(partial(where, b[0] > a[0]), b, a)), tries)
        return codes, self.isa.to_half(splat(fit * unit, 1))

    def _nearest(self, steps: Value) -> tuple[Value, Value]:
        """Codes, and their levels."""
        levels = LEVELS[self.type]
        if not self._is_table:
            nearest = maths.rounded(clamp(steps, levels[0], levels[-1]))
            return nearest - levels[0], nearest.to(F32)
        passed = [(steps > (below + above) / 2).widen(I32) for below, above in pairwise(levels)]
        codes = sum(passed[1:], passed[0])
        return codes, self.isa.lookup(levels, codes.to(I8).resized(VECTOR))[:UNIT].to(F32)


def in_int16_range(x: Value) -> tuple[Value, Value]:
    """x over a scale, and that scale."""
    largest = maths.fold(_size(x).resized(1 << (x.lanes - 1).bit_length()), maximum)[0].view(F32)
    return x * where(largest > 1e-33, _INT16 / largest, 0), largest * (1 / _INT16)


def _size(x: Value) -> Value:
    """Magnitudes as integers. NaN is the largest, so it reaches a scale, and from there the output."""
    return maths.magnitude(x).view(I32)


def pages_of(isa: Isa, type: CacheType, size: int) -> FloatPages:
    return (FloatPages if type in FLOAT_TYPES else CodedPages)(isa, type, size)
