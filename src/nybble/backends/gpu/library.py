"""Long prompts: expand the weights into bounded scratch memory, and let the vendor's GEMM multiply."""

import torch
import triton
import triton.language as tl

from nybble.backends.base import Backend
from nybble.backends.expanded import multiply
from nybble.backends.gpu.job import Io, Job, Part, finish, io_argument, part_arguments
from nybble.backends.gpu.norm import normalize
from nybble.backends.gpu.target import Target, ceil_div
from nybble.backends.gpu.vendor import await_inputs

_BLOCK = 2048


@triton.jit
def _finish(
    part: Part, io: Io, sums: tl.tensor, up_sums: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The sums have the shape of `io.out`, and may be it. The grid is (tokens, blocks of the part's rows)."""
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, live = token * io.out_stride + part.first_column + row, row < part.rows
    await_inputs(PTX)
    totals: tl.tuple = (tl.load(sums + place, live).to(tl.float32),)
    if ACTIVATION is not None:
        totals += (tl.load(up_sums + place, live).to(tl.float32),)
    y = finish(totals, part, 0, row, live, ACTIVATION)
    if io.residual is not None:
        y += tl.load(io.residual + token * io.residual_stride + part.first_column + row, live)
    tl.store(io.out + place, y, live)


def run(job: Job, target: Target, backend: Backend) -> None:
    x, out = job.x, job.out
    if job.norm or x.dtype != target.narrow:
        x = normalize(target, x, job.norm, target.narrow)
    up = torch.empty_like(out) if job.activation else None
    for projections, part in zip(job.parts, part_arguments(job, [0] * len(job.parts)), strict=True):
        for projection, sums in zip(projections, (out, up), strict=False):
            assert sums is not None
            multiply(backend, x, projection.matrix, sums[:, part.first_column : part.first_column + part.rows])
        if any(extra is not None for extra in (up, job.residual, projections[0].bias, projections[0].scale)):
            grid = (len(out), ceil_div(part.rows, _BLOCK))
            target.launch(_finish, grid, part, io_argument(job), out, up, job.activation, _BLOCK)
