"""KL divergence from a float32 run of the same weights, ours and llama.cpp's: `python -m benchmarks.accuracy`."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import typer

import nybble
from benchmarks.compare import LlamaFolder, output_of

CONTEXT = 512
_FLOOR = 16  # llama.cpp saves no log-probability further than this below the largest


def saved_scores(path: Path) -> tuple[np.ndarray, np.ndarray, int]:
    """From `--kl-divergence-base`: tokens [chunks, context], rows of uint16 [chunks, scored, ...], the vocabulary."""
    _, vocabulary, chunks = map(int, np.fromfile(path, np.int32, 3, offset=8))
    tokens = np.fromfile(path, np.int32, chunks * CONTEXT, offset=20).reshape(chunks, CONTEXT)
    rows = np.memmap(path, np.uint16, "r", 20 + tokens.nbytes).reshape(chunks, CONTEXT // 2 - 1, -1)
    return tokens, rows, vocabulary


def divergences(model: Path, saved: Path, device: str) -> torch.Tensor:
    """[2, tokens]: ours and llama.cpp's, on the very tokens that it scored."""
    tokens, rows, vocabulary = saved_scores(saved)
    exact, fast = nybble.load(model, device, CONTEXT, "f32", "f32"), nybble.load(model, device, CONTEXT)
    found = []
    for chunk, packed in zip(tokens.tolist(), rows, strict=True):
        if fast.tokenizer.adds_bos:
            chunk[0] = fast.tokenizer.bos_id
        truth, ours = (llm.logits(chunk[:-1], CONTEXT // 2).double().log_softmax(-1) for llm in (exact, fast))
        step, least = np.array(packed[:, :4]).view(np.float32).T[:, :, None]
        theirs = torch.from_numpy(packed[:, 4 : 4 + vocabulary] * step.astype(np.float64) + least)
        # Each is floored as that file is, so that its floor favours neither.
        truth, ours = (scores.maximum(scores.amax(-1, keepdim=True) - _FLOOR) for scores in (truth, ours))
        truth, ours, theirs = (scores.log_softmax(-1) for scores in (truth, ours, theirs))
        found.append(torch.stack([(truth.exp() * (truth - scores)).sum(-1) for scores in (ours, theirs)]))
    return torch.cat(found, 1)


def main(text: Path, models: list[Path], llama: LlamaFolder, chunks: int = 8, device: str = "cpu") -> None:
    """Both programs run with their defaults. The float32 run is nybble's: an F16 model shows that llama.cpp agrees."""
    print("| model | nybble | llama.cpp | ratio, with its standard error |\n|---|--:|--:|--:|")
    for model in models:
        with tempfile.TemporaryDirectory() as scratch:
            saved, threads = Path(scratch, "scores"), os.environ.get("OMP_NUM_THREADS", -1)
            options = ["-c", CONTEXT, "--chunks", chunks, "-fa", "on", "-t", threads, "--kl-divergence-base", saved]
            output_of(llama.resolve() / "llama-perplexity", "-m", model, "-f", text, *options)
            ours, theirs = divergences(model, saved, device)
        ratio = ours.mean() / theirs.mean()
        error = (ours - ratio * theirs).std() / len(ours) ** 0.5 / theirs.mean()
        print(f"| {model.stem} | {ours.mean():.3g} | {theirs.mean():.3g} | {ratio:.2f} ± {error:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
