"""A unit of weights as a product takes it: from a decoded chunk in the cache, or decoded on the way."""

from nybble.backends.cpu import words
from nybble.backends.cpu.coding import Coding
from nybble.backends.cpu.language import Pointer
from nybble.backends.cpu.panels import QUADS, ROWS, VECTOR, Unit
from nybble.backends.cpu.values import F32, Value, concat

DECODED_BYTES = Coding("pairs").chunk * (QUADS + 4) * VECTOR  # room for the largest: two scales and offsets a unit


def side_by_side(chunk: Pointer, panels: int) -> Value:
    """The vector at this place in each panel's decoded chunk."""
    return concat([chunk.load(F32, ROWS, at=panel * DECODED_BYTES) for panel in range(panels)])


class Decoded:
    """A unit's operands as vectors in memory: its cells, then its scales and offsets."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding, panels: int = 1) -> None:
        factors = coding.groups * (1 + coding.offsets) if coding.has_codes else 0
        self.start, self.coding = chunk + index * ((coding.cells + factors) * VECTOR), coding
        self.rows = panels * ROWS

    def cell(self, index: int) -> Value:
        """Four bytes of each row: a float, two words or four codes."""
        return self._vector(index)

    def scale(self, group: int) -> Value:
        return self._vector(self.coding.cells + group)

    def offset(self, group: int) -> Value:
        return self._vector(self.coding.cells + self.coding.groups + group)

    def _vector(self, index: int) -> Value:
        return side_by_side(self.start + index * VECTOR, self.rows // ROWS)


class Decoding(Decoded):
    """The same operands, decoded where they are used, and written to memory if they are to be kept."""

    def __init__(self, chunk: Pointer, index: Value, coding: Coding, unit: Unit, inverse: Value, keep: bool) -> None:
        super().__init__(chunk, index, coding)
        self.unit, self.inverse, self.keep = unit, inverse, keep

    def _vector(self, index: int) -> Value:
        decoded = self._decode(index)
        if self.keep:
            self.start.store(decoded, at=index * VECTOR)
        return decoded

    def _decode(self, index: int) -> Value:
        unit, coding = self.unit, self.coding
        if index >= coding.cells:
            is_offset, group = divmod(index - coding.cells, coding.groups)
            return unit.offset(group, coding.centre) if is_offset else unit.scale(group)
        unit.prefetch(index, coding.cells)
        if coding.has_codes:
            return unit.codes(index, coding.centre if coding.method == "signed" else 0)
        return unit.column(index) if coding.method == "float" else words.pair(unit, index, self.inverse)
