"""Tiny GGUF models with random weights, of every architecture. Each is written in milliseconds."""

import numpy as np
import torch

from nybble import formats, gguf, models
from nybble.backends.records import PAGE, Batch
from tests.support.vocabulary import vocabulary_metadata

VOCABULARY = 320
WINDOW = 24

_COMMON = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 6,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.value_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_EXPERTS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 96}
_GRANITE = {"embedding_scale": 3.0, "residual_scale": 0.6, "logit_scale": 1.5, "attention.scale": 0.1}
_QWEN35 = {
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
}
_SLIDING = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2}
SETTINGS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3moe": _EXPERTS,
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35 | _EXPERTS | {"expert_shared_feed_forward_length": 32},
    "gemma3": _SLIDING,
    "gemma4": {
        "block_count": 4,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.shared_kv_layers": 2,
        "embedding_length_per_layer_input": 32,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss": _SLIDING | _EXPERTS,
    "mistral3": {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 32},
    "phi3": {},
}


def tiny_parts(architecture="llama", *, settings=None, metadata=None, optional=("output.weight",), seed=0):
    """Metadata and float32 arrays by name. `settings` are keys without the architecture's prefix.

    `metadata` has whole keys, such as another vocabulary. A value of None leaves a key out.
    """
    keys = {"general.architecture": architecture} | vocabulary_metadata(VOCABULARY) | (metadata or {})
    vocabulary = {"vocab_size": len(keys["tokenizer.ggml.tokens"] or range(VOCABULARY))}
    own = _COMMON | vocabulary | SETTINGS[architecture] | (settings or {})
    keys = {f"{architecture}.{key}": value for key, value in own.items()} | keys
    keys = {key: value for key, value in keys.items() if value is not None}
    rng = np.random.default_rng(seed)
    return keys, {tensor.name: _random(tensor, rng) for tensor in models.tensors_for(keys, optional)}


def _random(tensor, rng):
    if len(tensor.shape) > 1 and tensor.name.endswith(".weight"):
        return rng.standard_normal(tensor.shape, np.float32) * tensor.shape[-1] ** -0.5
    if tensor.name.endswith(".bias"):
        return rng.standard_normal(tensor.shape, np.float32) * 0.1
    return rng.uniform(0.5, 1.5, tensor.shape).astype(np.float32) * (-1 if tensor.name.endswith("ssm_a") else 1)


def write_parts(path, metadata, arrays, types=None, seed=0):
    """`types` gives some tensors another format, and with it new random weights."""
    tensors = [gguf.TensorInfo.of(name, (types or {}).get(name, "F32"), array.shape) for name, array in arrays.items()]
    rng = np.random.default_rng(seed)

    def data(tensor):
        if tensor.format.name == "F32":
            return arrays[tensor.name]
        blocks = tensor.numel // tensor.format.block_size
        return formats.random_blocks(tensor.format, blocks, rng, std=tensor.shape[-1] ** -0.5)

    gguf.write(path, metadata, tensors, map(data, tensors))
    return path


def tiny_model(path, architecture="llama", *, type="F32", seed=0, **options):
    """Writes a model to `path`, and returns that. Matrices whose rows are whole blocks of `type` take it."""
    metadata, arrays = tiny_parts(architecture, seed=seed, **options)
    block = formats.named(type).block_size
    fitting = [name for name, array in arrays.items() if array.ndim > 1 and array.shape[-1] % block == 0]
    kept = ("gate_inp.weight", "conv1d.weight", ".bias")
    return write_parts(path, metadata, arrays, {name: type for name in fitting if not name.endswith(kept)}, seed)


def run(model, tokens, chunk=None, kv_type="f32", state=None):
    """The logits [tokens, vocabulary] of one sequence, fed in chunks, with no engine."""
    pages = -(-len(tokens) // PAGE)
    state = state or model.allocate([pages] * len(model.windows), 1, kv_type)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=model.backend.device)

    logits = []
    for start in range(0, len(tokens), chunk or len(tokens)):
        part = list(tokens[start : start + (chunk or len(tokens))])
        count, table = len(part), ints([range(pages - 1, -1, -1)])
        batch = Batch(ints(range(start, start + count)), ints([0] * count), ints([0, count]), table, ints([0]), count)
        logits.append(model.logits(model.hidden(ints(part), [batch] * len(model.windows), state)).cpu())
    return torch.cat(logits)


def assert_match(logits, expected):
    """Within a normalised mean squared error of 1e-6, which float weights at full precision meet."""
    assert logits.shape == expected.shape
    error = ((logits.double() - expected).square().sum() / expected.double().square().sum()).item()
    assert error <= 1e-6, f"the normalised mean squared error is {error:.1e}"
