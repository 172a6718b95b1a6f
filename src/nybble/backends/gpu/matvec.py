"""A few tokens: one launch from the residual stream to the residual stream, at the speed of memory.

A persistent program covers whole rows. Each thread keeps one unit's activations in registers, and has the next
rows' weights in flight while it multiplies the current ones.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from nybble.backends.gpu import decode
from nybble.backends.gpu.job import Job, finish, io_argument, owns, part_arguments, prefetch_rows, rows_to_prefetch
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.vendor import await_inputs, dot4
from nybble.backends.gpu.weights import layout_of, units_of

MOST_TOKENS = 4
# Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits, quicker than a conversion.
ROUNDER = tl.constexpr(12582912.0)


@dataclass(frozen=True)
class Tiling:
    columns: int
    int8: bool  # whether activations are quantised
    tokens: int  # that share one pass over the weights
    rows: int  # in each turn of a program's loop
    lanes: int  # units in a row, rounded up to a power of two
    warps: int
    per_processor: int  # programs


def tiling(job: Job, target: Target, quantize_activations: bool) -> Tiling:
    matrix = job.projections[0].matrix
    int8 = quantize_activations and all(layout_of(p.matrix.format).kind != "float" for p in job.projections)
    lanes = max(8, power_of_two(units_of(matrix)))
    tokens = min(power_of_two(len(job.out)), MOST_TOKENS) if int8 and not job.routing else 1
    threads = min(max(lanes, 256), 512)
    # About 64 bytes a thread in flight cover the latency of memory.
    unit_bytes = max(sum(layout_of(p.matrix.format).low_bytes for p in part) for part in job.parts)
    rows = max(1, min(4, power_of_two(64 // unit_bytes)) * threads // lanes)
    return Tiling(matrix.columns, int8, tokens, rows, lanes, threads // target.warp, 512 // threads)


@triton.jit
def _activations(io, token, COLUMNS: tl.constexpr, LANES: tl.constexpr, INT8: tl.constexpr):
    """Words of 4 int8 codes, or 32 floats, and their scale. Each is [LANES, 1, tokens]."""
    token = token[None, :, :, None]
    column = tl.arange(0, LANES)[:, None, None, None] * 32 + tl.arange(0, 32)
    live = (token < io.outputs) & (column < COLUMNS)
    values = tl.load(io.x + token // io.visits * io.x_stride + column, live, 0.0).to(tl.float32)
    scale = tl.full(values.shape[:-1], 1.0, tl.float32)
    if io.norm is not None:
        scale *= tl.rsqrt(tl.sum(tl.sum(values * values, 3), 0, keep_dims=True) / COLUMNS + io.eps)
        values *= tl.load(io.norm + column, column < COLUMNS, 0.0)
    if INT8:
        # Compared as integers, so that a NaN is the largest.
        largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 3).to(tl.float32, bitcast=True)
        rounded = values * tl.fdiv(127.0, tl.maximum(largest, 1e-30))[:, :, :, None] + ROUNDER
        codes = tl.reshape(rounded.to(tl.int32, bitcast=True) & 255, values.shape[:-1] + [8, 4])
        parts = decode.unstack(tl.sum(codes << tl.arange(0, 4) * 8, 4), 8)
        scale *= largest * (1 / 127)
    else:
        parts = decode.unstack(values, 32)
    return parts, scale


@triton.jit
def _products(w, units, x, x_scale, PTX: tl.constexpr):
    """Each unit's dot product with its activations: [lanes, rows, tokens]."""
    L: tl.constexpr = w.layout
    total = 0.0
    if len(x) == 32:
        values = decode.weights(w, units, True, PTX)
        for i in tl.static_range(32):
            total += values[i] * x[i]
    else:
        codes = decode.quads(w, units, PTX)
        GROUPS: tl.constexpr = decode.groups_in_unit(L)
        for group in tl.static_range(GROUPS):
            dot, x_sum = 0, 0  # the compiler lifts x_sum out of the loop over rows
            for quad in tl.static_range(group * 8 // GROUPS, (group + 1) * 8 // GROUPS):
                dot = dot4(codes[quad], x[quad], dot, PTX)
                x_sum = dot4(0x01010101, x[quad], x_sum, PTX)
            centred = dot.to(tl.float32)
            if L.zero != 0:
                centred -= L.zero * x_sum.to(tl.float32)
            total += decode.scale_of(w, units, group) * centred
            if L.block_bytes == 4:
                total += decode.offset_of(w, units, group) * x_sum.to(tl.float32)
    return total * x_scale


@triton.jit
def _load_rows(part, first_row, first, rows, UNITS: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr):
    lane, row = tl.arange(0, LANES)[:, None, None], tl.arange(0, ROWS)[None, :, None]
    return [decode.load_units(f.w, first_row + first, row, lane, UNITS, row < rows - first) for f in part.factors]


@triton.jit
def _multiply_part(part, io, ahead, ACTIVATION: tl.constexpr, TILES: tl.constexpr, PTX: tl.constexpr):
    UNITS: tl.constexpr = (TILES.columns + 31) // 32
    program, step = tl.program_id(0) - part.first_program, part.programs * TILES.rows
    token = tl.program_id(1) * TILES.tokens + tl.arange(0, TILES.tokens)[None, :]
    expert, rows = tl.zeros((), tl.int64), part.rows
    if io.ids is not None:
        await_inputs(PTX)
        chosen = tl.load(io.ids + tl.program_id(1))
        known = (chosen >= 0) & (chosen < io.experts)
        expert, rows = tl.where(known, chosen, 0).to(tl.int64), tl.where(known, rows, 0)
    units = _load_rows(part, expert * part.rows, program * TILES.rows, rows, UNITS, TILES.rows, TILES.lanes)
    if io.ids is None:
        prefetch_rows(part, step + program * ahead, ahead, UNITS, ACTIVATION, PTX)
        await_inputs(PTX)
    x, x_scale = _activations(io, token, TILES.columns, TILES.lanes, TILES.int8)

    for first in tl.range(program * TILES.rows, part.rows, step, num_stages=1):
        following = _load_rows(part, expert * part.rows, first + step, rows, UNITS, TILES.rows, TILES.lanes)
        row = first + tl.arange(0, TILES.rows)[:, None]
        column, live = part.first_column + row, (token < io.outputs) & (row < part.rows)
        if io.residual is not None:
            before = tl.load(io.residual + token * io.residual_stride + column, live)
        products = _products(part.factors[0].w, units[0], x, x_scale, PTX)
        if ACTIVATION is None:
            totals = (tl.sum(products, 0),)
        else:  # joined, the two sums share their barriers
            totals = tl.split(tl.sum(tl.join(products, _products(part.factors[1].w, units[1], x, x_scale, PTX)), 0))
        y = finish(totals, part, expert, row, row < rows, ACTIVATION)
        if io.residual is not None:
            y += before
        tl.store(io.out + token * io.out_stride + column, y, live)
        units = following


@triton.jit(do_not_specialize=["ahead"])
def _matvec(parts, io, ahead, PARTS: tl.constexpr, ACTIVATION: tl.constexpr, TILES: tl.constexpr, PTX: tl.constexpr):
    """The grid is (the programs of all parts, groups of tokens)."""
    for i in tl.static_range(PARTS):
        if owns(parts[i]):
            _multiply_part(parts[i], io, ahead, ACTIVATION, TILES, PTX)


def run(job: Job, target: Target, quantize_activations: bool) -> None:
    tiles = tiling(job, target, quantize_activations)
    # Programs are shared out by bytes, so that all parts end together.
    sizes = [sum(p.matrix.nbytes for p in part) for part in job.parts]
    total = max(sum(sizes), 1)
    wanted = max(1, tiles.per_processor * target.processors // ceil_div(len(job.out), tiles.tokens))
    programs = [
        min(max(1, wanted * size // total), ceil_div(part[0].matrix.rows, tiles.rows))
        for size, part in zip(sizes, job.parts, strict=True)
    ]
    ahead = rows_to_prefetch(job, sum(programs))
    grid = (sum(programs), ceil_div(len(job.out), tiles.tokens))
    parts, io = part_arguments(job, programs), io_argument(job)
    target.launch(_matvec, grid, parts, io, ahead, len(parts), job.activation, tiles, num_warps=tiles.warps)
