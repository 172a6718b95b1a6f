"""The NVIDIA instructions that kernels use, each beside its portable twin. `PTX` is as in `Target`."""

import triton
import triton.language as tl


@triton.jit
def dot4(unsigned, signed, total, PTX: tl.constexpr):
    """total + the dot product of two words of four bytes."""
    if PTX:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;", "=r,r,r,r", [unsigned, signed, total], tl.int32, True, 1
        )
    else:
        for byte in tl.static_range(4):
            total += (unsigned >> 8 * byte & 255) * (signed << 24 - 8 * byte >> 24)
    return total


@triton.jit
def pick_bytes(low, high, nibbles, PTX: tl.constexpr):
    """Byte i of the result is the byte of (low, high) that nibble i names, from 0 to 7."""
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, nibbles], tl.int32, True, 1
        )
    else:
        picked = 0
        for byte in tl.static_range(4):
            index = nibbles >> 4 * byte & 7
            picked |= (tl.where(index < 4, low, high) >> (index & 3) * 8 & 255) << 8 * byte
    return picked


@triton.jit
def prefetch(pointer, size, PTX: tl.constexpr):
    """Has one thread start moving the aligned part of `size` bytes into the L2 cache. The portable twin does nothing."""
    if PTX >= 90:
        first = pointer.to(tl.int64) + 15 & -16
        tl.inline_asm_elementwise(
            """{.reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p;
            @p cp.async.bulk.prefetch.L2.global [$1], $2;}""",
            "=r,l,r", [first, (pointer.to(tl.int64) + size - first).to(tl.int32) & -16], tl.int32, False, 1,
        )  # fmt: skip


@triton.jit
def await_inputs(PTX: tl.constexpr):
    """A kernel starts while the last one still runs. This waits for that one to end, and lets the next one start."""
    if PTX >= 90:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
