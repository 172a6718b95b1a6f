"""Many tokens, on the matrix units: weights are decoded in registers and go there as the left operand.

The order of K is free if both operands agree. A thread keeps whole units, as everywhere, and the activations are
interleaved to match, so the loop moves nothing between threads. With a schedule, the same kernel is the grouped GEMM.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from nybble.backends.gpu import decode, experts, grids
from nybble.backends.gpu.job import Io, Job, Part, finish, io_argument, owns, part_arguments
from nybble.backends.gpu.norm import CHUNK, normalize
from nybble.backends.gpu.streams import Streams, as_words, load_units
from nybble.backends.gpu.target import Target, ceil_div, power_of_two
from nybble.backends.gpu.tuples import stack
from nybble.backends.gpu.vendor import await_inputs, drain_dots, reserve_shared
from nybble.backends.gpu.weights import is_small, layout_of, units_of
from nybble.formats.layout import UNIT

MOST_TOKENS = 128  # in a tile


@dataclass(frozen=True)
class Tiling:
    units: int  # of a row
    run: int  # neighbouring columns that go to one thread
    tokens: int
    warps: int  # of 32 threads; each owns 16 rows
    depth: int  # chunks in each turn of the loop
    stages: int  # turns of activations in shared memory
    resident: int  # threads on each processor
    split: bool  # whether several programs share the columns of a tile
    operands: str  # Triton's name for how float32 operands are multiplied
    copied: bool  # whether the copy engine brings the activations
    grid_bytes: int

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def turns(self) -> int:
        return ceil_div(self.units, 4 * self.depth)

    @property
    def padded_columns(self) -> int:
        return self.turns * self.depth * CHUNK


class Splits(NamedTuple):
    """A kernel argument: where the programs that share a tile meet. The last to arrive adds up, in a fixed order."""

    sums: Any  # float32 [tiles, splits, factors, rows, tokens]
    arrivals: Any  # int32 [tiles], zero at the start


def _run_length(job: Job) -> int:
    """A unit, or for floats 16 bytes: theirs are so long that each thread would load from a cache line of its own."""
    first, *others = (p.matrix for p in job.projections)
    spreads = layout_of(first.format).kind == "float" and all(other.format == first.format for other in others)
    return 16 // first.format.block_bytes if spreads and first.columns % CHUNK == 0 else UNIT


def tiling(job: Job, target: Target, dtype: torch.dtype, operands: str, deterministic: bool) -> tuple[Tiling, int]:
    """The tiles, and how many programs share the columns of each."""
    matrix = job.projections[0].matrix
    groups, factors = matrix.shape[0] if job.routing else 1, len(job.parts[0])
    chunks, narrow = ceil_div(matrix.columns, CHUNK), dtype != torch.float32
    unit_bytes = max(layout_of(p.matrix.format).low_bytes for p in job.projections)
    expected = ceil_div(3 * len(job.out), 2 * groups) if job.routing else len(job.out)  # some experts are busier
    # The largest tile leaves no registers for the addresses of activations, so it needs the copy engine.
    copies = narrow and target.copies_tiles
    roomy = copies and (factors == 1 or unit_bytes <= 32) and (not job.routing or expected > MOST_TOKENS)
    tokens = min(max(power_of_two(expected), 16), 32 if not narrow else MOST_TOKENS if roomy else 64)
    # That also repays two factors at half the size, and grids, whose look-ups the other way's fences would hold up.
    is_grid = layout_of(matrix.format).kind == "grid"
    copied = copies and (tokens == MOST_TOKENS or (tokens == 64 and factors == 2) or is_grid)

    # Several programs on a processor cover each other's waits. Tall ones read the activations less often.
    light = narrow and factors == 1 and unit_bytes <= 32
    rows = job.out.shape[1] * (groups if is_small(matrix.format) else 1)  # experts need the other registers
    tall = light and tokens >= 64 and unit_bytes <= 16 and rows >= 128 * target.processors
    warps, resident = 8 if tall else 4, 512 if tall or (light and tokens <= 32) else 256
    # With two chunks a turn, a 4-bit row is read a whole cache line at a time.
    depth = 2 if narrow and tokens <= 64 and not tall and factors * unit_bytes <= 32 and chunks >= 4 else 1
    stages = max(1, min(3, target.shared_memory // (2 * tokens * depth * CHUNK * dtype.itemsize)))

    tiles = ceil_div(job.out.shape[1], 16 * warps) * max(ceil_div(len(job.out), tokens), min(groups, len(job.out)))
    room, turns = target.processors * resident // (32 * warps), ceil_div(chunks, depth)
    splits = 1 if deterministic else max(1, min(room // tiles, turns // 2, 8))
    splits = ceil_div(turns, ceil_div(turns, splits))  # none is left without a turn
    sizes = units_of(matrix), _run_length(job), tokens, warps, depth, stages, resident
    return Tiling(*sizes, splits > 1, operands, copied, job.grid_bytes), splits


@triton.jit
def _load_turn(part: Part, first_row: tl.tensor, rows: tl.tensor, turn: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """For each chunk and factor, [2, 8 rows a warp, 4 units]: a thread gets its two rows of a matrix operand."""
    unit, thread = tl.arange(0, 4)[None, None, :], tl.arange(0, 8 * T.warps)[None, :, None]
    thread_row, held_row = thread // 8 * 16 + thread % 8, tl.arange(0, 2)[:, None, None] * 8
    first, place = first_row * T.units + turn * 4 * T.depth, thread_row * T.units + unit
    chunks: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(T.depth)):
        live = thread_row + held_row < rows
        if T.units % (4 * T.depth):
            live &= (turn * T.depth + chunk) * 4 + unit < T.units
        held = held_row * T.units + 4 * chunk
        chunks += ([load_units(f.w, first, place, held, live, T.run < 32) for f in part.factors],)
    return chunks


@triton.jit
def _accumulate(
    total: tl.tensor, w: Streams, units: tl.tuple, x: tl.tensor, T: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    values = tl.reshape(stack(decode.weights(w, as_words(units, PTX), x.dtype, PTX)), (2, T.warps, 8, 4, 16, 2))
    values = tl.reshape(tl.permute(values, 1, 0, 2, 4, 3, 5), (T.rows, 128))
    return tl.dot(values, x, total, input_precision=T.operands)


@triton.jit
def _meet(totals: tl.tuple, splits: Splits, ROWS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tuple:
    """The sums over all splits, and whether this program is the one that has them."""
    SIZE: tl.constexpr = ROWS * TOKENS
    tile, count = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    sums = splits.sums + tile * count * len(totals) * SIZE + tl.arange(0, ROWS)[:, None] + tl.arange(0, TOKENS) * ROWS
    for i in tl.static_range(len(totals)):
        tl.store(sums + (tl.program_id(2) * len(totals) + i) * SIZE, totals[i])
    tl.debug_barrier()
    last = tl.atomic_add(splits.arrivals + tile, 1, sem="acq_rel") == count - 1
    whole: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for pair in tl.range(0, tl.where(last, count, 0), 2, num_stages=1):
            for split in tl.static_range(2):
                index = (pair + split) * len(totals) + i
                total += tl.load(sums + index * SIZE, pair + split < count, 0.0, cache_modifier=".cg")
        whole += (total,)
    return whole, last


@triton.jit
def _multiply_part(
    part: Part, io: Io, copier: tl.tensor, schedule: experts.Schedule, splits: Splits, tokens: tl.tensor,
    room: tl.tensor, ROW_AXIS: tl.constexpr, ACTIVATION: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = T.rows
    program, tile = tl.program_id(ROW_AXIS) - part.first_program, tl.program_id(1 - ROW_AXIS)
    slot = tl.arange(0, T.tokens)[None, :]
    share = tl.cdiv(T.turns, tl.num_programs(2))
    begin, end = tl.program_id(2) * share, tl.minimum((tl.program_id(2) + 1) * share, T.turns)
    if schedule is None:
        expert, rows, first = tl.zeros((), tl.int64), part.rows, tile * T.tokens
        count = tokens - first
        output = first + slot
    else:
        await_inputs(PTX)
        chosen, first, count = experts.read_tile(schedule, tile)
        known = chosen < io.experts
        expert, rows = tl.where(known, chosen, 0).to(tl.int64), tl.where(known, part.rows, 0)
        output = tl.load(schedule.visits + first + slot, slot < count, 0)

    if count > 0:
        first_row, rows_left = expert * part.rows + program * ROWS, rows - program * ROWS
        current = _load_turn(part, first_row, rows_left, begin, T)
        shared = grids.stage(part.factors, room)
        if schedule is None:
            await_inputs(PTX)
            x = io.x + first.to(tl.int64) * T.padded_columns + slot * T.padded_columns + tl.arange(0, 128)[:, None]
        else:
            x = io.x + (output // io.visits).to(tl.int64) * T.padded_columns + tl.arange(0, 128)[:, None]
        total, up = tl.full((ROWS, T.tokens), 0, tl.float32), tl.full((ROWS, T.tokens), 0, tl.float32)
        for turn in range(begin, end):
            following = _load_turn(part, first_row, tl.where(turn + 1 < end, rows_left, 0), turn + 1, T)
            for chunk in tl.static_range(tl.constexpr(T.depth)):
                at = (turn * T.depth + chunk) * 128
                x_tile = tl.load(x + at, slot < count, 0.0) if copier is None else copier.load([first, at]).T
                total = _accumulate(total, grids.staged(part.factors, 0, shared), current[chunk][0], x_tile, T, PTX)
                if ACTIVATION is not None:
                    up = _accumulate(up, grids.staged(part.factors, 1, shared), current[chunk][1], x_tile, T, PTX)
            drain_dots(PTX)
            current = following

        total *= 1 / decode.shrink(part.factors[0].w.layout, io.x.dtype.element_ty, PTX)
        if ACTIVATION is not None:
            up *= 1 / decode.shrink(part.factors[1].w.layout, io.x.dtype.element_ty, PTX)
        totals, last = (total,) if ACTIVATION is None else (total, up), True
        if T.split:
            totals, last = _meet(totals, splits, ROWS, T.tokens)
        if last:
            row = program * ROWS + tl.arange(0, ROWS)[:, None]
            column, live = part.first_column + row, (row < part.rows) & (slot < count)
            y = finish(totals, part, expert, row, row < rows, ACTIVATION)
            if io.residual is not None:
                y += tl.load(io.residual + output.to(tl.int64) * io.residual_stride + column, live)
            tl.store(io.out + output.to(tl.int64) * io.out_stride + column, y, live)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    parts: tl.tuple, io: Io, copier: tl.tensor, schedule: experts.Schedule, splits: Splits, tokens: tl.tensor,
    PARTS: tl.constexpr, ACTIVATION: tl.constexpr, T: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (tiles of tokens, tiles of rows of all parts, splits), with the first two swapped for experts.

    So programs that share weights, or an expert's activations, run together and find them in the L2 cache.
    """
    ROW_AXIS: tl.constexpr = 1 if schedule is None else 0
    room = reserve_shared(T.grid_bytes, PTX)
    for i in tl.static_range(PARTS):
        if owns(parts[i], ROW_AXIS):
            _multiply_part(parts[i], io, copier, schedule, splits, tokens, room, ROW_AXIS, ACTIVATION, T, PTX)


def whole_tiles(job: Job) -> int:
    """How many tokens to multiply at once. A short last tile costs less on its own, unless it has floats to reread."""
    tokens, rest = len(job.out), len(job.out) % MOST_TOKENS
    whole = job.routing or layout_of(job.projections[0].matrix.format).kind == "float"
    return tokens if whole or tokens < MOST_TOKENS or rest > MOST_TOKENS // 2 else tokens - rest


def outruns_library(job: Job, target: Target) -> bool:
    """For a few tiles of tokens, if there are rows to fill the device. Cheap decoding keeps it ahead for longer."""
    formats, rows = [p.matrix.format for p in job.projections], sum(p.matrix.rows for p in job.projections)
    if target.ptx != 90 or rows < 64 * target.processors or any(layout_of(each).low_bytes > 16 for each in formats):
        return False
    cheap = all(layout_of(each).kind == "integer" and is_small(each) for each in formats)
    return len(job.out) <= (4 if cheap else 2.5) * MOST_TOKENS


def run(job: Job, target: Target, dtype: torch.dtype, operands: str, deterministic: bool) -> None:
    tiles, splits = tiling(job, target, dtype, operands, deterministic)
    matrix = job.projections[0].matrix
    programs = [ceil_div(part[0].matrix.rows, tiles.rows) for part in job.parts]
    schedule = job.routing and experts.schedule(target, job.routing, matrix.shape[0], tiles.tokens)
    token_tiles = len(schedule.tiles) if schedule else ceil_div(len(job.out), tiles.tokens)
    grid = (sum(programs), token_tiles, splits) if schedule else (token_tiles, sum(programs), splits)
    meeting = None
    if tiles.split:
        arrivals = job.x.new_empty(grid[0] * grid[1], dtype=torch.int32)
        shape = (len(arrivals), splits, len(job.parts[0]), tiles.rows, tiles.tokens)
        meeting = Splits(job.x.new_empty(shape, dtype=torch.float32), arrivals)

    # The copy engine takes neighbouring rows, and is slow to fill in any past the end.
    places = schedule.places if schedule and tiles.copied else None
    padded = len(job.out) + tiles.tokens if tiles.copied else len(job.x), tiles.padded_columns
    counters = meeting and meeting.arrivals
    x = normalize(target, job.x, job.norm, dtype, padded=padded, run=tiles.run, places=places, counters=counters)
    copier = TensorDescriptor.from_tensor(x, [tiles.tokens, CHUNK]) if tiles.copied else None
    # The count of tokens goes apart, as Triton compiles a tuple again for each divisibility of its numbers.
    io = io_argument(job)._replace(x=x, x_stride=None, norm=None, eps=None, outputs=None)
    target.launch(
        _matmul, grid, part_arguments(job, programs), io, copier, schedule, meeting, len(job.out),
        len(programs), job.activation, tiles, num_warps=tiles.warps, num_stages=tiles.stages, resident=tiles.resident,
        crowded=tiles.grid_bytes > 0 and tiles.tokens * dtype.itemsize > 32,
    )  # fmt: skip
