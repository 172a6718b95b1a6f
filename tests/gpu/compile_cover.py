"""Compiles a cover of the kernels for one target, with no GPU. Run as a module, with the target's name."""

import re
import sys
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget

from nybble import formats
from nybble.backends.gpu import GpuBackend, weights
from nybble.backends.gpu.target import PLAIN_SHARED, Target
from nybble.backends.records import Attention, Batch, DeltaNet, Matrix, Norm, Projection, RecurrentState

# What Triton calls it, and the shared memory that a program may use.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 163 << 10),
    "sm_89": (GPUTarget("cuda", 89, 32), 99 << 10),
    "sm_90": (GPUTarget("cuda", 90, 32), 227 << 10),
    "sm_120": (GPUTarget("cuda", 120, 32), 99 << 10),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 64 << 10),
}
CPU = torch.device("cpu")
empty = torch.empty


@dataclass
class StandInDriver:
    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def check_layouts(compiled):
    """Triton chooses which thread holds what. A wrong choice gives right results, at a third of the speed."""
    move = {"_matvec": "convert_layout", "_matmul": "local_load"}.get(compiled.name)
    if move and compiled.metadata.target.arch == 90:
        loops = re.findall(r"scf\.for.*?scf\.yield", compiled.asm["ttgir"], re.DOTALL)
        assert loops and move not in "".join(loops), f"the loop of {compiled.name} moves data between threads"


def check_shared_memory(compiled, limit):
    tritons, reserved = compiled.metadata.shared, re.findall(r"room\[(\d+)", compiled.asm.get("ptx", ""))
    assert tritons + sum(map(int, reserved)) <= (PLAIN_SHARED if reserved and tritons <= PLAIN_SHARED else limit)


class CompileOnly:
    def __init__(self, kernel, shared_memory):
        self.kernel, self.shared_memory = kernel, shared_memory

    def __getitem__(self, grid):
        def compile(*args, **options):
            compiled = self.kernel.warmup(*args, grid=grid, **options)
            check_shared_memory(compiled, self.shared_memory)
            check_layouts(compiled)
            print(compiled.name)
            for arg in args:  # nothing ran, and the host may use an output as an index
                if isinstance(arg, torch.Tensor):
                    arg.zero_()

        return compile


class Compiler(Target):
    def launch(self, kernel, *args, **options):
        super().launch(CompileOnly(kernel, self.shared_memory), *args, **options)


def projection(format, *shape):
    format = formats.named(format)
    return Projection(Matrix(format, shape, weights.empty_streams(format, shape[:-1], shape[-1], CPU)))


def batch(tokens):
    sizes = (tokens,), (tokens,), (2,), (1, 64), (1,)
    return Batch(*(empty(size, dtype=torch.int32) for size in sizes), tokens)


def attend(backend, tokens, kv_type, size):
    q, k, v = empty(tokens, 12, size).split([8, 2, 2], 1)
    cache, rotations = backend.allocate_cache(2, 2, size, kv_type), empty(tokens, 2, size // 2)
    backend.attention(q, k, v, Attention(1.0), cache, batch(tokens), rotations=rotations)


def cover(backend):
    """Each kernel, each kind of code, and the largest tiles."""
    norm = Norm(empty(1024), 1e-5)
    mixed = [projection(format, 64, 1024) for format in ("Q4_K", "IQ2_XS", "MXFP4")]
    backend.embedding(empty(1, dtype=torch.int32), mixed[1].matrix)
    backend.linear(empty(1, 1024), mixed, norm=norm, residual=empty(1, 192))
    backend.linear(empty(16, 1024), [projection("Q6_K", 64, 1024)])
    backend.glu(empty(128, 1024), mixed[0], mixed[2])
    backend.linear(empty(32, 1024), mixed[1:2])
    routing = backend.route(empty(512, 8), 2)
    backend.combine(
        backend.linear(empty(512, 1024), [projection("IQ4_XS", 8, 64, 1024)], routing=routing), empty(512, 2)
    )
    backend.rotations(empty(1, dtype=torch.int32), empty(64))
    attend(backend, 1, "f16", 512)
    attend(backend, 1, "q4_0", 128)
    attend(backend, 512, "q8_0", 128)
    if backend.target.copies_tiles:
        attend(backend, 2048, "f16", 256)
    spec, state = (
        DeltaNet(1, empty(512, 4), empty(2), empty(2), norm),
        RecurrentState(empty(1, 3, 512), empty(1, 2, 128, 128)),
    )
    for tokens in (1, 64):
        backend.delta_net(*empty(tokens, 772).split([512, 2, 2, 256], 1), spec, state, batch(tokens))
    backend.hadamard(empty(1, 4096))
    backend.pick(empty(1, 4096), empty(1, 5), empty(1), empty(1, dtype=torch.int64), "nucleus")
    for name in ("Q4_K", "IQ2_XXS"):
        backend.search().approximate(formats.named(name), empty(1, 32), empty(32), empty(1, 2))


if __name__ == "__main__":
    target, shared_memory = TARGETS[sys.argv[1]]
    triton.runtime.driver.set_active(StandInDriver(target))
    backend = GpuBackend(CPU)
    ptx = target.arch if target.backend == "cuda" else 0
    vars(backend)["target"] = Compiler(CPU, sys.argv[1], 100, shared_memory, ptx, target.warp_size)
    cover(backend)
