"""A few tokens: one launch from the residual stream to the residual stream, at the speed of memory.

A persistent program covers whole rows. Each thread keeps the activations of a few units in registers, and has the
next rows' weights in flight while it multiplies the current ones. Tiles are [tokens, depth, rows, lanes]: a thread
holds `depth` units of a row, which lie `lanes` apart.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nybble.backends.gpu import decode, grids
from nybble.backends.gpu.codes import quads
from nybble.backends.gpu.job import Io, Job, Part, finish, io_argument, owns, part_arguments
from nybble.backends.gpu.streams import Streams, as_words, load_units
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.tuples import unstack
from nybble.backends.gpu.vendor import await_inputs, dot4, reserve_shared
from nybble.backends.gpu.weights import is_small, layout_of, units_of
from nybble.formats.layout import UNIT

MOST_TOKENS = 4
_FEW_BYTES = 4 << 20  # such as a router's
# Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits, quicker than a conversion.
ROUNDER = tl.constexpr(12582912.0)


@dataclass(frozen=True)
class Tiling:
    columns: int
    int8: bool  # whether activations are quantised
    lanes: int
    rows: int  # in each turn of a program's loop
    depth: int
    tokens: int  # that share one pass over the weights
    warps: int
    resident: int  # threads on each processor
    grid_bytes: int

    @property
    def units(self) -> int:
        return ceil_div(self.columns, UNIT)


def _takes_int8(job: Job, quantize_activations: bool) -> bool:
    return quantize_activations and all(layout_of(p.matrix.format).kind != "float" for p in job.projections)


def rereads(job: Job, quantize_activations: bool) -> bool:
    """Only int8 activations share a pass over the weights. More passes matter unless the weights are few."""
    large = sum(p.matrix.nbytes for p in job.projections) > _FEW_BYTES
    return large and len(job.out) > 1 and not job.routing and not _takes_int8(job, quantize_activations)


def tiling(job: Job, target: Target, quantize_activations: bool) -> Tiling:
    matrix, int8 = job.projections[0].matrix, _takes_int8(job, quantize_activations)
    tokens = min(power_of_two(len(job.out)), MOST_TOKENS) if int8 and not job.routing else 1
    units = max(8, power_of_two(units_of(matrix)))
    depth, resident = _registers(job, tokens, units) if int8 else (1, 512)
    depth = max(min(depth, units // 8), units // 512)
    lanes = units // depth
    threads = max(lanes, 256 if resident % 256 == 0 else 128)
    # About 64 bytes a thread in flight cover the latency of memory. Fewer threads want more, if the loop is long.
    long = tokens > 2 and not job.activation and units <= 128 and job.out.shape[1] >= 128 * target.processors
    lean = all(is_small(p.matrix.format) and layout_of(p.matrix.format).s.count <= 1 for p in job.projections)
    in_flight = 128 if long and lean else 64
    unit_bytes = max(sum(max(layout_of(p.matrix.format).low_bytes, 16) for p in part) for part in job.parts)
    rows = power_of_two(in_flight // (unit_bytes * depth)) * threads // lanes
    warps = threads // target.warp
    return Tiling(matrix.columns, int8, lanes, rows, depth, tokens, warps, max(threads, resident), job.grid_bytes)


def _registers(job: Job, tokens: int, units: int) -> tuple[int, int]:
    """The depth, which saves sums across threads, and the resident threads. A unit's activations take 10 registers."""
    layout, formats = layout_of(job.projections[0].matrix.format), [p.matrix.format for p in job.projections]
    costly = job.activation and any(layout_of(each).kind == "table" or not is_small(each) for each in formats)
    if tokens == 1:
        if job.norm and units <= 64 and layout.low_bytes >= 16:  # so that a warp still reads a single row
            return 2, 512
        return 4, 256 if costly else 512
    if tokens == 2 and units <= 256 and not costly:
        return (4, 384) if layout.kind == "grid" and units <= 128 and not job.activation else (2, 512)
    return 2 if costly else 4, 256


@triton.jit
def _activations(io: Io, unit: tl.tensor, token: tl.tensor, T: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """Words of 4 int8 codes, or 32 floats, and their scale. Each is [tokens, depth, 1, lanes]."""
    token, column = tl.expand_dims(token, 4), tl.expand_dims(unit, 4) * 32 + tl.arange(0, 32)
    if io.norm is not None:
        weight = tl.load(io.norm + column, column < T.columns, 0.0)
    await_inputs(PTX)
    live = (token < io.outputs) & (column < T.columns)
    values = tl.load(io.x + token // io.visits * io.x_stride + column, live, 0.0).to(tl.float32)
    scale = tl.full(values.shape[:-1], 1.0, tl.float32)
    if io.norm is not None:
        squares = tl.sum(tl.sum(tl.sum(values * values, 1, keep_dims=True), 4), 3, keep_dims=True)
        scale *= tl.rsqrt(squares / T.columns + io.eps)
        values *= weight
    if T.int8:
        # Compared as integers, so that a NaN is the largest.
        largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 4).to(tl.float32, bitcast=True)
        rounded = values * tl.expand_dims(tl.fdiv(127.0, tl.maximum(largest, 1e-30)), 4) + ROUNDER
        codes = tl.reshape(rounded.to(tl.int32, bitcast=True) & 255, values.shape[:-1] + [8, 4])
        parts = unstack(tl.sum(codes << tl.arange(0, 4) * 8, 5), 8)
        scale *= largest * (1 / 127)
    else:
        parts = unstack(values, 32)
    return parts, scale


@triton.jit
def _products(
    w: Streams, units: tl.tuple, x: tl.tuple, x_scale: tl.tensor, used: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Each thread's part of the dot products: [tokens, 1, rows, lanes]."""
    L: tl.constexpr = w.layout
    units, total = as_words(units, PTX), 0.0
    if len(x) == 32:
        values = decode.weights(w, units, tl.float32, PTX)
        for i in tl.static_range(32):
            total += values[i] * x[i]
    else:
        codes = quads(w, units, PTX)
        GROUPS: tl.constexpr = decode.groups_in_unit(L)
        for group in tl.static_range(GROUPS):
            dot: tl.tensor = 0
            x_sum: tl.tensor = 0  # the compiler lifts this out of the loop over rows
            for quad in tl.static_range(group * 8 // GROUPS, (group + 1) * 8 // GROUPS):
                dot = dot4(codes[quad], x[quad], dot, PTX)
                x_sum = dot4(0x01010101, x[quad], x_sum, PTX)
            centred = dot.to(tl.float32)
            if L.zero != 0:
                centred -= L.zero * x_sum.to(tl.float32)
            total += decode.scale_of(w, units, group) * centred
            if L.block_bytes == 4:
                total += decode.offset_of(w, units, group) * x_sum.to(tl.float32)
    return tl.sum(tl.where(used, total * x_scale, 0.0), 1, keep_dims=True)


@triton.jit
def _load_rows(
    part: Part, first: tl.tensor, count: tl.tensor, lane: tl.tensor, held: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    row = tl.arange(0, T.rows)[None, None, :, None]
    live = (row < count) & (lane + held < T.units)
    return [load_units(f.w, first * T.units, row * T.units + lane, held, live) for f in part.factors]


@triton.jit
def _multiply_part(
    part: Part, io: Io, room: tl.tensor, ACTIVATION: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr
) -> None:
    lane = tl.arange(0, T.lanes)[None, None, None, :]
    held = tl.arange(0, T.depth)[None, :, None, None] * T.lanes
    token = tl.program_id(1) * T.tokens + tl.arange(0, T.tokens)[:, None, None, None]
    begin, step = (tl.program_id(0) - part.first_program) * T.rows, part.programs * T.rows
    expert, readable = tl.zeros((), tl.int64), part.rows
    if io.ids is not None:
        await_inputs(PTX)
        chosen = tl.load(io.ids + tl.program_id(1))
        known = (chosen >= 0) & (chosen < io.experts)
        expert, readable = tl.where(known, chosen, 0).to(tl.int64), tl.where(known, part.rows, 0)
    base = expert * part.rows
    units = _load_rows(part, base + begin, readable - begin, lane, held, T)
    room = grids.stage(part.factors, room)
    x, x_scale = _activations(io, lane + held, token, T, PTX)

    for first in tl.range(begin + step, part.rows + step, step, num_stages=1):
        following = _load_rows(part, base + first, readable - first, lane, held, T)
        # Lane i finishes token i. Shaped and clamped like the weights, the results need not move between threads.
        row, output = first - step + tl.arange(0, T.rows)[None, None, :, None], tl.program_id(1) * T.tokens + lane
        live = (lane < T.tokens) & (output < io.outputs) & (row < part.rows)
        row = tl.broadcast_to(tl.minimum(row, part.rows - 1), live.shape)
        if io.residual is not None:
            before = tl.load(io.residual + output * io.residual_stride + part.first_column + row, live)
        products = _products(grids.staged(part.factors, 0, room), units[0], x, x_scale, held < T.units, PTX)
        if ACTIVATION is None:
            totals: tl.tuple = (tl.sum(products, 3, keep_dims=True),)
        else:  # joined, the two sums share their barriers
            ups = _products(grids.staged(part.factors, 1, room), units[1], x, x_scale, held < T.units, PTX)
            totals = tl.split(tl.sum(tl.join(products, ups), 3, keep_dims=True))
        if T.tokens > 1:
            totals = [tl.sum(tl.where(token == output, total, 0.0), 0, keep_dims=True) for total in totals]
        y = finish(totals, part, expert, row, live & (row < readable), ACTIVATION)
        if io.residual is not None:
            y += before
        tl.store(io.out + output * io.out_stride + part.first_column + row, y, live)
        units = following


@triton.jit
def _matvec(
    parts: tl.tuple, io: Io, PARTS: tl.constexpr, ACTIVATION: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr
) -> None:
    """The grid is (the programs of all parts, groups of tokens)."""
    room = reserve_shared(T.grid_bytes, PTX)
    for i in tl.static_range(PARTS):
        if owns(parts[i]):
            _multiply_part(parts[i], io, room, ACTIVATION, T, PTX)


def run(job: Job, target: Target, quantize_activations: bool) -> None:
    tiles = tiling(job, target, quantize_activations)
    # Programs are shared out by bytes, so that all parts end together.
    sizes = [sum(p.matrix.nbytes for p in part) for part in job.parts]
    groups = ceil_div(len(job.out), tiles.tokens)
    wanted = max(1, tiles.resident // (tiles.warps * target.warp) * target.processors // groups)
    programs = [
        min(max(1, wanted * size // sum(sizes)), ceil_div(part[0].matrix.rows, tiles.rows))
        for size, part in zip(sizes, job.parts, strict=True)
    ]
    parts, io = part_arguments(job, programs), io_argument(job)
    target.launch(
        _matvec,
        (sum(programs), groups),
        parts,
        io,
        len(parts),
        job.activation,
        tiles,
        num_warps=tiles.warps,
        resident=tiles.resident,
    )
