"""What the caller says about where a model runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nybble import backends
from nybble.backends.records import Precision
from nybble.engine.options import check_integer
from nybble.errors import InputError

if TYPE_CHECKING:
    from nybble.gguf import File
    from nybble.models.adapted import Delta


@dataclass(frozen=True)
class Setup:
    """The arguments of `nybble.load` that shape the weights. A rank that it starts gets them as JSON."""

    device: backends.Device = "auto"
    context: int | None = None
    precision: Precision | None = None
    deterministic: bool = False
    threads: int | None = None
    lora: str | None = None
    tensor_parallel: int = 1
    gpu_layers: int | None = None
    cpu_moe: bool | int | None = None

    def __post_init__(self) -> None:
        check_integer("threads", self.threads, 1, 1024, optional=True)
        check_integer("tensor_parallel", self.tensor_parallel, 1, 1024)
        check_integer("gpu_layers", self.gpu_layers, 0, 2**31 - 1, optional=True)
        if not isinstance(self.cpu_moe, bool):
            check_integer("cpu_moe", self.cpu_moe, 0, 2**31 - 1, optional=True)
        if self.tensor_parallel > 1 and (self.gpu_layers is not None or self.cpu_moe):
            raise InputError("tensor_parallel cannot be combined with gpu_layers or cpu_moe")
        if self.tensor_parallel > 1 and isinstance(self.device, backends.Backend):
            raise InputError("with tensor_parallel the device must be a name, and not a back end")

    def backend(self, device: backends.Device) -> backends.Backend:
        options = {"precision": self.precision, "deterministic": self.deterministic}
        return backends.resolve(device, **{name: value for name, value in options.items() if value})

    def deltas(self, file: File) -> dict[str, Delta]:
        if self.lora is None:
            return {}
        from nybble.interop.adapters import read_adapter  # it brings the converter, which other loads do without

        return read_adapter(self.lora, file)
