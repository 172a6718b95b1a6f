"""Activations in the form that a product reads.

Each unit of 32 is a record. In the float coding that is the 32 numbers. Otherwise it is 32 int8 codes, their float32
scale, and the sums that stand in for the weights' zero point (`starts`) and offsets (`sums`). Records are kept
[chunks, tokens, units of a chunk], so a product that works through one chunk of K reads memory in order.
"""

from functools import reduce
from operator import add
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from nybble.backends.cpu import maths
from nybble.backends.cpu.isa import Isa
from nybble.backends.cpu.language import Array, Lanes, Pointer, Record, loop, when
from nybble.backends.cpu.launch import Fixed, Launch
from nybble.backends.cpu.panels import QUADS, groups_in, has_offsets
from nybble.backends.cpu.runtime import empty
from nybble.backends.cpu.values import F32, I8, I16, I32, Value, concat, maximum, vector, where
from nybble.backends.records import Norm, Precision
from nybble.formats.layout import UNIT, Layout

SCALE_AT, STARTS_AT = UNIT, UNIT + 4
_LARGEST, _INT16 = 127, 2**15 - 1
_TYPICAL = 47  # a little over the mean magnitude of the codes of normally distributed numbers


class Coding(NamedTuple):
    """How weights and activations meet. The integer methods all give the same sums, those of `code - centre`.

    signed    the weights have the centre taken off
    unsigned  each int32 sum starts at -centre times the sum of its activations
    pairs     as unsigned, in two int16 lanes. They may wrap on the way, but a run of quads ends in range
    """

    method: Literal["float", "signed", "unsigned", "pairs"] = "float"
    groups: int = 1  # scales in a unit of weights
    run: int = QUADS
    centre: int = 0
    offsets: bool = False  # whether the weights have a part that is not a multiple of `code - centre`
    block: int = 0  # the units of a two-level scale, if its integer part multiplies the pairs
    limits: tuple[int, int] = (0, 0)  # if not 0: on the magnitudes of a lane's codes in a run, and on a pair's sum

    @property
    def has_starts(self) -> bool:
        return self.method != "signed" and self.centre > 0

    @property
    def sums_at(self) -> int:
        return STARTS_AT + 4 * (QUADS // self.run) * self.has_starts

    @property
    def record_bytes(self) -> int:
        return 4 * UNIT if self.method == "float" else self.sums_at + 4 * self.groups * self.offsets

    @property
    def chunk(self) -> int:
        """Units of a panel that, decoded, take half of a first-level cache at most."""
        return 8 if self.method == "float" else 16


def coding_for(isa: Isa, layout: Layout, precision: Precision) -> Coding:
    if precision != "fast" or layout.kind == "float":
        return Coding()
    groups = groups_in(layout)
    centre = (layout.largest + 1) // 2 if has_offsets(layout) and layout.largest > 15 else int(layout.zero)
    offsets = has_offsets(layout) or centre != layout.zero
    coding = Coding("unsigned" if isa.unsigned_weights else "signed", groups, QUADS // groups, centre, offsets)
    if not isa.has_pairs:
        return coding

    # What int16 can hold. ggml gives 256 activations one scale where the weights have such blocks, so there a scale
    # for every 32 may grow a little to keep the sums in range, and still be the finer.
    lane_sum, pair_sum = _INT16 // max(centre, layout.largest - centre), _INT16 // layout.largest
    two_level = layout.block_units == 8 and layout.s.count > 0
    longest = lane_sum // (2 * (_TYPICAL if two_level else _LARGEST))
    if pair_sum < 2 * _LARGEST and not two_level:
        return coding
    run = min(coding.run, 1 << longest.bit_length() - 1)
    limits = (lane_sum * (lane_sum < 2 * run * _LARGEST), pair_sum * (pair_sum < 2 * _LARGEST))
    return coding._replace(method="pairs", run=run, block=layout.block_units * two_level, limits=limits)


def encode(isa: Isa, x: Tensor, norm: Norm | None, coding: Coding) -> tuple[Tensor, Launch]:
    """[T, k, K] -> the records of T * k tokens, and the launch that fills them."""
    tokens, chunks = x.shape[0] * x.shape[1], -(-x.shape[2] // (UNIT * coding.chunk))
    records = empty(chunks, tokens, coding.chunk * coding.record_bytes, dtype=torch.uint8)
    return records, Launch(isa, _encode, tokens, x, norm, records, Fixed(coding))


def _encode(isa: Isa, token: Value, x: Array, norm: Record, records: Array, coding: Coding) -> None:
    row, columns = x[token // x.shape[1], token % x.shape[1]], x.shape[2]
    factor = None if norm is None else maths.inverse_rms(row, norm.eps)

    def write(unit: Value, part: Lanes) -> None:
        values = row[part] if norm is None else row[part] * factor * norm.weight[part]
        record = records[unit // coding.chunk, token].pointer + unit % coding.chunk * coding.record_bytes
        if coding.method == "float":
            record.store(values)
        else:
            _quantize(values, record, coding)

    whole = columns // UNIT
    for unit in loop(whole):
        write(unit, Lanes(unit * UNIT, UNIT))
    if coding.method == "float":
        with when(columns % UNIT > 0):
            write(whole, Lanes(whole * UNIT, UNIT, vector(range(UNIT), I32) < columns % UNIT))


def _quantize(values: Value, record: Pointer, coding: Coding) -> None:
    # Compared as integers, NaN is the largest magnitude. So it reaches the scale, and from there every output.
    bounds, (lane_limit, pair_limit) = [values], coding.limits  # each code may round up by a half
    if lane_limit:
        quads = concat([maths.fold(run, add, 4) for run in maths.magnitude(values).split(4 * coding.run)])
        bounds.append((quads[::2] + quads[1::2]) * (_LARGEST / (lane_limit - coding.run - 1)))
    if pair_limit:
        bounds.append((values[::2] + values[1::2]) * (_LARGEST / (pair_limit - 2)))
    largest = reduce(maximum, (maths.fold(maths.magnitude(bound).view(I32), maximum) for bound in bounds))[0].view(F32)
    scale, codes = largest / _LARGEST, maths.rounded(values * where(largest > 1e-36, _LARGEST / largest, 0))
    record.store(codes.to(I8))
    record.store(scale, at=SCALE_AT)
    if coding.has_starts:
        for index, run in enumerate(codes.split(4 * coding.run)):
            quad = maths.fold(run, add, 4)
            start = (quad[::2] + quad[1::2]).to(I16) if coding.method == "pairs" else maths.total(quad)
            record.store(start * -coding.centre, at=STARTS_AT + 4 * index)
    if coding.offsets:
        for index, group in enumerate(codes.split(UNIT // coding.groups)):
            record.store(maths.total(group).to(F32) * scale, at=coding.sums_at + 4 * index)
