import os
from dataclasses import replace
from pathlib import Path

import pytest
import typer

from benchmarks import compare, interfaces
from benchmarks.models import Shape, write_model
from nybble import backends, gguf, models
from tests.support.models import run

DENSE = Shape("llama", 2, 256, 256, 4, 2, 64, 128)
MIXTURE = Shape("qwen3moe", 2, 256, 256, 4, 2, 64, 128, experts=8, experts_used=2)


@pytest.mark.parametrize(("shape", "mix"), [(DENSE, "Q4_K_M"), (DENSE, "Q8_0"), (MIXTURE, "IQ2_XXS")])
def test_a_random_model_tells_its_tokens_apart(tmp_path, shape, mix):
    write_model(tmp_path / "m.gguf", shape, mix)
    file = gguf.open(tmp_path / "m.gguf")
    assert file.tensors["blk.0.attn_q.weight"].format.name == mix.removesuffix("_M")
    logits = run(models.load(file, backends.resolve("reference")), range(32))
    assert logits.isfinite().all() and len(logits.argmax(1).unique()) > 4


@pytest.mark.parametrize("text", ["", "pp", "pp512x4", "tg64@1x2", "512"])
def test_a_workload_that_cannot_be_compared_is_refused(text):
    with pytest.raises(typer.BadParameter):
        compare.Workload.parse(text)


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
def test_side_by_side(tmp_path, capsys):
    write_model(tmp_path / "m.gguf", DENSE, "Q8_0")
    compare.main(
        [tmp_path / "m.gguf"], Path(os.environ["NYBBLE_LLAMA_CPP_BIN"]), "pp512+tg4@8,tg4x2", threads=1, rounds=1
    )
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| m ")]
    assert [row[1] for row in rows] == ["pp512@8", "tg4@8", "tg4x2"]
    assert all(float(speed.replace(",", "")) > 0 for row in rows for speed in row[2:4])


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
def test_every_interface_is_timed(tmp_path, capsys):
    write_model(tmp_path / "m.gguf", replace(DENSE, vocabulary=4096), "Q8_0", vocabulary=True)
    interfaces.main(tmp_path / "m.gguf", Path(os.environ["NYBBLE_LLAMA_CPP_BIN"]), "7")
    (row,) = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| m ")]
    assert len(row) == 8 and all(float(figure.replace(",", "")) > 0 for figure in row[1:])
