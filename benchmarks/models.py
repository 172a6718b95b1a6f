"""Writes a model of a real shape with random, valid weights, for nybble and llama.cpp to time."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from nybble import gguf
from nybble.formats import BY_NAME, Format, Plain, random_blocks
from nybble.gguf import TensorInfo
from nybble.models import tensors_for
from nybble.quantizer.recipes import Recipe, find_recipe, plan
from tests.support.vocabulary import vocabulary_metadata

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
    settings: Mapping[str, Any] = field(default_factory=dict)  # further keys; a tuple repeats over the layers
    optional: tuple[str, ...] = ()  # tensors that the architecture can do without; * is each layer


_QWEN35 = {
    "full_attention_interval": 4,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
_QWEN35_MOE = _QWEN35 | {"expert_shared_feed_forward_length": 512}
_GEMMA4 = {
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": (True,) * 5 + (False,),
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "rope.dimension_count_swa": 256,
    "embedding_length_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
_GEMMA4_31B = _GEMMA4 | {"attention.head_count_kv": (16,) * 5 + (4,)}
_GEMMA4_26B = _GEMMA4 | {"attention.head_count_kv": (8,) * 5 + (2,), "feed_forward_length": 2112}
_GEMMA4_TENSORS = ("rope_freqs.weight", "blk.*.layer_output_scale.weight", "blk.*.ffn_down_exps.scale")
_GPT_OSS = {
    "attention.sliding_window": 128,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
_QKV_BIASES = tuple(f"blk.*.attn_{name}.bias" for name in "qkv")
_GPT_OSS_BIASES = (
    *_QKV_BIASES,
    "blk.*.attn_output.bias",
    *(f"blk.*.ffn_{name}.bias" for name in ("gate_inp", "gate_exps", "up_exps", "down_exps")),
)

SHAPES = {
    "1B": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "8B": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256),
    "30B-A3B": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, experts_used=8),
    "0.5B": Shape("qwen2", 24, 896, 4864, 14, 2, 64, 151936, tied=True, optional=_QKV_BIASES),
    "4B": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, tied=True),
    "32B": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936),
    "70B": Shape("llama", 80, 8192, 28672, 64, 8, 128, 128256),
    "QWEN35-9B": Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248320, settings=_QWEN35),
    "QWEN35-35B-A3B": Shape("qwen35moe", 40, 2048, 512, 16, 2, 256, 248320, False, 256, 8, _QWEN35_MOE),
    "GEMMA4-31B": Shape("gemma4", 60, 5376, 21504, 32, 4, 512, 262144, True, 0, 0, _GEMMA4_31B, _GEMMA4_TENSORS),
    "GEMMA4-26B-A4B": Shape("gemma4", 30, 2816, 704, 16, 2, 512, 262144, True, 128, 8, _GEMMA4_26B, _GEMMA4_TENSORS),
    "GPT-OSS-20B": Shape("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201088, False, 32, 4, _GPT_OSS, _GPT_OSS_BIASES),
}


def write_model(path: Path, shape: Shape, mix: str, vocabulary: bool = False) -> None:
    """`mix` is a recipe such as Q4_K_M, or one type for every layer matrix, with Q4_K embeddings and a Q6_K output."""
    recipe = _recipe(mix.upper())
    metadata = _metadata(shape) | {"general.file_type": recipe.file_type}
    if vocabulary:
        metadata |= vocabulary_metadata(shape.vocabulary)
    tensors = plan(recipe, metadata, _tensors(shape, metadata))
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
    for key, value in shape.settings.items():
        settings[key] = list(islice(cycle(value), shape.layers)) if isinstance(value, tuple) else value
    return {
        "general.architecture": shape.architecture,
        "general.name": "random weights",
        "general.quantization_version": 2,
        "tokenizer.ggml.model": "none",
        **{f"{shape.architecture}.{key}": value for key, value in settings.items()},
    }


def _tensors(shape: Shape, metadata: dict[str, Any]) -> list[TensorInfo]:
    optional = {name.replace("*", str(index)) for name in shape.optional for index in range(shape.layers)}
    return tensors_for(metadata, optional if shape.tied else optional | {"output.weight"})


def _data(tensor: TensorInfo, shape: Shape, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if len(tensor.shape) == 1:
        yield np.full(tensor.shape, _vector_value(tensor.name, shape), np.float32)
        return
    slab, start, left = _slab(tensor.format), rng.integers(_SLAB_BLOCKS), tensor.numel // tensor.format.block_size
    while left:
        yield (piece := slab[start : start + left])
        start, left = 0, left - len(piece)


def _vector_value(name: str, shape: Shape) -> float:
    # Random attention averages the tokens together, after which routers would send them all to the same experts.
    if shape.experts and name.endswith("attn_norm.weight"):
        return 0.02
    usual = {".bias": 0, "ssm_a": -0.1, "shexp.weight": 0.02, "layer_output_scale.weight": 0.7}
    return next((value for ending, value in usual.items() if name.endswith(ending)), 1)


@functools.cache
def _slab(format: Format) -> np.ndarray:
    rng = np.random.default_rng(format.id)
    return random_blocks(format, _POOL_BLOCKS, rng)[rng.integers(_POOL_BLOCKS, size=_SLAB_BLOCKS)]


def main(
    model: Annotated[str, typer.Argument(help=" or ".join(SHAPES))],
    mix: Annotated[str, typer.Argument(help="A recipe such as Q4_K_M, or one type such as IQ4_XS.")],
    output: Path,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only this many layers.")] = None,
    vocabulary: Annotated[bool, typer.Option(help="Add a made-up vocabulary, so that it takes text.")] = False,
) -> None:
    """Write a model of a real shape with random weights."""
    if (shape := SHAPES.get(model.upper())) is None:
        raise typer.BadParameter(f"choose a model from {', '.join(SHAPES)}")
    write_model(output, replace(shape, layers=layers or shape.layers), mix, vocabulary)


if __name__ == "__main__":
    typer.run(main)
