import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.models import Shape, write_model
from nybble.gguf import TensorInfo
from nybble.quantizer.importance import Entry, ImportanceMatrix
from nybble.quantizer.pipeline import quantize_model
from nybble.quantizer.recipes import RECIPES, plan


def test_q4_k_m_gives_more_bits_to_some_layers():
    roles = ("attn_q", "attn_v", "ffn_down", "ffn_gate_inp")
    names = [f"blk.{layer}.{role}.weight" for layer in range(32) for role in roles] + ["token_embd.weight"]
    metadata = {"general.architecture": "llama", "llama.block_count": 32}
    planned = plan(RECIPES["Q4_K_M"], metadata, [TensorInfo.of(name, "F32", (4, 256)) for name in names])
    types = {tensor.name: tensor.format.name for tensor in planned}
    favoured = [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]
    for layer in range(32):
        better = "Q6_K" if layer in favoured else "Q4_K"
        assert [types[f"blk.{layer}.{role}.weight"] for role in roles] == ["Q4_K", better, better, "F32"]
    assert types["token_embd.weight"] == "Q6_K"  # with no output.weight, it is the output too


@pytest.mark.parametrize(("columns", "expected"), [(4864, "Q4_K"), (896, "Q5_0"), (100, "F16")])
def test_rows_that_do_not_divide_fall_back(columns, expected):
    (tensor,) = plan(RECIPES["Q4_K_M"], {}, [TensorInfo.of("blk.0.ffn_up.weight", "F32", (256, columns))])
    assert tensor.format.name == expected


_BASE = Shape("llama", 16, 256, 256, 4, 1, 64, 32)
SHAPES = {
    "grouped": _BASE,
    "tied, with odd rows": replace(_BASE, kv_heads=2, feed_forward=384, tied=True),
    "4 experts": replace(_BASE, architecture="qwen3moe", kv_heads=2, experts=4, experts_used=2, feed_forward=256),
    "8 experts": replace(_BASE, architecture="qwen3moe", experts=8, experts_used=2),
    "80 layers": replace(_BASE, layers=80),
}


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
@pytest.mark.parametrize("shape", SHAPES)
def test_llama_quantize_picks_the_same_types(tmp_path, shape):
    model, imatrix = tmp_path / "model.gguf", tmp_path / "imatrix.gguf"
    write_model(model, SHAPES[shape], "F16")
    entry = Entry(np.ones((1, 256), np.float32), np.ones((1, 1), np.float32))
    ImportanceMatrix({"blk.0.attn_q.weight": entry}, ["text"], 1, 512).write(imatrix)
    program = Path(os.environ["NYBBLE_LLAMA_CPP_BIN"]) / "llama-quantize"
    for recipe in RECIPES.keys() - {"NVFP4"}:
        for options in [{"imatrix": imatrix}] + [{}] * (recipe != "IQ3_XXS"):  # which is never made without one
            flags = ["--imatrix", imatrix] if options else []
            log = subprocess.run([program, "--dry-run", *flags, model, recipe], capture_output=True, text=True).stderr
            lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", log)
            theirs = {name: (new or old).upper() for name, old, new in lines}
            ours = quantize_model(model, tmp_path / "out.gguf", recipe, dry_run=True, **options).tensors
            assert {tensor.name: tensor.format.name for tensor in ours} == theirs, (recipe, options)
