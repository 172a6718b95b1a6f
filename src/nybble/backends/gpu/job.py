"""What every form of matmul shares: the description of a job, its kernel arguments, and its epilogue."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nybble.backends import records
from nybble.backends.gpu import grids
from nybble.backends.gpu.weights import as_argument, layout_of
from nybble.backends.records import Activation, Norm, Projection, Routing

CLAMP, CLAMPED_SLOPE = tl.constexpr(records.CLAMP), tl.constexpr(records.CLAMPED_SLOPE)


class Job(NamedTuple):
    """One call of `linear` or `glu`. With an activation, the two projections are the gate and up."""

    x: Tensor  # [inputs, K]
    projections: tuple[Projection, ...]
    out: Tensor  # [outputs, N]: a row for each token, or with `routing` for each visit
    activation: Activation | None
    norm: Norm | None
    residual: Tensor | None
    routing: Routing | None

    @property
    def parts(self) -> list[tuple[Projection, ...]]:
        """The projections behind each run of output columns."""
        return [self.projections] if self.activation else [(projection,) for projection in self.projections]

    @property
    def grid_bytes(self) -> int:
        """The shared memory that any one part needs for its grids."""
        return max(grids.room_for(layout_of(p.matrix.format) for p in part) for part in self.parts)

    def of_tokens(self, tokens: slice) -> "Job":
        """Only without `routing`."""
        residual = None if self.residual is None else self.residual[tokens]
        return self._replace(x=self.x[tokens], out=self.out[tokens], residual=residual)


class Factor(NamedTuple):
    """A `Projection` as a kernel argument."""

    w: Any
    bias: Any
    scale: Any


class Part(NamedTuple):
    """A kernel argument: a run of output columns, and the run of programs that computes it."""

    factors: Any  # one, or the gate and up
    rows: Any
    first_column: Any
    first_program: Any
    programs: Any


class Io(NamedTuple):
    """The rest of a `Job` as a kernel argument. Row i of `out` comes from row i // visits of x."""

    x: Any
    x_stride: Any
    visits: Any
    norm: Any
    eps: Any
    residual: Any
    residual_stride: Any
    out: Any
    out_stride: Any
    outputs: Any
    ids: Any
    experts: Any


def io_argument(job: Job) -> Io:
    x, projections, out, _, norm, residual, routing = job
    residual_stride = None if residual is None else residual.stride(0)
    ids, experts = (routing.ids, projections[0].matrix.shape[0]) if routing else (None, None)
    weight, eps = norm or (None, None)
    visits = len(out) // len(x)
    return Io(
        x, x.stride(0), visits, weight, eps, residual, residual_stride, out, out.stride(0), len(out), ids, experts
    )


def part_arguments(job: Job, programs: list[int]) -> tuple[Part, ...]:
    parts, column, program = [], 0, 0
    for projections, count in zip(job.parts, programs, strict=True):
        factors = tuple(Factor(as_argument(m.format, m.streams), bias, scale) for m, bias, scale in projections)
        parts.append(Part(factors, projections[0].matrix.rows, column, program, count))
        column, program = column + projections[0].matrix.rows, program + count
    return tuple(parts)


@triton.jit
def owns(part: Part, AXIS: tl.constexpr = 0) -> tl.tensor:
    return (tl.program_id(AXIS) >= part.first_program) & (tl.program_id(AXIS) < part.first_program + part.programs)


@triton.jit
def _affine(
    total: tl.tensor, factor: Factor, expert: tl.tensor, rows: tl.tensor, row: tl.tensor, live: tl.tensor
) -> tl.tensor:
    if factor.scale is not None:
        total *= tl.load(factor.scale + expert)
    if factor.bias is not None:
        total += tl.load(factor.bias + expert * rows + row, live, 0.0)
    return total


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-x))


@triton.jit
def finish(
    totals: tl.tuple, part: Part, expert: tl.tensor, row: tl.tensor, live: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    """The outputs for `row` of the part, from a sum for each of its factors."""
    y = _affine(totals[0], part.factors[0], expert, part.rows, row, live)
    if ACTIVATION is not None:
        up = _affine(totals[1], part.factors[1], expert, part.rows, row, live)
        if ACTIVATION == "silu":
            y *= sigmoid(y) * up
        elif ACTIVATION == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2z)
            y *= sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y)) * up
        else:
            y = tl.minimum(y, CLAMP, tl.PropagateNan.ALL)
            y *= sigmoid(y * CLAMPED_SLOPE) * (tl.clamp(up, -CLAMP, CLAMP, tl.PropagateNan.ALL) + 1)
    return y
