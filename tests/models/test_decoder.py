"""What the decoder makes of a well-formed file."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
import torch

import nybble
from nybble import backends, gguf, models
from nybble.backends.records import PAGE
from nybble.backends.reference.attention import rotate
from tests.support.models import SETTINGS, VOCABULARY, WINDOW, assert_match, run, tiny_model, tiny_parts, write_parts

TOKENS = list(range(3, 73))
REFERENCE = backends.resolve("reference")
WIDE = {"embedding_length": 256, "block_count": 1}


def load(path, backend=REFERENCE, context=None):
    return models.load(gguf.open(path), backend, context)


def rewritten(path, out, change):
    """A copy whose `change({name: (type, shape, bytes)})` is its tensors."""
    file = gguf.open(path)
    tensors = change({name: (it.format.name, it.shape, file.data(name)) for name, it in file.tensors.items()})
    records = [gguf.TensorInfo.of(name, type, shape) for name, (type, shape, _) in tensors.items()]
    gguf.write(out, file.metadata, records, [data for _, _, data in tensors.values()])
    return out


def as_floats(tensors):
    def decoded(type, shape, data):
        return nybble.QTensor.from_bytes(data, type, shape, REFERENCE).dequantize().numpy()

    return {name: ("F32", tensor[1], decoded(*tensor)) for name, tensor in tensors.items()}


def operations(model):
    """How often one step calls each operation."""
    calls = Counter()

    class Counting:
        device = model.backend.device

        def __getattr__(self, name):
            calls[name] += 1
            return getattr(model.backend, name)

    run(dataclasses.replace(model, backend=Counting()), [1], state=model.allocate([1] * len(model.windows), 1, "f32"))
    return calls


def test_a_llama_layer_is_five_operations(tmp_path):
    calls = operations(load(tiny_model(tmp_path / "m.gguf", settings={"block_count": 3})))
    assert calls == {"embedding": 1, "rotations": 1, "linear": 3 * 3 + 1, "attention": 3, "glu": 3}


def test_multipliers_cost_no_operation(tmp_path):
    llama, granite = (operations(load(tiny_model(tmp_path / name, name))) for name in ("llama", "granite"))
    assert granite == llama


@pytest.mark.parametrize("architecture", SETTINGS)
def test_the_last_layer_can_be_left_to_the_logits(tmp_path, architecture):
    model = load(tiny_model(tmp_path / "m.gguf", architecture))
    assert len(model.postponed().late_layers) == (architecture != "gemma4")  # its last reads the step's embeddings
    assert torch.equal(run(model.postponed(), TOKENS), run(model, TOKENS))


def test_each_rope_is_computed_once(tmp_path):
    assert operations(load(tiny_model(tmp_path / "m.gguf", "gemma3", settings={"block_count": 6})))["rotations"] == 2


@pytest.mark.parametrize("architecture", SETTINGS)
def test_unwritten_memory_has_no_effect(tmp_path, architecture):
    model = load(tiny_model(tmp_path / "m.gguf", architecture))

    def from_memory_of(byte):
        state = model.allocate([2] * len(model.windows), 1, "f32")
        for tensors in (*(cache.tensors for cache in state.caches), *state.recurrent):
            for tensor in tensors:
                tensor.view(torch.uint8).fill_(byte)
        return run(model, TOKENS, 35, state=state)

    assert torch.equal(from_memory_of(255), from_memory_of(0))  # NaN, and zero


def test_a_tied_output_is_the_embedding_and_is_kept_once(tmp_path):
    tied = tiny_model(tmp_path / "tied.gguf", type="Q6_K", settings=WIDE, optional=())
    copied = rewritten(tied, tmp_path / "copy.gguf", lambda all: all | {"output.weight": all["token_embd.weight"]})
    assert torch.equal(run(load(tied), TOKENS), run(load(copied), TOKENS))
    assert load(copied).nbytes - load(tied).nbytes == gguf.open(tied).tensors["token_embd.weight"].nbytes


def test_shards_give_the_logits_of_the_whole(tmp_path):
    from gguf import GGUFValueType, GGUFWriter

    metadata, arrays = tiny_parts(metadata={"tokenizer.ggml.tokens": None})
    writer = GGUFWriter(tmp_path / "split.gguf", "llama", split_max_tensors=len(arrays) - 1, small_first_shard=True)
    for key, value in metadata.items():
        if key.startswith("llama."):
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    for name in sorted(arrays, key=lambda name: name == "output.weight"):
        writer.add_tensor(name, arrays[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    whole = write_parts(tmp_path / "whole.gguf", metadata, arrays)
    assert torch.equal(run(load(tmp_path / "split-00001-of-00003.gguf"), TOKENS), run(load(whole), TOKENS))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [("llama", [-1.1426, 1.9221, 2.9599, 4.0298]), ("qwen2", [-1.9841, 1.9599, 2.4624, 4.0198])],
)
def test_rope_pairing(tmp_path, architecture, expected):
    settings = {"attention.key_length": 4, "attention.value_length": 4}
    layer = load(tiny_model(tmp_path / "m.gguf", architecture, settings=settings)).layers[0]
    rotations = REFERENCE.rotations(torch.tensor([1]), layer.rope.frequencies)
    rotated = rotate(torch.tensor([[[1.0, 2, 3, 4]]]), rotations, layer.spec.rotate_halves)
    assert rotated.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_frequency_factors_divide_the_angles(tmp_path):
    metadata, arrays = tiny_parts(settings={"attention.key_length": 4, "attention.value_length": 4})
    path = write_parts(tmp_path / "m.gguf", metadata, arrays | {"rope_freqs.weight": np.float32([1, 8])})
    assert (800 * load(path).layers[0].rope.frequencies).tolist() == pytest.approx([800, 1])


@pytest.mark.parametrize(
    ("types", "matrices"), [(("Q4_K", "F16", "Q6_K"), 3), (("Q4_K", "Q4_K", "Q6_K"), 2), (("Q8_0",) * 3, 1)]
)
def test_neighbours_of_one_format_are_joined(tmp_path, types, matrices):
    types = {f"blk.0.attn_{name}.weight": type for name, type in zip("qkv", types, strict=True)}
    mixed = write_parts(tmp_path / "mixed.gguf", *tiny_parts(settings=WIDE), types)
    assert len(load(mixed).layers[0].qkv) == matrices
    assert_match(run(load(mixed), TOKENS), run(load(rewritten(mixed, tmp_path / "f32.gguf", as_floats)), TOKENS))


@pytest.mark.parametrize("architecture", ["granite", "granitemoe"])
def test_scale_tensors_multiply_their_matrices(tmp_path, architecture):
    metadata, arrays = tiny_parts(architecture, optional=["output.weight", "blk.0.attn_k.bias"])
    scaled, rng = dict(arrays), np.random.default_rng(0)
    for name, array in arrays.items():
        if array.ndim > 1 and "token_embd" not in name:
            scale = rng.uniform(2, 4, array.shape[:-2] or 1).astype(np.float32)
            scaled[name] = array / scale.reshape(*array.shape[:-2], 1, 1)
            scaled[name.replace("weight", "scale")] = scaled[name.replace("weight", "input_scale")] = scale
    plain, scaled = (write_parts(tmp_path / f"{id(it)}.gguf", metadata, it) for it in (arrays, scaled))
    assert_match(run(load(scaled), TOKENS), run(load(plain), TOKENS))


def test_gate_and_up_experts_may_be_one_tensor(tmp_path):
    def fused(tensors):
        (type, (experts, rows, columns), gate), up = (tensors.pop(f"blk.0.ffn_{x}_exps.weight") for x in ("gate", "up"))
        return tensors | {
            "blk.0.ffn_gate_up_exps.weight": (type, (experts, 2 * rows, columns), np.hstack([gate, up[2]]))
        }

    apart = tiny_model(tmp_path / "apart.gguf", "qwen35moe", type="Q4_0")
    assert torch.equal(run(load(rewritten(apart, tmp_path / "fused.gguf", fused)), TOKENS), run(load(apart), TOKENS))


def test_norms_may_be_half_floats(tmp_path):
    path = write_parts(
        tmp_path / "half.gguf", *tiny_parts(), {"output_norm.weight": "F16", "blk.0.ffn_norm.weight": "BF16"}
    )
    assert torch.equal(run(load(path), TOKENS), run(load(rewritten(path, tmp_path / "f32.gguf", as_floats)), TOKENS))


def test_gemma_norm_weights_are_used_as_stored(tmp_path):
    metadata, arrays = tiny_parts("gemma3")
    arrays["output_norm.weight"][:] = 1
    norm = load(write_parts(tmp_path / "m.gguf", metadata, arrays)).output_norm
    assert REFERENCE.rms_norm(torch.full((1, 64), 2.0), norm).flatten().tolist() == pytest.approx([1] * 64, abs=1e-5)


def test_gemma3_constants_that_files_leave_out(tmp_path):
    settings = {"block_count": 62, "attention.sliding_window_pattern": None, "embedding_length": 96}
    settings |= {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    layers = [
        wrapped.layer for wrapped in load(tiny_model(tmp_path / "m.gguf", "gemma3", settings=settings)).layers[:12:2]
    ]
    assert [layer.spec.window for layer in layers] == [WINDOW] * 5 + [None]
    assert [layer.rope.frequencies[8].item() for layer in layers] == pytest.approx([1e-2] * 5 + [1e-3 / 8])
    assert layers[0].spec.scale == (96 / 6) ** -0.5  # the 27B model's rule


def test_sliding_layers_have_a_pool_of_their_own(tmp_path):
    settings = {"block_count": 6, "attention.sliding_window_pattern": 6}
    model = load(tiny_model(tmp_path / "m.gguf", "gemma3", settings=settings))
    page = PAGE * 2 * 2 * 32 * 2  # keys and values, heads, size, bytes
    assert (model.windows, model.page_bytes("f16"), model.vocabulary_size) == (
        (None, WINDOW),
        (page, 5 * page),
        VOCABULARY,
    )
    assert [len(cache.tensors[0]) for cache in model.allocate([8, 2], 1, "f16").caches] == [2] * 5 + [8]


def test_slots_are_sized_and_copied(tmp_path):
    model = load(tiny_model(tmp_path / "m.gguf", "qwen35"))
    state = model.allocate([2], 3, "f32")
    assert model.is_recurrent and 3 * model.slot_bytes == sum(
        part.nbytes for layer in state.recurrent for part in layer
    )
    run(model, TOKENS, state=state)
    state.copy(-1, 0, 2)
    assert all(torch.equal(part[0], part[2]) and part[2].any() for layer in state.recurrent for part in layer)


def test_a_draft_block_is_skipped(tmp_path):
    metadata, arrays = tiny_parts("qwen35")
    longer = metadata | {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    drafting = write_parts(tmp_path / "a.gguf", longer, arrays | {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)})
    assert torch.equal(
        run(load(drafting), TOKENS), run(load(write_parts(tmp_path / "b.gguf", metadata, arrays)), TOKENS)
    )
