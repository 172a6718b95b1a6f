"""Arguments that several commands take, spelt as llama.cpp spells them."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import nybble
from nybble.errors import Error, InputError

if TYPE_CHECKING:
    from nybble import LLM
    from nybble.loading import Header

Model = Annotated[str, Argument(help="A GGUF file, org/repo:TAG on the Hugging Face Hub, or a safetensors checkpoint.")]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda, cuda:N, xpu, or reference for plain PyTorch.")]
Threads = Annotated[int | None, Option("-t", "--threads", min=1, help="CPU threads. [default: one a core]")]
Context = Annotated[
    int | None,
    Option(
        "-c", "--ctx-size", "--context", min=1, help="Most tokens in a sequence. [default: the model's, if it fits]"
    ),
]
KvType = Annotated[
    Literal["f32", "f16", "bf16", "q8_0", "q5_0", "q4_0", "iq4_nl"],
    Option("-ctk", "--kv-type", case_sensitive=False, help="The type of the cache's keys and values."),
]
Precision = Annotated[
    Literal["fast", "bf16", "tf32", "f32"], Option("--precision", help="How far activations may be narrowed.")
]
Deterministic = Annotated[
    bool, Option("--deterministic", help="On a GPU, give the same bits in any batch. A CPU always does.")
]
Lora = Annotated[Path | None, Option("--lora", help="A LoRA adapter: a GGUF file, or a folder that peft saved.")]
GpuLayers = Annotated[
    int | None,
    Option("-ngl", "--gpu-layers", "--n-gpu-layers", min=0, help="Layers on the GPU. [default: all that fit]"),
]
CpuMoe = Annotated[bool, Option("-cmoe", "--cpu-moe", help="Keep all experts on the CPU.")]
SomeCpuMoe = Annotated[
    int | None,
    Option(
        "-ncmoe", "--n-cpu-moe", min=0, help="Keep this many layers' experts on the CPU. [default: as few as must be]"
    ),
]
TensorParallel = Annotated[
    int | None,
    Option("--tensor-parallel", min=1, help="Share the model among this many processes. [default: 1, or torchrun's]"),
]
Json = Annotated[bool, Option("--json", help="Print the results as JSON.")]


def open_model(model: str, device: str, **wishes: Any) -> "Header":
    """Call it before anything imports PyTorch, so that a model which cannot run is refused at once."""
    from nybble.engine.sizing import Wishes
    from nybble.loading import Header

    wanted, header = Wishes(**wishes), Header(model)
    header.check_memory(device, wanted)
    return header


@contextmanager
def loaded(
    model: "str | Header",
    gpu_layers: int | None,
    cpu_moe: bool,
    n_cpu_moe: int | None,
    tensor_parallel: int | None,
    **settings: Any,
) -> Iterator["LLM"]:
    """`nybble.load`, but the command ends when a rank dies, even if it was only waiting for input."""
    from nybble.devices.launch import leave_soon, torchrun_ranks

    if cpu_moe and n_cpu_moe is not None:
        raise InputError("give --cpu-moe or --n-cpu-moe, not both")
    losses: list[tuple[Error, threading.Timer]] = []

    def stop(error: Error) -> None:
        losses.append((error, leave_soon(error)))
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    settings |= {"gpu_layers": gpu_layers, "cpu_moe": cpu_moe or n_cpu_moe, "on_loss": stop}
    try:
        with nybble.load(model, tensor_parallel=tensor_parallel or torchrun_ranks() or 1, **settings) as llm:
            yield llm
    finally:
        for error, timer in losses:
            timer.cancel()
            raise error from None


def read_text(path: Path) -> str:
    """A UTF-8 file's text, the same with or without a byte order mark or CRLF line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
