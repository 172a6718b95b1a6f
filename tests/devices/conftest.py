import numpy as np
import pytest

from nybble import gguf, models
from nybble.models.plan import excerpts
from tests.support.models import SETTINGS, tiny_parts, write_parts

_THREE_HEADS = {"attention.head_count_kv": 3}
_RECURRENT = {"ssm.group_count": 3, "ssm.time_step_rank": 6, "ssm.inner_size": 192}
_EXPERTS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 96}
_BIASED = [f"attn_{name}" for name in ("q", "k", "v", "output")] + [f"ffn_{it}_exps" for it in ("gate", "up", "down")]
_OPTIONAL = [f"blk.0.{name}.bias" for name in (*_BIASED, "ffn_down")]
_OPTIONAL += ["blk.1.ffn_down_exps.scale", "blk.1.ffn_gate_up_exps.weight", "blk.1.attn_qkv.weight"]
_OPTIONAL += [f"blk.{index}.layer_output_scale.weight" for index in range(4)]

CASES = {name: (name, _RECURRENT if name.startswith("qwen35") else {}) for name in SETTINGS} | {
    "qwen35moe": ("qwen35moe", _RECURRENT | {"expert_shared_feed_forward_length": 96}),
    "granitemoe-shared": ("granitemoe", {"expert_shared_feed_forward_length": 128}),
    "gemma4-experts": ("gemma4", _EXPERTS),
}


@pytest.fixture(params=CASES)
def adapted(request, tmp_path):
    """A model of each kind with three KV heads, biases, scales and fused tensors; and an adapter for every matrix."""
    architecture, settings = CASES[request.param]
    metadata, arrays = tiny_parts(architecture, settings=_THREE_HEADS | settings, optional=_OPTIONAL)
    if "blk.2.layer_output_scale.weight" in arrays:
        arrays["blk.2.layer_output_scale.weight"][:] = 400  # too much to owe
    base, rng, factors = write_parts(tmp_path / "base.gguf", metadata, arrays), np.random.default_rng(0), {}
    for name in [name for part in excerpts(models.survey(gguf.open(base))[0]) for name in part.names]:
        if name.startswith("blk.") and arrays[name].ndim > 1:
            *experts, rows, columns = arrays[name].shape
            for key, shape in (("a", (2, columns)), ("b", (rows, 2))):
                factors[f"{name}.lora_{key}"] = rng.standard_normal((*experts, *shape), np.float32) / 9
    keys = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    return base, write_parts(tmp_path / "lora.gguf", keys, factors)
