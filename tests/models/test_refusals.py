"""Files that cannot run are refused by name, before any weight is read."""

from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nybble
from nybble import backends, gguf, models
from nybble.backends.reference import ReferenceBackend
from tests.support.models import SETTINGS, run, tiny_model, tiny_parts, write_parts

REFERENCE = backends.resolve("reference")


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    def message(architecture="llama", keys=None, tensors=None, backend=REFERENCE):
        metadata, arrays = (
            {key: value for key, value in (given | (changes or {})).items() if value is not None}
            for given, changes in zip(tiny_parts(architecture), (keys, tensors), strict=True)
        )
        file = gguf.open(write_parts(tmp_path / "bad.gguf", metadata, arrays))
        monkeypatch.setattr(file, "data", lambda name: pytest.fail(f"{name} was read"))
        with pytest.raises(nybble.Error) as caught:
            models.load(file, backend)
        assert "bad.gguf" in str(caught.value) and "\n" not in str(caught.value)
        return str(caught.value)

    return message


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported"),
        ({"general.architecture": None}, "no general.architecture"),
        ({"general.architecture": "clip"}, "projector"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.type": "imatrix", "general.architecture": None}, "importance matrix"),
        ({"llama.rope.scaling.type": "ntk"}, "'ntk'"),
        ({"tokenizer.ggml.tokens": ["a"] * 400}, "400 tokens"),
    ],
)
def test_what_it_is_is_named(refusal, keys, words):
    assert words in refusal(keys=keys)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.block_count", 4_000_000_000),
        ("llama.block_count", 0),
        ("llama.block_count", "2"),
        ("llama.embedding_length", None),
        ("llama.context_length", -1),
        ("llama.attention.head_count", 0),
        ("llama.attention.head_count", [6]),
        ("llama.attention.head_count_kv", 4),
        ("llama.attention.value_length", 16),
        ("llama.attention.layer_norm_rms_epsilon", float("nan")),
        ("llama.rope.freq_base", 0.0),
        ("llama.rope.dimension_count", 64),
        ("llama.rope.dimension_count", 7),
        ("llama.nextn_predict_layers", 2),
        ("qwen3moe.expert_used_count", 6),
        ("qwen35.ssm.group_count", 3),
        ("qwen35.rope.dimension_sections", [2, 2, 2, 2]),
        # These change the arithmetic.
        ("prism.hadamard.block_size", 128),
        ("llama.attention.causal", False),
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.embedding_scale", 2.0),
        ("llama.some_future_key", 1),
        ("gemma3.attn_logit_softcapping", 50.0),
        ("gpt-oss.rope.freq_base_swa", 500.0),
        ("qwen3moe.expert_gating_func", 2),
        ("qwen3moe.expert_weights_norm", False),
    ],
)
def test_a_key_is_named(refusal, key, value):
    assert key in refusal(key.partition(".")[0].replace("prism", "llama"), keys={key: value})


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("blk.1.ffn_down.weight", None, "missing"),
        ("token_embd.weight", None, "missing"),
        ("blk.1.attn_k.weight", (32, 64), "[32, 64]; the metadata implies [64, 64]"),
        ("blk.0.attn_q.bias", (7,), "[7]"),
        ("output.weight", (319, 64), "[320, 64]"),
        ("blk.0.attn_q_norm.weight", (32,), "unused"),
        ("blk.2.attn_norm.weight", (64,), "unused"),
    ],
)
def test_a_tensor_is_named(refusal, name, shape, words):
    message = refusal(tensors={name: shape and np.zeros(shape, np.float32)})
    assert name in message and words in message


def test_too_little_memory_gives_both_numbers(refusal):
    @dataclass(frozen=True)
    class Small(ReferenceBackend):
        def free_memory(self):
            return 100

    assert "take 1 MB, and 0 MB are free" in refusal(backend=Small(REFERENCE.device))


def test_running_out_while_loading_is_the_same_error(tmp_path, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "store", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(nybble.ResourceError, match="too little memory"):
        models.load(gguf.open(tiny_model(tmp_path / "m.gguf")), REFERENCE)


def test_harmless_keys_pass(tmp_path):
    keys = {"qwen2.use_parallel_residual": True, "qwen2.attention.causal": True, "some.publisher.note": "hello"}
    assert models.load(gguf.open(tiny_model(tmp_path / "m.gguf", "qwen2", metadata=keys)), REFERENCE).layers


@pytest.mark.parametrize(("kv_type", "words"), [("q3_k", "must be one of"), ("q8_0", "multiple of 32")])
def test_a_cache_type_that_cannot_serve(tmp_path, kv_type, words):
    path = tiny_model(tmp_path / "m.gguf", settings={"attention.key_length": 48, "attention.value_length": 48})
    with pytest.raises(nybble.InputError, match=words):
        models.load(gguf.open(path), REFERENCE).page_bytes(kv_type)


_SCALARS = st.sampled_from([0, 1, 2, 3, 31, 64, -1, 2**18, 2**40, 0.0, 0.5, 1e30, float("inf"), True, "", "yarn"])
_RARE_KEYS = ["rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.sliding_window", "expert_count"]


@pytest.mark.parametrize("architecture", SETTINGS)
def test_any_metadata_runs_or_is_refused(tmp_path, architecture):
    file = gguf.open(tiny_model(tmp_path / "m.gguf", architecture))
    keys = [key for key in file.metadata if key.startswith(architecture)] + [f"{architecture}.{k}" for k in _RARE_KEYS]

    @settings(max_examples=60, deadline=None)
    @given(st.dictionaries(st.sampled_from(keys), _SCALARS | st.lists(_SCALARS, max_size=4), min_size=1, max_size=2))
    def check(changes):
        parts = {name: getattr(file, name) for name in ("path", "tensors", "data", "release")}
        try:
            model = models.load(SimpleNamespace(metadata=file.metadata | changes, **parts), REFERENCE)
        except nybble.FormatError:
            return
        assert run(model, [1, 2]).shape == (2, model.vocabulary_size)

    check()
