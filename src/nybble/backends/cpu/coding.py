"""Activations in the form that a product reads.

Each unit of 32 is a record. Against float weights that is the 32 numbers. Otherwise it is their int8 codes, the steps
between codes, and the sums that stand in for the weights' zero point (`starts`) and offsets (`sums`); all are relative
to one scale for the token. Records are kept [chunks, tokens, units of a chunk], so a product that works through one
chunk of K reads memory in order.
"""

from collections.abc import Callable, Iterable
from operator import add
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nybble.backends.cpu import maths, words
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import LINE, WIDE, Array, Lanes, Pointer, Record, Variable, loop, strips, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.panels import QUADS, groups_in, has_offsets
from nybble.backends.cpu.runtime import empty
from nybble.backends.cpu.values import F32, I8, I16, I32, Int, Value, concat, constant, maximum, minimum, where
from nybble.backends.records import Norm, Precision
from nybble.formats.layout import UNIT, Layout

_INT8, _INT16 = 2**7 - 1, 2**15 - 1
_RANGE = 500_000  # a token's largest magnitude, over its scale: a unit of these times weights of 128 fits int32
_ROOM = 64  # for each quad of a run, in a lane's limit. With less, codes would be coarser than ggml's


class Coding(NamedTuple):
    """How weights and activations meet. The integer methods sum the products with `code - centre`.

    signed    the weights have the centre taken off
    unsigned  each int32 sum starts at -centre times the sum of its activations
    pairs     as unsigned, but a run of quads is first summed in two int16 lanes. The instruction that widens the lanes
              also multiplies them, so each has an integer step of its own, large enough to keep its sum in range
    words     float weights and activations as int16: see `words`
    """

    method: Literal["float", "signed", "unsigned", "pairs", "words"] = "float"
    groups: int = 1  # scales in a unit of weights
    run: int = QUADS
    centre: int = 0
    offsets: bool = False  # whether the weights have a part that is not a multiple of `code - centre`
    limit: int = 0  # if not 0: on the sum of a lane's codes of either sign

    @property
    def cells(self) -> int:
        """Of four bytes, for a unit's numbers."""
        return {"float": UNIT, "words": UNIT // 2}.get(self.method, QUADS)

    @property
    def has_codes(self) -> bool:
        return self.cells == QUADS

    @property
    def has_starts(self) -> bool:
        return self.method != "signed" and self.centre > 0

    @property
    def shares_step(self) -> bool:
        """Whether two groups of weights meet one step of the activations."""
        return self.groups == 2 and self.method != "pairs"

    @property
    def steps_at(self) -> int:
        """Two int16 for each run of pairs, or else one float32."""
        return UNIT

    @property
    def starts_at(self) -> int:
        return self.steps_at + 4 * (QUADS // self.run if self.method == "pairs" else 1)

    @property
    def sums_at(self) -> int:
        return self.starts_at + 4 * self.groups * self.has_starts

    @property
    def record_bytes(self) -> int:
        return self.sums_at + 4 * self.groups * self.offsets if self.has_codes else 4 * self.cells

    @property
    def row_bytes(self) -> int:
        """Of a token's records for one chunk. Words have two numbers more."""
        return self.chunk * self.record_bytes + LINE * (self.method == "words")

    @property
    def chunk(self) -> int:
        """Units of a panel that, decoded, take about half of a first-level cache."""
        return 24 if self.has_codes else words.UNITS


class Encoded(NamedTuple):
    records: Tensor  # uint8 [chunks, tokens, bytes]
    scales: Tensor | None  # [tokens]


def coding_for(isa: Isa, layout: Layout, precision: Precision) -> Coding:
    if precision != "fast" or layout.kind == "float":
        return Coding("words" if precision == "fast" and isa.has_words else "float")
    groups, centre = groups_in(layout), int(layout.zero)
    offsets = has_offsets(layout) or centre != layout.zero
    coding = Coding("unsigned" if isa.unsigned_weights else "signed", groups, QUADS // groups, centre, offsets)
    if not isa.has_pairs:
        return coding
    limit = _INT16 // layout.largest
    run = min(coding.run, 1 << (limit // _ROOM).bit_length() - 1)
    return coding._replace(method="pairs", run=run, limit=limit * (limit < 2 * run * _INT8))


def encode(isa: Isa, x: Tensor, norm: Norm | None, coding: Coding) -> tuple[Encoded, Launch]:
    """[T, k, K] -> T * k tokens, and the launch that fills them."""
    tokens, chunks = x.shape[0] * x.shape[1], -(-x.shape[2] // (UNIT * coding.chunk))
    records = empty(chunks, tokens, coding.row_bytes, dtype=torch.uint8)
    encoded = Encoded(records, empty(tokens) if coding.has_codes else None)
    return encoded, Launch(isa, _encode, tokens, x, norm, encoded, Fixed(coding))


def _encode(isa: Isa, token: Value, x: Array, norm: Record, encoded: Record, coding: Coding) -> None:
    row, columns = x[token // x.shape[1], token % x.shape[1]], x.shape[2]
    factor = constant(1, F32) if norm is None else maths.inverse_rms(row, norm.eps)

    def weighted(part: Lanes) -> Value:
        values: Value = row[part] if norm is None else row[part] * norm.weight[part]
        return values

    def record(unit: Int) -> Pointer:
        start: Pointer = encoded.records[unit // coding.chunk, token].pointer
        return start + unit % coding.chunk * coding.record_bytes

    if coding.method == "words":
        for first in loop(0, columns, coding.chunk * UNIT):
            words.encode(weighted, first, minimum(first + coding.chunk * UNIT, columns), factor, record(first // UNIT))
    elif coding.method == "float":
        with when(columns % UNIT > 0):
            record(columns // UNIT).store(constant(0, F32, UNIT))
        for part in strips(columns):
            record(part.start // UNIT).store(weighted(part) * factor, at=4 * (part.start % UNIT))
    else:
        largest = _largest(map(weighted, strips(columns)))
        encoded.scales[token], inverse = largest / _RANGE * factor, where(largest > 1e-32, _RANGE / largest, 0)
        # Each stage is a loop of its own, since a processor overlaps the turns of a short loop and not of a long one.
        lanes = [_choose_lane_steps, _round_lanes, *[_fit_lane_steps] * (coding.run == 2)]
        for stage in [*(lanes if coding.method == "pairs" else [_choose_step, _round]), _add_up]:
            for unit in loop(columns // UNIT):
                stage(weighted(Lanes(unit * UNIT, UNIT)) * inverse, record(unit), coding)


def _largest(parts: Iterable[Value]) -> Value:
    """Compared as integers, NaN is the largest magnitude. So it reaches the scale, and from there every output."""
    bits = Variable(constant(0, I32, WIDE))
    for values in parts:
        bits.value = maximum(bits.value, maths.magnitude(values).view(I32))
    return maths.fold(bits.value, maximum)[0].view(F32)


def _choose_step(values: Value, record: Pointer, coding: Coding) -> None:
    record.store(maximum(maths.fold(maths.magnitude(values), maximum)[0], 1e-25) / _INT8, at=coding.steps_at)


def _round(values: Value, record: Pointer, coding: Coding) -> None:
    record.store(maths.rounded(values * (1 / record.load(F32, at=coding.steps_at))).to(I8))


def _choose_lane_steps(values: Value, record: Pointer, coding: Coding) -> None:
    magnitudes = maths.magnitude(values)
    least = _by_lane(magnitudes, coding, maximum) * (1 / _INT8)
    if coding.limit:  # each code may round up by a half
        twice_one_sign = _by_lane(magnitudes, coding) + maths.magnitude(_by_lane(values, coding))
        least = maximum(least, twice_one_sign * (0.5 / (coding.limit - coding.run + 0.99)))
    record.store(maths.rounded(least + 0.501).to(I16), at=coding.steps_at)


def _round_lanes(values: Value, record: Pointer, coding: Coding) -> None:
    record.store(maths.rounded(values * _by_column(1 / _lane_steps(record, coding), coding)).to(I8))


def _fit_lane_steps(values: Value, record: Pointer, coding: Coding) -> None:
    """The step that fits four codes best takes a quarter off their squared error."""
    codes = _codes(record)
    steps = _by_lane(values * codes, coding) / maximum(_by_lane(codes * codes, coding), 1)
    record.store(maths.rounded(steps).to(I16), at=coding.steps_at)


def _add_up(values: Value, record: Pointer, coding: Coding) -> None:
    counted, step = _codes(record), record.load(F32, at=coding.steps_at)
    if coding.method == "pairs":
        counted, step = counted * _by_column(_lane_steps(record, coding), coding), constant(1, F32)
    for index, group in enumerate(counted.split(UNIT // coding.groups)):
        total = maths.total(group)  # whole numbers, which stay under 2^24 and so are exact
        if coding.has_starts:
            record.store(total.to(I32) * -coding.centre, at=coding.starts_at + 4 * index)
        if coding.offsets:
            record.store(total * step, at=coding.sums_at + 4 * index)


def _codes(record: Pointer) -> Value:
    return record.load(I8, UNIT).to(I32).to(F32)


def _lane_steps(record: Pointer, coding: Coding) -> Value:
    return record.load(I16, 2 * QUADS // coding.run, at=coding.steps_at).to(I32).to(F32)


def _by_lane(columns: Value, coding: Coding, combine: Callable[[Value, Value], Value] = add) -> Value:
    """A run's first lane takes the first two columns of each quad, and its second the others."""
    quads = concat([maths.fold(run, combine, 4) for run in columns.split(4 * coding.run)])
    return combine(quads[::2], quads[1::2])


def _by_column(lanes: Value, coding: Coding) -> Value:
    return lanes[[2 * (column // (4 * coding.run)) + column // 2 % 2 for column in range(UNIT)]]
