"""Without a card, a back end on the CPU stands in for the GPU."""

from types import SimpleNamespace

import pytest
import torch

import nybble
from nybble import backends, gguf, models
from nybble.devices import offload
from nybble.devices.options import Setup
from nybble.engine.sizing import Wishes
from tests.support.engine import random_tokens
from tests.support.kernels import needs_card
from tests.support.models import assert_match, tiny_model

TOKENS = random_tokens(30)
EXACT = {"kv_type": "f32", "precision": "f32", "context": 128}


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_card)])
def device(request):
    return backends.resolve("cpu") if request.param == "stand-in" else request.param


def card(megabytes):
    """With so much free, beside its working memory."""
    return SimpleNamespace(device=torch.device("cuda", 0), free_memory=lambda: (512 << 20) + megabytes * 10**6)


def test_every_architecture_gives_the_logits_of_one_device(adapted, device):
    with nybble.load(adapted[0], "reference", lora=adapted[1], **EXACT) as llm:
        reply = llm.generate(TOKENS, max_tokens=5, temperature=0, ignore_eos=True).tokens
        expected = llm.logits(TOKENS)
    layers = 3 if "gemma4" in gguf.open(adapted[0]).metadata["general.architecture"] else 1  # one borrows from the CPU
    with nybble.load(adapted[0], device, lora=adapted[1], gpu_layers=layers, cpu_moe=True, **EXACT) as llm:
        assert f"1 of {layers + 1} layers" in llm.placement
        assert_match(llm.logits(TOKENS), expected)
        # Steps are replayed, and the prompt's page is copied on both devices.
        assert llm.generate(TOKENS, max_tokens=5, temperature=0, ignore_eos=True).tokens == reply


@pytest.mark.parametrize(
    ("options", "on_gpu"),
    [
        ({"gpu_layers": 99}, {"blk.0.attn_q", "blk.0.ffn_up_exps", "blk.1.attn_q", "blk.1.ffn_up_exps"}),
        ({"gpu_layers": 1}, {"blk.1.attn_q", "blk.1.ffn_up_exps"}),
        ({"cpu_moe": True}, {"blk.0.attn_q", "blk.1.attn_q"}),
        ({"cpu_moe": 1}, {"blk.0.attn_q", "blk.1.attn_q", "blk.1.ffn_up_exps"}),
    ],
)
def test_only_what_was_asked_for_is_on_the_gpu(tmp_path, options, on_gpu):
    file = gguf.open(tiny_model(tmp_path / "m.gguf", "qwen3moe"))
    model = offload.load(file, Setup("reference", **options), Wishes())
    names = {names[0].removesuffix(".weight") for names in model.sources.values()}
    assert {name for name in names if name.endswith(("attn_q", "up_exps"))} == on_gpu


def test_no_gpu_layers_is_the_cpu_and_no_gpu_is_said(tmp_path, caplog):
    path = tiny_model(tmp_path / "m.gguf")
    assert nybble.load(path, "reference", gpu_layers=0).placement == nybble.load(path, "cpu", gpu_layers=1).placement
    assert caplog.messages == ["No GPU is in use, so every layer and expert runs on the CPU."]


@pytest.mark.parametrize(
    ("architecture", "megabytes", "options", "kept"),
    [
        ("llama", 99, {}, None),
        ("llama", 2, {}, "2 of 4 layers"),
        ("llama", 0, {}, "4 of 4 layers"),
        ("qwen3moe", 3.7, {}, "the experts of 2 of 4 layers"),
        ("qwen3moe", 2.5, {}, "1 of 4 layers and the experts of 3 more"),
        ("qwen3moe", 3.7, {"cpu_moe": False}, "1 of 4 layers"),
        ("qwen3moe", 0, {"gpu_layers": 4}, None),
    ],
)
def test_as_little_as_must_be_goes_to_the_cpu_and_that_is_said(
    tmp_path, caplog, architecture, megabytes, options, kept
):
    file = gguf.open(tiny_model(tmp_path / "m.gguf", architecture, settings={"block_count": 4}))
    choice = offload.choose(file, models.survey(file)[0], Setup(**options), Wishes(2048), card(megabytes))
    said = [message.partition("free on cuda:0. ")[2] for message in caplog.messages]
    assert said == ([f"Keeping {kept} on the CPU."] if kept else [])
    assert any(choice) == (kept is not None)


def test_a_sliding_layer_is_not_charged_for_the_whole_context(tmp_path):
    file = gguf.open(tiny_model(tmp_path / "m.gguf", "gemma3"))  # a full layer's cache takes 268 MB
    assert not any(offload.choose(file, models.survey(file)[0], Setup(), Wishes(1 << 20), card(300)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_layers": -1}, "gpu_layers is -1"),
        ({"cpu_moe": "all"}, "cpu_moe is 'all'"),
        ({"tensor_parallel": 0}, "tensor_parallel is 0"),
        ({"tensor_parallel": 2, "cpu_moe": True}, "cannot be combined"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(nybble.InputError, match=message):
        nybble.load("unread.gguf", **options)
