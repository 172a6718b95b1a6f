"""`nybble run`: answer a prompt, or hold a conversation."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import nybble
from nybble.cli import options
from nybble.errors import InputError
from nybble.progress import printable, progress

if TYPE_CHECKING:
    from nybble import LLM, Sampling

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(
    model: options.Model,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Without one, each line of input is a turn.")] = None,
    file: Annotated[Path | None, Option("-f", "--file", help="Read the prompt from a file.")] = None,
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="A system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    max_tokens: Annotated[int, Option("-n", "--n-predict", min=-1, help="Most tokens a reply; -1: no limit.")] = -1,
    temperature: Annotated[float, Option("--temp", help="0 always picks the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(help="0 is off.")] = 40,
    top_p: Annotated[float, Option(help="1 is off.")] = 0.95,
    min_p: Annotated[float, Option(help="0 is off.")] = 0.05,
    repeat_penalty: Annotated[float, Option(help="1 is off.")] = 1.0,
    seed: Annotated[int, Option("-s", "--seed", help="-1 picks one at random.")] = -1,
    stop: Annotated[list[str] | None, Option(help="End a reply at this text. May be repeated.")] = None,
    json_schema: Annotated[str | None, Option("-j", "--json-schema", help="Reply in JSON of this schema.")] = None,
    speculate: Annotated[bool, Option(help="Guess ahead where the reply repeats earlier text.")] = True,
    context: options.Context = None,
    kv_type: options.KvType = "f16",
    device: options.Device = "auto",
    gpu_layers: options.GpuLayers = None,
    cpu_moe: options.CpuMoe = False,
    n_cpu_moe: options.SomeCpuMoe = None,
    tensor_parallel: options.TensorParallel = None,
    precision: options.Precision = "fast",
    threads: options.Threads = None,
    lora: options.Lora = None,
) -> None:
    """Answer a prompt, or chat."""
    if file is not None:
        if prompt is not None:
            raise InputError("give the prompt with -p or with -f, not both")
        text = options.read_text(file)
        prompt = text.removesuffix("\n") if raw else text.rstrip()  # a raw prompt may end in white space on purpose
    if prompt == "":
        raise InputError("the prompt is empty")
    if raw and system is not None:
        raise InputError("--raw uses no template, so it has no place for a system prompt")
    sampling = nybble.Sampling(
        max_tokens=None if max_tokens == -1 else max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        seed=None if seed == -1 else seed,
        stop=stop or (),
        json_schema=json_schema,
    )
    messages = [] if system is None else [{"role": "system", "content": system}]
    header = options.open_model(model, device, context=context, kv_type=kv_type)
    prompts = header.prompts(context)
    if not raw and prompts.template.source is None:
        raise InputError("this model has no chat template: use --raw")

    def ask(turn: str) -> list[int]:
        messages.append({"role": "user", "content": turn})
        return prompts.encode(turn) if raw else prompts.conversation(messages)

    questions = map(ask, _turns()) if prompt is None else [ask(prompt)]  # a prompt is checked before the load
    with options.loaded(
        header,
        gpu_layers,
        cpu_moe,
        n_cpu_moe,
        tensor_parallel,
        device=device,
        context=context,
        kv_type=kv_type,
        precision=precision,
        speculate=speculate,
        threads=threads,
        lora=lora,
    ) as llm:
        for asked in questions:
            reply = _reply(llm, asked, sampling, chatting=prompt is None)
            messages.append({"role": "assistant", "content": reply})


def _turns() -> Iterator[str]:
    """The lines of input that are not blank."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and history)
        print("Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            line = input("> " if is_terminal and sys.stdout.isatty() else "").removeprefix("\ufeff").removesuffix("\r")
            if line.strip():
                yield line


def _reply(llm: "LLM", prompt: list[int], sampling: "Sampling", chatting: bool) -> str:
    """Prints the reply as it comes, and then its speed."""
    is_terminal, started = sys.stdout.isatty(), time.perf_counter()
    request = llm.submit(prompt, sampling)
    times = []
    try:
        with progress("Reading the prompt, and compiling any new kernels"):
            first = next(pieces := iter(request))
        for piece in chain([first], pieces):
            times.append(time.perf_counter())
            text = _TERMINAL_CONTROLS.sub(lambda found: printable(found[0]), piece.text) if is_terminal else piece.text
            print(text, end="", flush=True)
    except KeyboardInterrupt:
        request.cancel()
        if not (chatting and sys.stdin.isatty()):
            raise
    print(flush=True)
    result = request.result()
    notes = [f"{len(result.prompt_tokens)} prompt tokens in {times[0] - started:.2f} s"] if times else []
    if len(times) > 1:
        notes.append(f"{len(result.tokens)} generated at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s")
    if result.finish_reason == "length" and len(result.tokens) != sampling.max_tokens:
        notes.append(f"stopped because the context of {llm.context} tokens is full")
    if notes:
        print(f"[{'; '.join(notes)}]", file=sys.stderr)
    return result.text
