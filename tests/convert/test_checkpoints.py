"""The forms that checkpoints are published in, and what can be wrong with them."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import nybble
from nybble import backends, gguf, models
from nybble.quantizer.convert import Checkpoint, cached_gguf, convert
from tests.support.checkpoints import (
    edit_config,
    edited_tensors,
    expected_logits,
    random_model,
    randomised,
    text_config,
)
from tests.support.models import assert_match, run

TOKENS = list(range(3, 83))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE", str(tmp_path / "cache"))
    random_model("mixtral").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def converted(folder, type="F32"):
    convert(folder, folder / "out.gguf", type)
    return gguf.open(folder / "out.gguf")


def assert_converts_to(folder, model):
    assert_match(
        run(models.load(converted(folder), backends.resolve("reference")), TOKENS), expected_logits(model, TOKENS)
    )


def test_rows_of_q_and_k_are_interleaved_within_each_head(tmp_path):
    model = random_model("llama", num_attention_heads=8, head_dim=8)
    model.save_pretrained(tmp_path)
    for name, heads in (("q", 8), ("k", 2)):
        rows = [8 * head + row for head in range(heads) for row in (0, 4, 1, 5, 2, 6, 3, 7)]
        original = model.state_dict()[f"model.layers.0.self_attn.{name}_proj.weight"]
        assert torch.equal(Checkpoint(tmp_path).values(f"blk.0.attn_{name}.weight"), original[rows])


@pytest.mark.parametrize("type", ["Q8_0", "F16", "BF16"])
def test_matrices_take_the_type_and_the_rest_stay_f32(tmp_path, type):
    random_model("mixtral").bfloat16().save_pretrained(tmp_path)
    file, checkpoint = converted(tmp_path, type), Checkpoint(tmp_path)
    for name, tensor in file.tensors.items():
        assert tensor.format.name == ("F32" if "norm" in name or "gate_inp" in name else type)
        stored = nybble.QTensor.from_bytes(file.data(name), tensor.format, tensor.shape, "reference").dequantize()
        assert (stored - checkpoint.values(name)).square().sum() <= stored.square().sum() * 4e-5


_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("case", "wrapper", "vision"),
    [
        ("gemma3", "gemma3", _VISION),
        ("gemma4", "gemma4", _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
        ("mistral3", "mistral3", _VISION | {"model_type": "pixtral", "head_dim": 16}),
        (
            "qwen35moe",
            "qwen3_5_moe",
            {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 96},
        ),
    ],
)
def test_the_text_model_is_taken_from_a_multimodal_one(tmp_path, case, wrapper, vision):
    text = text_config(case, pad_token_id=0).to_dict()
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    assert_converts_to(tmp_path, model)


_OLD = {"rope_parameters": ..., "layer_types": ...}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", _OLD | {"rope_theta": 20000, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("qwen2", _OLD | {"head_dim": ..., "rope_scaling": None, "sliding_window": 8, "use_sliding_window": False}),
        ("gemma3", _OLD | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rms_norm_eps": ...}),
        ("gemma4-experts", {"per_layer_config": ..., "global_head_dim": 64, "num_global_key_value_heads": 1}),
    ],
)
def test_configs_of_earlier_transformers(tmp_path, case, changes):
    model = random_model(case)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    assert_converts_to(tmp_path, model)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        (
            "llama",
            {"model_type": "ministral", "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
        ),
        ("gemma4-experts", {"model_type": "gemma4_unified_text", "enable_moe_block": False}),
    ],
)
def test_rarer_configs(tmp_path, case, changes):
    model = random_model(case, **changes)
    model.save_pretrained(tmp_path)
    assert_converts_to(tmp_path, model)


def test_shards_a_second_copy_and_a_config_saved_on_windows(tmp_path):
    model = random_model("qwen3moe")
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    shutil.copy(next(tmp_path.glob("model-00001*")), tmp_path / "consolidated.safetensors")
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    assert_converts_to(tmp_path, model)
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(nybble.FormatError, match=r"model-00002-of-\d+.safetensors is missing"):
        Checkpoint(tmp_path)


def test_gemma4_layer_scales_of_any_size(tmp_path):
    model = random_model("gemma4")
    for layer, scale in zip(model.model.layers, (1e-3, 1e-5, -2.0, 1e-3), strict=True):
        layer.layer_scalar.fill_(scale)
    model.save_pretrained(tmp_path)
    assert_converts_to(tmp_path, model)


def test_mxfp4_experts_stay_packed(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, rng = random_model("gpt-oss"), np.random.default_rng(0)
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.from_numpy(rng.integers(256, size=(experts, rows, columns // 32, 16), dtype=np.uint8))
            scales = torch.from_numpy(rng.integers(120, 124, blocks.shape[:-1], dtype=np.uint8))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales))
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_converts_to(tmp_path, model)
    assert converted(tmp_path, "Q8_0").tensors["blk.0.ffn_up_exps.weight"].format.name == "MXFP4"
    assert torch.equal(
        Checkpoint(tmp_path).values("blk.1.ffn_down_exps.weight"), model.model.layers[1].mlp.experts.down_proj.mT
    )


@pytest.mark.parametrize("tiles", [(), (2, 3)])
def test_fp8_weights_are_multiplied_out(tmp_path, tiles):
    model, name = random_model("mistral3"), "model.layers.0.self_attn.q_proj.weight"
    model.save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        codes, scales = tensors[name].to(torch.float8_e4m3fn), 0.5 + torch.rand(tiles)
        tensors |= {
            name: codes,
            f"{name}_scale_inv": scales,
            name.replace("weight", "activation_scale"): torch.ones(()),
        }
    model.state_dict()[name].copy_(codes.float() * (torch.kron(scales, torch.ones(96, 32)) if tiles else scales))
    assert_converts_to(tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "ntk"}}, "'ntk'"),
        ({"rope_parameters": 5}, "rope_parameters"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "blk.2.*missing"),
        ({"num_hidden_layers": 1}, "blk.1.*unused"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"num_key_value_heads": 3}, "attn_k.weight"),
    ],
)
def test_a_bad_config_is_named(folder, changes, words):
    edit_config(folder, **changes)
    with pytest.raises(nybble.FormatError, match=words):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("lm_head.weight", None, "lm_head.weight"),
        ("model.layers.0.block_sparse_moe.experts.2.w1.weight", None, "experts.w1.weight.*missing"),
        ("model.layers.0.adapter.weight", torch.ones(2), "adapter.weight"),
        ("model.norm.weight", torch.ones(96, dtype=torch.int8), "I8"),
        ("lm_head.weight", torch.full((320, 96), torch.nan), "output.weight.*NaN"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_cached(folder, name, tensor, words):
    with edited_tensors(folder) as tensors:
        tensors.pop(name) if tensor is None else tensors.update({name: tensor})
    with pytest.raises(nybble.FormatError, match=words):
        cached_gguf(folder)
    assert not [path for path in (folder.parent / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", b"{"),
        ("config.json", b"[" * 100_000),
        ("model.safetensors", b""),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"),
        ("tokenizer.json", b"<html>"),
        ("tokenizer.json", b'{"model": 5}'),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_file_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(nybble.FormatError, match=name.partition(".")[0]):
        Checkpoint(folder)


def test_the_cache_is_reused_until_the_checkpoint_changes(folder):
    first = cached_gguf(folder)
    made = first.stat().st_ino
    assert cached_gguf(folder).stat().st_ino == made
    edit_config(folder, max_position_embeddings=2048)
    second = cached_gguf(folder)
    assert gguf.open(second).metadata["llama.context_length"] == 2048
    assert list(second.parent.iterdir()) == [second]


def test_an_interrupted_conversion_leaves_nothing(folder, monkeypatch):
    data = Checkpoint.data

    def interrupted(checkpoint, name):
        if name.startswith("blk.1."):
            raise KeyboardInterrupt
        return data(checkpoint, name)

    monkeypatch.setattr(Checkpoint, "data", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cached_gguf(folder)
    assert not [path for path in (folder.parent / "cache").rglob("*") if path.is_file()]
