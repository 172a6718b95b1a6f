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
from nybble.backends.gpu.weights import layout_of

_BLOCK = 2048


@triton.jit
def _finish(
    part: Part, io: Io, sums: tl.tensor, up_sums: tl.tensor, scales: tl.tensor,
    ACTIVATION: tl.constexpr, ONLY_SCALES: tl.constexpr, BLOCK: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """The sums have the shape of `io.out`, and may be it. The grid is (tokens, blocks of the part's rows)."""
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, live = token * io.out_stride + part.first_column + row, row < part.rows
    await_inputs(PTX)
    scale = 1.0 if scales is None else tl.load(scales + token)
    if ONLY_SCALES:
        live &= scale != 1
    totals: tl.tuple = (tl.load(sums + place, live).to(tl.float32),)
    if ACTIVATION is not None:
        totals += (tl.load(up_sums + place, live).to(tl.float32),)
    y = finish([total * scale for total in totals], part, 0, row, live, ACTIVATION)
    if io.residual is not None:
        y += tl.load(io.residual + token * io.residual_stride + part.first_column + row, live)
    tl.store(io.out + place, y, live)


def stored_operand(job: Job, target: Target) -> torch.dtype | None:
    """The weights' own type, if they need no expanding."""
    first, *others = {layout_of(p.matrix.format).dtype for p in job.projections}
    is_ready = first in ("float16", "bfloat16") and not others and target.narrow != torch.float32
    return getattr(torch, first) if is_ready else None


def run(job: Job, target: Target, backend: Backend) -> None:
    x, out, operand = job.x, job.out, stored_operand(job, target) or target.narrow
    scales = out.new_empty(len(out), dtype=torch.float32) if operand == torch.float16 else None
    if job.norm or x.dtype != operand or scales is not None:
        x = normalize(target, x, job.norm, operand, scales=scales)
    sums = out if out.dtype in (operand, torch.float32) else torch.empty_like(out, dtype=torch.float32)
    up = torch.empty_like(sums) if job.activation else None
    for projections, part in zip(job.parts, part_arguments(job, [0] * len(job.parts)), strict=True):
        for projection, into in zip(projections, (sums, up), strict=False):
            assert into is not None
            multiply(backend, x, projection.matrix, into[:, part.first_column : part.first_column + part.rows])
        bare = all(extra is None for extra in (up, job.residual, projections[0].bias, projections[0].scale))
        if scales is not None or not bare:
            grid = (len(out), ceil_div(part.rows, _BLOCK))
            target.launch(_finish, grid, part, io_argument(job), sums, up, scales, job.activation, bare, _BLOCK)
