import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import nybble
from nybble import FormatError, InputError, UnsupportedError, backends, gguf, models
from nybble.cli import app
from nybble.interop.adapters import read_adapter
from nybble.quantizer.convert import convert
from tests.support.checkpoints import edit_config, expected_logits, random_model
from tests.support.llama_cpp import llama_cpp_logits
from tests.support.models import VOCABULARY, assert_match, run, tiny_model, tiny_parts, write_parts

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=30).tolist()
HEADS = {"attention.head_count": 8}
EDGES = r".*(q_proj|down_proj|embed_tokens|lm_head)"
needs_llama_cpp = pytest.mark.skipif("NYBBLE_LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")


def with_lora(model, target_modules="all-linear", **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=target_modules, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    return model.eval()


def nybbles_logits(base, lora, device="reference"):
    file = gguf.open(base)
    return run(models.load(file, backends.resolve(device, precision="f32"), 256, read_adapter(lora, file)), TOKENS)


@pytest.fixture(
    scope="module",
    params=[
        *(
            (case, {})
            for case in ("qwen2", "granitemoe-shared", "qwen35moe", "gemma4-experts", "gpt-oss", "phi3-short")
        ),
        ("llama", {"use_rslora": True, "rank_pattern": {"k_proj": 3}, "alpha_pattern": {r"layers\.1\..*_proj": 2}}),
        ("granite", {"target_modules": EDGES}),
        ("gemma4", {"target_modules": r".*(_proj|input_gate|per_layer_projection)"}),
    ],
    ids=lambda param: param[0],
)
def trained(request, tmp_path_factory):
    """An adapter that peft made on the dense model, with no part played by nybble."""
    (case, options), folder = request.param, tmp_path_factory.mktemp("lora")
    dense = random_model(case)
    dense.save_pretrained(folder)
    convert(folder, folder / "base.gguf", "F32")
    model = with_lora(dense, **options)
    model.save_pretrained(folder / "peft")
    nybble.export_lora(folder / "peft", folder / "base.gguf", folder / "lora.gguf")
    return folder, expected_logits(model, TOKENS)


def test_both_forms_of_an_adapter_give_pefts_logits(trained, device):
    folder, expected = trained
    assert_match(nybbles_logits(folder / "base.gguf", folder / "peft"), expected)
    assert_match(nybbles_logits(folder / "base.gguf", folder / "lora.gguf", device), expected)


@needs_llama_cpp
def test_llama_cpp_takes_the_exported_adapter(trained, monkeypatch):
    gelu, (folder, _) = F.gelu, trained  # on a CPU it looks GELU up in a float16 table
    monkeypatch.setattr(F, "gelu", lambda x, **options: gelu(x.half().float(), **options).half().float())
    theirs = llama_cpp_logits(folder / "base.gguf", TOKENS, 256, folder / "lora.gguf")
    assert_match(nybbles_logits(folder / "base.gguf", folder / "lora.gguf"), torch.from_numpy(theirs))


def write_adapter(path, factors, architecture="llama", **keys):
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return write_parts(path, metadata | keys, factors)


def test_alpha_experts_and_scales_in_a_gguf_adapter_equal_merged_weights(device, tmp_path):
    metadata, arrays = tiny_parts("granitemoe", optional=["blk.0.ffn_gate_up_exps.weight", "blk.1.ffn_down_exps.scale"])
    base, rng, factors = write_parts(tmp_path / "base.gguf", metadata, arrays), np.random.default_rng(0), {}
    for name in ("blk.0.ffn_gate_up_exps.weight", "blk.1.ffn_down_exps.weight", "blk.1.ffn_gate_inp.weight"):
        *experts, rows, columns = arrays[name].shape
        a, b = (rng.standard_normal((*experts, *shape), np.float32) / 9 for shape in ((2, columns), (rows, 2)))
        factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        arrays[name] += 1.5 * b @ a / (arrays["blk.1.ffn_down_exps.scale"][:, None, None] if "down" in name else 1)
    lora = write_adapter(tmp_path / "lora.gguf", factors, "granitemoe", **{"adapter.lora.alpha": 3.0})
    merged = models.load(
        gguf.open(write_parts(tmp_path / "merged.gguf", metadata, arrays)), backends.resolve("reference")
    )
    assert_match(nybbles_logits(base, lora, device), run(merged, TOKENS))


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "gemma3"])
def test_training_on_packed_weights_and_serving_the_result(architecture, device, tmp_path):
    base = tiny_model(tmp_path / "base.gguf", architecture, type="Q8_0", settings=HEADS, optional=())
    model = with_lora(nybble.to_transformers(base, device, torch.float32, "f32"), EDGES).train()
    model.activation_checkpointing_enable()
    optimizer, ids = torch.optim.Adam(model.parameters(), lr=0.01), torch.tensor([TOKENS], device=device)
    losses = []
    for _ in range(4):
        losses.append(loss := model(input_ids=ids, labels=ids, use_cache=False).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]

    model.eval().save_pretrained(tmp_path / "peft")
    again = peft.PeftModel.from_pretrained(nybble.to_transformers(base, precision="f32"), tmp_path / "peft")
    with nybble.load(base, device, kv_type="f32", precision="f32", lora=tmp_path / "peft") as llm:
        tokens = TOKENS + llm.generate(TOKENS, max_tokens=6, temperature=0, ignore_eos=True).tokens  # replayed steps
        assert_match(llm.logits(tokens), expected := expected_logits(model.cpu(), tokens))
    assert_match(expected_logits(again, tokens), expected)
    assert tokens[30:] == expected[29:-1].argmax(-1).tolist()
    with pytest.raises(UnsupportedError, match="tied"):
        nybble.export_lora(model, base, tmp_path / "lora.gguf")
    with pytest.raises(InputError, match="cannot be changed or merged into"):
        model.merge_and_unload()


def test_the_example_runs_and_its_adapter_serves_the_commands(device, tmp_path, monkeypatch, capsys):
    base, lora = str(tiny_model(tmp_path / "base.gguf", type="Q8_0", settings=HEADS)), str(tmp_path / "lora.gguf")
    monkeypatch.setattr(sys, "argv", ["", base, "--out", lora, "--steps", "4", "--device", device])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune.py"), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses == sorted(losses, reverse=True)
    command = ["run", base, "-p", "Hi", "-n", "24", "--temp", "0", "--device", device]
    plain, adapted = (CliRunner().invoke(app, command + more) for more in ([], ["--lora", lora]))
    assert (plain.exit_code, adapted.exit_code) == (0, 0)
    assert plain.stdout != adapted.stdout


@pytest.fixture
def saved(tmp_path):
    base = tiny_model(tmp_path / "base.gguf", settings=HEADS)
    with_lora(nybble.to_transformers(base), ["q_proj"]).save_pretrained(tmp_path / "peft")
    return base, tmp_path / "peft"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (HEADS | {"embedding_length": 96}, r"\[256, 4\] by \[4, 64\], and other.gguf has \[256, 96\]"),
        ({}, r"192 rows in other.gguf, not 256|\[256, 4\] by \[4, 64\], and other.gguf has \[192, 64\]"),
        (HEADS | {"block_count": 1}, r"'blk.1.attn_q.weight', which other.gguf \(1 layers\) does not have"),
    ],
)
def test_an_adapter_for_another_model_is_refused_with_the_numbers(saved, settings, message, tmp_path):
    nybble.export_lora(saved[1], saved[0], tmp_path / "lora.gguf")
    other = tiny_model(tmp_path / "other.gguf", settings=settings)
    for lora in (saved[1], tmp_path / "lora.gguf"):
        with pytest.raises(FormatError, match=message):
            nybble.load(other, lora=lora)


@pytest.mark.parametrize(
    "change",
    [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"alpha_pattern": {"(a+)+": 1}}],
    ids=str,
)
def test_other_methods_are_refused(saved, change):
    edit_config(saved[1], "adapter_config.json", **change)
    with pytest.raises(UnsupportedError, match=next(iter(change))):
        nybble.load(saved[0], lora=saved[1])


def test_damaged_adapters_are_refused(saved, tmp_path):
    (base, folder), weights = saved, saved[1] / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    first, *others = tensors

    def refused(lora, message):
        with pytest.raises(nybble.Error, match=message):
            nybble.load(base, lora=lora)

    for changed, message in [
        ({name: tensors[name] for name in others}, "one of the two factors"),
        (tensors | {first: tensors[first] * torch.nan}, "NaN"),
        (tensors | {"base_model.model.lm_head.weight": torch.ones(1)}, "lm_head.weight' is not a LoRA factor"),
        ({}, "no tensors"),
    ]:
        save_file(changed, weights)
        refused(folder, message)
    weights.rename(weights.with_suffix(".bin"))
    refused(folder, "pickled .bin file is never read")
    refused(base, "not a LoRA adapter")
    refused(tmp_path / "absent", "no such file")
    refused(write_adapter(tmp_path / "a.gguf", {}, "qwen2"), "for the architecture 'qwen2', and base.gguf has 'llama'")
    norm = {"output_norm.weight.lora_a": np.ones((1, 64), "f"), "output_norm.weight.lora_b": np.ones((1, 1), "f")}
    refused(write_adapter(tmp_path / "b.gguf", norm), "not a matrix that the model uses")
    with pytest.raises(InputError, match="one of the inputs"):
        nybble.export_lora(folder, base, base)
