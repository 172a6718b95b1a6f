"""What the tile rules know of a device, and the one place where kernels are launched on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import triton

from nybble.backends.gpu.compiling import ONLY_COMPILING

REGISTERS = 65536  # of a processor
PLAIN_SHARED = 48 << 10  # bytes that a program on an NVIDIA card gets without asking


@dataclass(frozen=True)
class Target:
    device: torch.device
    name: str
    processors: int
    shared_memory: int  # bytes that a program may use
    ptx: int = 0  # the NVIDIA compute capability whose instructions kernels may use; 0 keeps them portable
    warp: int = 32
    narrow: torch.dtype = torch.bfloat16  # what activations are narrowed to for the matrix units

    @property
    def copies_tiles(self) -> bool:
        """Whether it has a copy engine, and shared memory for the large tiles that repay using it."""
        return self.ptx >= 90 and self.shared_memory > 200 << 10

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *args: Any, resident: int = 0, crowded: bool = False, **options: Any
    ) -> Any:
        """Every kernel takes `PTX`, and calls `vendor.await_inputs` before it touches what the last one wrote.

        Registers are capped so that `resident` threads fit on a processor. A kernel is `crowded` if
        `vendor.reserve_shared` may take its shared memory past `PLAIN_SHARED`.
        """
        if self.ptx >= 90:
            options["launch_pdl"] = True
        if self.ptx and resident:
            options["maxnreg"] = min(REGISTERS // resident, 255)
        if self.ptx and crowded:  # Triton asks the driver for more only if its own part needs more
            options["min_shared_mem"] = PLAIN_SHARED + 1
        if not all(grid):
            return None
        with torch.accelerator.device_index(self.device.index):
            run = partial(kernel.warmup, grid=grid) if ONLY_COMPILING.get() else kernel[grid]
            return run(*args, PTX=self.ptx, enable_fp_fusion=True, **options)

    def prepare(self, kernel: Any, grid: tuple[int, ...], *args: Any) -> Callable[..., None]:
        """Launches, and returns a launch that skips Triton's look-up. It may be given other tensors, aligned alike."""
        if not (compiled := self.launch(kernel, grid, *args)):  # in the interpreter, or with nothing to do
            return partial(self.launch, kernel, grid)
        run, index, ptx = compiled[(*grid, 1, 1)], self.device.index, self.ptx

        def launch(*args: Any) -> None:
            with torch.accelerator.device_index(index):
                run(*args, ptx)

        return launch


@cache
def detect(device: torch.device, portable: bool) -> Target:
    if device.type == "cpu":
        return Target(
            device, "Triton's interpreter", 4, 64 << 10, narrow=torch.float32
        )  # it has no bfloat16 arithmetic
    card = getattr(torch, device.type).get_device_properties(device)
    shared = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    if device.type == "xpu":
        return Target(device, card.name, card.gpu_subslice_count, shared)
    ptx = 0 if portable or torch.version.hip else 10 * card.major + card.minor
    return Target(device, card.name, card.multi_processor_count, shared, ptx, card.warp_size)


# Triton's own versions of these cost microseconds a call on the host.
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
