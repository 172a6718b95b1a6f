"""Small random `transformers` models, one or more for each architecture."""

import copy
import json
from contextlib import contextmanager

import torch
from safetensors.torch import load, save_file

from tests.support.models import VOCABULARY, WINDOW

# Heads are not width / heads wide, and heads is not the square of KV heads, unless an architecture insists.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PLAIN_HEADS = {"hidden_size": 192}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = _PLAIN_HEADS | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "attention_multiplier": 0.1,
}
_QWEN35 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 1e5, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 5.0,
}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 2e4, **parameters}}


def _yarn(**parameters):
    return _rope("yarn", factor=16.0, original_max_position_embeddings=64, **parameters)


def _longrope(original):
    factors = {"short_factor": [1 + i / 20 for i in range(12)], "long_factor": [1.0 + i for i in range(12)]}
    rope = _rope("longrope", partial_rotary_factor=0.75, **factors)
    return _PLAIN_HEADS | rope | {"original_max_position_embeddings": original}


# name: the GGUF architecture, the model_type, and the config
CASES = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True} | _rope("linear", factor=2.0)),
    "llama-3.1": (
        "llama",
        "llama",
        {"tie_word_embeddings": True}
        | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "mistral-sliding": ("llama", "mistral", {"sliding_window": WINDOW}),
    "mixtral": ("llama", "mixtral", _EXPERTS),
    "qwen2": ("qwen2", "qwen2", _PLAIN_HEADS),
    "qwen3": ("qwen3", "qwen3", _yarn(attention_factor=1.1)),
    "qwen3moe": ("qwen3moe", "qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "granite": ("granite", "granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", "granitemoe", _GRANITE | _EXPERTS),
    "granitemoe-shared": ("granitemoe", "granitemoeshared", _GRANITE | _EXPERTS | {"shared_intermediate_size": 32}),
    "qwen35": ("qwen35", "qwen3_5_text", _QWEN35),
    "qwen35moe": ("qwen35moe", "qwen3_5_moe_text", _QWEN35 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma3": (
        "gemma3",
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window": 4,
            "query_pre_attn_scalar": 32,
            "rope_parameters": {"full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}},
        },
    ),
    "gemma4": (
        "gemma4",
        "gemma4_text",
        _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4",
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "gpt-oss": ("gpt-oss", "gpt_oss", _EXPERTS | {"sliding_window": WINDOW} | _yarn(truncate=True)),
    "gpt-oss-untruncated": ("gpt-oss", "gpt_oss", _EXPERTS | {"sliding_window": WINDOW} | _yarn(truncate=False)),
    "mistral3": ("mistral3", "ministral3", _yarn(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3)),
    "phi3-long": ("phi3", "phi3", _longrope(64)),
    "phi3-short": ("phi3", "phi3", _longrope(512)),
    "phi3-sliding": ("phi3", "phi3", _PLAIN_HEADS | {"sliding_window": WINDOW}),
}


def text_config(case, **changes):
    from transformers import AutoConfig

    _, model_type, config = CASES[case]
    return AutoConfig.for_model(**copy.deepcopy(_COMMON | {"model_type": model_type} | config | changes))


def random_model(case, **changes):
    from transformers import AutoModelForCausalLM

    return randomised(AutoModelForCausalLM.from_config(text_config(case, **changes), attn_implementation="eager"))


def randomised(model):
    """Norms, biases and scales too, and matrices large enough that each shapes the logits."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1 and not name.endswith("bias"):
                gain = 4 if model.config.model_type == "gpt_oss" and "gate_up" in name else 1  # reaches the clamps
                tensor.copy_(noise * gain * tensor.shape[-1] ** -0.5)
            else:
                is_offset = name.endswith(("bias", "A_log")) or not tensor.any()
                tensor.copy_(noise * 0.2 + (0 if is_offset else 0.8))
    return model.float().eval()


def expected_logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def edit_config(folder, name="config.json", **changes):
    """A value of ... takes the key out."""
    config = json.loads((folder / name).read_text()) | changes
    (folder / name).write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    yield tensors
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)
