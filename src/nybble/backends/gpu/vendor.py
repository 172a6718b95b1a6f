"""The NVIDIA instructions that kernels use, each beside its portable twin. `PTX` is as in `Target`."""

import triton
import triton.language as tl


@triton.jit
def dot4(unsigned: tl.tensor, signed: tl.tensor, total: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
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
def pick_bytes(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Byte i of the result is the byte of (low, high) that nibble i names, from 0 to 7.

    A nibble from 8 to 15 gives zero, provided that the byte it would name without its top bit is under 128.
    """
    if PTX:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, nibbles], tl.int32, True, 1
        )
    else:
        picked = 0
        for byte in tl.static_range(4):
            index = nibbles >> 4 * byte & 15
            picked |= (tl.where(index < 4, low, tl.where(index < 8, high, 0)) >> (index & 3) * 8 & 255) << 8 * byte
    return picked


@triton.jit
def set_in(frame: tl.tensor, word: tl.tensor, BYTE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The top byte of `frame`, whose lowest is zero, with one byte of `word` in bits 8 to 15."""
    if PTX:
        framed = pick_bytes(word, frame, 0x7404 + 16 * BYTE, PTX)
    else:
        framed = frame & -0x1000000 | (word >> 8 * BYTE & 255) << 8
    return framed


@triton.jit
def in_register(WORD: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """A positive constant, disguised as a thread's own value.

    An instruction has room for one constant, and a second would be set up again before each use.
    """
    word = tl.full((), WORD, tl.int32)
    if PTX:  # the top bit of this mask is always set
        word = tl.maximum(word, tl.inline_asm_elementwise("mov.u32 $0, %lanemask_ge;", "=r", [], tl.int32, True, 1))
    return word


@triton.jit
def widened(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The same bits in a word. Without this, LLVM packs narrow values in pairs, which waits for their loads."""
    if PTX and x.dtype != tl.int32:
        x = tl.inline_asm_elementwise("cvt.u32.u16 $0, $1;", "=r,h", [x.to(tl.int16)], tl.int32, True, 1)
    return x


# Shared memory beside Triton's own. Its twin is global memory.


@triton.constexpr_function
def _declaration(size: int) -> str:
    return f"{{ .shared .align 1024 .b8 room[{size}]; mov.u32 $0, room; }}"


@triton.jit
def reserve_shared(BYTES: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """An address, or None. Whole kilobytes keep Triton's tiles, which follow, aligned."""
    return tl.inline_asm_elementwise(_declaration(BYTES), "=r", [], tl.int32, False, 1) if PTX and BYTES else None


@triton.jit
def store_shared(address: tl.tensor, word: tl.tensor) -> None:
    tl.inline_asm_elementwise("st.shared.u32 [$1], $2; // $0", "=r,r,r", [address, word], tl.int32, False, 1)


@triton.jit
def publish_shared(address: tl.tensor) -> tl.tensor:
    """The same address, once all threads have stored. Loads that start from it cannot be moved ahead of that."""
    tl.debug_barrier()
    return tl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [address], tl.int32, False, 1)


@triton.jit
def load_shared(address: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("ld.shared.u32 $0, [$1];", "=r,r", [address], tl.int32, True, 1)


# Pairs of 16-bit floats in a word, from sm_80 on. Their twin is the same arithmetic in float32.


@triton.jit
def twice(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    CONVERT: tl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $1;" if DTYPE == tl.float16 else "cvt.rn.bf16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(CONVERT, "=r,r", [x], tl.int32, True, 1)


@triton.jit
def fma2(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    FMA: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if DTYPE == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(FMA, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def halves(pair: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    bits = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], (tl.int16, tl.int16), True, 1)
    return bits[0].to(DTYPE, bitcast=True), bits[1].to(DTYPE, bitcast=True)


@triton.jit
def opaque(tile: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The same 16-bit tile. If Triton sees that an operand was joined, it loads it as slowly as 8-bit data."""
    if PTX:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 2)
    return tile


@triton.jit
def drain_dots(PTX: tl.constexpr) -> None:
    """Ends a loop whose left operands come from registers. On Hopper, dots still run when the next turn starts, and
    the compiler lets that turn overwrite their operands: wrong sums, whenever decoding is quicker than multiplying.
    """
    if PTX == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs(PTX: tl.constexpr, RELEASE: tl.constexpr = True) -> None:
    """A kernel starts while the last one still runs. This waits for that one to end, and lets the next one start.

    Kernels that overlap keep one split between shared memory and the L1 cache. So one that takes much shared memory
    does not `RELEASE`: the matvecs after it need the cache for their loads in flight.
    """
    if PTX >= 90:
        tl.extra.cuda.gdc_wait()
        if RELEASE:
            tl.extra.cuda.gdc_launch_dependents()
