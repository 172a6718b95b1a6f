"""The kernel benchmark, which also checks that both programs compute the same product."""

import os
from pathlib import Path

import pytest
import torch

from benchmarks import ggml_matmul


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's libraries")
def test_the_benchmark_fills_a_row_for_each_format(monkeypatch, capsys):
    monkeypatch.setattr(ggml_matmul, "SHAPES", {1: (64, 512), 512: (32, 256)})
    monkeypatch.setattr(ggml_matmul, "ROTATED_BYTES", 1 << 15)
    ggml_matmul.main(Path(os.environ["NYBBLE_LLAMA_CPP_BIN"]), "Q4_K,IQ3_S,F16", torch.get_num_threads(), turns=1)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [(row[0], len(row)) for row in rows] == [("Q4_K", 8), ("IQ3_S", 8), ("F16", 8)]
