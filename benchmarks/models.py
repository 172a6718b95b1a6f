"""Writes a model of a real shape with random, valid weights and no vocabulary, for nybble and llama.cpp to time."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nybble import gguf
from nybble.formats import BY_NAME, Format, Plain, random_blocks
from nybble.gguf import TensorInfo
from nybble.quantizer.recipes import Recipe, find_recipe, plan

_POOL_BLOCKS = 4096
_SLAB_BLOCKS = 262_147  # a prime above any row count, so that no two rows of a matrix are equal


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    experts: int = 0
    experts_used: int = 0


SHAPES = {
    "1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "8B": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "30B-A3B": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8),
}


def write_model(path: Path, shape: Shape, mix: str) -> None:
    """`mix` is a recipe such as Q4_K_M, or one type for every layer matrix, with Q4_K embeddings and a Q6_K output."""
    recipe = _recipe(mix.upper())
    metadata = _metadata(shape) | {"general.file_type": recipe.file_type}
    tensors = plan(recipe, metadata, _tensors(shape))
    rng = np.random.default_rng(0)
    gguf.write(path, metadata, tensors, (piece for tensor in tensors for piece in _data(tensor, shape, rng)))


def _recipe(mix: str) -> Recipe:
    if mix not in BY_NAME or mix == "Q8_0" or isinstance(BY_NAME[mix].code, Plain):
        return find_recipe(mix)
    return Recipe(find_recipe("MXFP4_MOE" if mix == "MXFP4" else mix).file_type, mix, {"token_embd": "Q4_K"})


def _metadata(shape: Shape) -> dict[str, Any]:
    settings = {
        "block_count": shape.layers,
        "context_length": 131072,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": shape.head_size,
        "rope.freq_base": 500000.0,
    }
    if shape.experts:
        settings |= {
            "expert_count": shape.experts,
            "expert_used_count": shape.experts_used,
            "expert_feed_forward_length": shape.feed_forward,
        }
    return {
        "general.architecture": shape.architecture,
        "general.name": "random weights",
        "general.quantization_version": 2,
        "tokenizer.ggml.model": "none",
        **{f"{shape.architecture}.{key}": value for key, value in settings.items()},
    }


def _tensors(shape: Shape) -> list[TensorInfo]:
    width, queries, keys = shape.width, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    suffix, stack = ("_exps", (shape.experts,)) if shape.experts else ("", ())
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, shape.feed_forward, width),
        f"ffn_up{suffix}": (*stack, shape.feed_forward, width),
        f"ffn_down{suffix}": (*stack, width, shape.feed_forward),
    }
    if shape.architecture == "qwen3moe":
        layer |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    if shape.experts:
        layer["ffn_gate_inp"] = (shape.experts, width)
    sizes = {f"blk.{index}.{name}": size for index in range(shape.layers) for name, size in layer.items()}
    sizes |= {"token_embd": (shape.vocabulary, width), "output_norm": (width,)}
    if not shape.tied:
        sizes["output"] = (shape.vocabulary, width)
    return [TensorInfo.of(f"{name}.weight", "F32", size) for name, size in sizes.items()]


def _data(tensor: TensorInfo, shape: Shape, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(tensor.shape) == 1:
        # Random attention averages the tokens together, after which routers would send them all to the same experts.
        is_damped = shape.experts and tensor.name.endswith("attn_norm.weight")
        yield np.full(tensor.shape, 0.02 if is_damped else 1, np.float32)
        return
    slab, start, left = _slab(tensor.format), rng.integers(_SLAB_BLOCKS), tensor.numel // tensor.format.block_size
    while left:
        yield (piece := slab[start : start + left])
        start, left = 0, left - len(piece)


@functools.cache
def _slab(format: Format) -> np.ndarray:
    rng = np.random.default_rng(format.id)
    return random_blocks(format, _POOL_BLOCKS, rng)[rng.integers(_POOL_BLOCKS, size=_SLAB_BLOCKS)]


def main(
    model: Annotated[str, typer.Argument(help=" or ".join(SHAPES))],
    mix: Annotated[str, typer.Argument(help="A recipe such as Q4_K_M, or one type such as IQ4_XS.")],
    output: Path,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only this many layers.")] = None,
) -> None:
    """Write a model of a real shape with random weights."""
    if (shape := SHAPES.get(model.upper())) is None:
        raise typer.BadParameter(f"choose a model from {', '.join(SHAPES)}")
    write_model(output, replace(shape, layers=layers or shape.layers), mix)


if __name__ == "__main__":
    typer.run(main)
