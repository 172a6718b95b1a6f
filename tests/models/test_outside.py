"""Each architecture against two outsiders: transformers on the checkpoint, and llama.cpp on our GGUF file."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from nybble import backends, gguf, models
from nybble.quantizer.convert import convert
from tests.support import llama_cpp_converter
from tests.support.checkpoints import CASES, edited_tensors, expected_logits, random_model
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import VOCABULARY, assert_match, run

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=140).tolist()  # past two pages, and any window or chunk
CONTEXT = 256
# llama.cpp ignores these architectures' windows, and always rounds YaRN's ramp.
UNLIKE_LLAMA_CPP = {"mistral-sliding", "phi3-sliding", "gpt-oss-untruncated"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(case):
        folder, model = tmp_path_factory.mktemp(case), random_model(case)
        model.save_pretrained(folder)
        if case.startswith("qwen35"):
            add_draft_block(folder)
        convert(folder, folder / "model.gguf", "F32")
        return folder / "model.gguf", expected_logits(model, TOKENS)

    return make


def add_draft_block(folder):
    """Published checkpoints have a multi-token-prediction block, which transformers neither makes nor runs."""
    with edited_tensors(folder) as tensors:
        like = {name.partition("layers.1.")[2]: tensor for name, tensor in tensors.items() if "layers.1." in name}
        norm = like["input_layernorm.weight"]
        tensors |= {f"mtp.layers.0.{name}": tensor for name, tensor in like.items()}
        tensors |= {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        tensors["mtp.fc.weight"] = torch.ones(len(norm), 2 * len(norm))


def load(path):
    return models.load(gguf.open(path), backends.resolve("reference"), CONTEXT)


def test_every_architecture_has_a_case():
    assert {CASES[case][0] for case in CASES.keys() - UNLIKE_LLAMA_CPP} == set(models.ARCHITECTURES)


@pytest.mark.parametrize("chunk", [None, 1], ids=["prompt", "token_by_token"])
@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(made, case, chunk):
    path, expected = made(case)
    assert gguf.open(path).metadata["general.architecture"] == CASES[case][0]
    assert_match(run(load(path), TOKENS, chunk), expected)


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
@pytest.mark.parametrize("case", sorted(CASES.keys() - UNLIKE_LLAMA_CPP))
def test_matches_llama_cpp(made, case, monkeypatch):
    # On a CPU it looks GELU up in a float16 table, which alone would use up the tolerance.
    gelu = F.gelu
    monkeypatch.setattr(F, "gelu", lambda x, **options: gelu(x.half().float(), **options).half().float())
    path, _ = made(case)
    assert_match(run(load(path), TOKENS), torch.from_numpy(llama_cpp_logits(path, TOKENS, CONTEXT)))


@pytest.mark.skipif("NYBBLE_LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's source")
def test_runs_the_files_of_llama_cpps_converter(made):
    cases = sorted(CASES.keys() - {"mistral-sliding", "gpt-oss"})  # it drops that window, and YaRN's `truncate`
    folders = [made(case)[0].parent for case in cases]
    result = subprocess.run([sys.executable, "-P", llama_cpp_converter.__file__, *folders], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-2000:]
    for case, folder in zip(cases, folders, strict=True):
        assert_match(run(load(folder / "theirs.gguf"), TOKENS), made(case)[1])
