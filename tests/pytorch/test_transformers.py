import numpy as np
import pytest
import torch

import nybble
from nybble import UnsupportedError, backends, gguf, models, nn
from nybble.quantizer.convert import convert
from tests.support.checkpoints import CASES, expected_logits, random_model
from tests.support.kernels import error
from tests.support.models import VOCABULARY, assert_match, run, tiny_model, tiny_parts, write_parts

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=70).tolist()  # past any window and original context
HEADS = {"attention.head_count": 8}  # transformers wants a divisor of the width


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([TOKENS], device=model.device)).logits[0].cpu()


def engines_logits(path):
    return run(models.load(gguf.open(path), backends.resolve("reference")), TOKENS)


@pytest.mark.parametrize("case", CASES)
def test_gives_back_the_model_that_was_converted(case, device, tmp_path):
    original = random_model(case)
    original.save_pretrained(tmp_path)
    convert(tmp_path, tmp_path / "model.gguf", "F32")
    model = nybble.to_transformers(tmp_path / "model.gguf", device, torch.float32, "f32", context=256)
    assert type(model) is type(original)
    assert_match(logits(model), expected_logits(original, TOKENS))


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_packed_models_match_the_engine_and_generate(architecture, device, tmp_path):
    path = tiny_model(tmp_path / "model.gguf", architecture, type="Q8_0", settings=HEADS)
    model = nybble.to_transformers(path, device, torch.float32, "f32")
    assert_match(logits(model), expected := engines_logits(path))
    assert not any(type(module) in (torch.nn.Linear, torch.nn.Embedding) for module in model.modules())
    assert max(parameter.numel() for parameter in model.parameters()) <= 1024

    prompt = torch.tensor([TOKENS[:30]], device=device)
    out = model.generate(prompt, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert_match(out.logits[0][0].cpu(), expected[29])
    assert_match(out.logits[2][0].cpu(), expected_logits(model.cpu(), out.sequences[0, :-1].tolist())[-1])


@pytest.mark.parametrize(
    ("architecture", "optional"),
    [
        ("llama", ["blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias", "blk.1.ffn_gate_up.weight", "output.scale"]),
        ("phi3", ["blk.0.attn_q.scale", "blk.0.attn_k.scale", "blk.0.attn_v.scale"]),
        ("qwen3moe", ["blk.0.ffn_gate_up_exps.weight", "blk.0.ffn_gate_up_exps.scale", "blk.1.ffn_down_exps.scale"]),
    ],
)
def test_fused_split_and_scaled_tensors(architecture, optional, tmp_path):
    path = tiny_model(tmp_path / "model.gguf", architecture, optional=optional, settings=HEADS)
    assert set(optional) <= gguf.open(path).tensors.keys()
    assert_match(logits(nybble.to_transformers(path, precision="f32")), engines_logits(path))


def test_hooks_hidden_states_tying_and_narrow_activations(device, tmp_path):
    path = tiny_model(tmp_path / "model.gguf", type="Q8_0", optional=(), settings=HEADS)
    model, seen = nybble.to_transformers(path, device, torch.bfloat16), []
    assert isinstance(model.lm_head, nn.Linear)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert set(model.generation_config.eos_token_id) == {256, 258}
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, inputs, y: seen.append((y.shape, y.dtype)))
    out = model(torch.tensor([TOKENS], device=device), output_hidden_states=True)
    assert (seen, len(out.hidden_states)) == ([((1, 70, 96), torch.bfloat16)], 3)
    assert error(out.logits[0].detach(), engines_logits(path)) < 2e-3  # every activation has 8 bits


def test_a_whole_mixture_compiles_into_one_graph(device, tmp_path):
    path = tiny_model(tmp_path / "model.gguf", "granitemoe", type="Q8_0", settings=HEADS | {"block_count": 1})
    model = nybble.to_transformers(path, device, torch.float32, "f32")
    assert_match(logits(torch.compile(model, fullgraph=True, backend="aot_eager")), engines_logits(path))


@pytest.mark.parametrize(
    ("architecture", "settings", "types", "message"),
    [
        ("granite", {"attention.sliding_window": 8}, {}, "no granite with these sliding windows"),
        ("llama", {"attention.head_count": 6}, {}, "cannot build .* not a multiple"),
        ("qwen3", {"final_logit_softcapping": 9.0}, {}, "capped logits"),
        ("llama", {"rope.dimension_count": 16}, {}, "rotate 16 pairs, not 8"),
        ("phi3", {}, {"blk.0.attn_k.weight": "Q8_0"}, "as one matrix, and the file as 2 formats"),
    ],
)
def test_what_transformers_would_compute_otherwise_is_refused(architecture, settings, types, message, tmp_path):
    path = write_parts(tmp_path / "model.gguf", *tiny_parts(architecture, settings=HEADS | settings), types)
    with pytest.raises(UnsupportedError, match=message):
        nybble.to_transformers(path)
