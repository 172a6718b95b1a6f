"""`nybble perplexity`: how well a model predicts a text, by the method of llama.cpp's `llama-perplexity`."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import nybble
from nybble.cli import options
from nybble.errors import InputError
from nybble.progress import progress

if TYPE_CHECKING:
    from nybble import LLM
    from nybble.loading import Header


def perplexity(
    model: options.Model,
    file: Annotated[Path, Option("-f", "--file", help="The text, in UTF-8.")],
    context: Annotated[int, Option("-c", "--ctx-size", "--context", min=4, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, Option(min=1, help="Use at most this many chunks.")] = None,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="Also measure KL divergence from this model, with an f16 cache.")
    ] = None,
    kv_type: options.KvType = "f16",
    device: options.Device = "auto",
    gpu_layers: options.GpuLayers = None,
    cpu_moe: options.CpuMoe = False,
    n_cpu_moe: options.SomeCpuMoe = None,
    tensor_parallel: options.TensorParallel = None,
    precision: options.Precision = "fast",
    exact_base: Annotated[bool, Option("--exact-base", help="Run the base in float32, its cache too.")] = False,
    threads: options.Threads = None,
    lora: options.Lora = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity or KL divergence on a text."""
    if exact_base and base is None:
        raise InputError("--exact-base needs --base")
    text = options.read_text(file).removesuffix("\n")
    header = options.open_model(model, device, context=context, kv_type=kv_type)
    base_header = None if base is None else options.open_model(base, device, context=context)
    if base_header and _vocabulary(base_header) != _vocabulary(header):
        raise InputError(f"{base} has another vocabulary than {model}, so the two cannot be compared")
    from nybble.quantizer.observer import text_chunks

    pieces = text_chunks(header.tokenizer, text, context)[:chunks]
    common: dict[str, Any] = {
        "device": device,
        "context": context,
        "cache_tokens": context,
        "reuse_prefixes": False,
        "threads": threads,
    }
    with ExitStack() as stack:
        placement = gpu_layers, cpu_moe, n_cpu_moe, tensor_parallel
        llm = stack.enter_context(
            options.loaded(header, *placement, kv_type=kv_type, precision=precision, lora=lora, **common)
        )
        reference = None
        if base_header:
            common |= {"kv_type": "f32", "precision": "f32"} if exact_base else {"precision": precision}
            reference = stack.enter_context(nybble.load(base_header, **common))
        results = measure(llm, pieces, reference)
    if as_json:
        print(json.dumps(results))
        return
    print(f"perplexity {results['perplexity']:.4f} +/- {results['error']:.4f} over {results['tokens']} tokens")
    if reference:
        print(f"base perplexity {results['base_perplexity']:.4f}")
        print(f"mean KL divergence {results['kl']:.6f} +/- {results['kl_error']:.6f}")
        print(f"same likeliest token {results['same_top']:.2%}")


def measure(llm: "LLM", chunks: list[list[int]], base: "LLM | None") -> dict[str, float]:
    """Scores the second half of each chunk, so that every token has at least half a chunk before it."""
    losses, base_losses, divergences, agreements = [], [], [], []
    with progress("Measuring", len(chunks)) as advance:
        for chunk in chunks:
            half = len(chunk) // 2
            targets = (range(len(chunk) - half - 1), chunk[half + 1 :])
            scores = llm.logits(chunk[:-1], half).log_softmax(-1)
            losses += (-scores[targets]).tolist()
            if base:
                truth = base.logits(chunk[:-1], half).log_softmax(-1)
                base_losses += (-truth[targets]).tolist()
                agreements += (truth.argmax(-1) == scores.argmax(-1)).tolist()
                divergences += scores.neg_().add_(truth).mul_(truth.exp_()).sum(-1).tolist()
            advance(1)
    loss, error = _mean_and_error(losses)
    results = {"perplexity": math.exp(loss), "error": math.exp(loss) * error, "tokens": len(losses)}
    if base:
        results["kl"], results["kl_error"] = _mean_and_error(divergences)
        results["base_perplexity"] = math.exp(_mean_and_error(base_losses)[0])
        results["same_top"] = _mean_and_error(agreements)[0]
    return results


def _mean_and_error(values: list[float]) -> tuple[float, float]:
    mean = math.fsum(values) / len(values)
    return mean, math.sqrt(math.fsum((value - mean) ** 2 for value in values) / len(values) / max(len(values) - 1, 1))


def _vocabulary(header: "Header") -> tuple[int, list[str]]:
    return header.shapes.vocabulary_size, header.tokenizer.vocabulary.tokens
