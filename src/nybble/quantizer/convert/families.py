"""How each family's checkpoints differ from the common form."""

from math import sqrt
from typing import Any, ClassVar

import torch
from torch import Tensor

from nybble.errors import FormatError, UnsupportedError
from nybble.models.decoder import MAX_HEAD_SIZE
from nybble.models.settings import Settings
from nybble.quantizer.convert.family import Family, Named, Reordering
from nybble.quantizer.convert.sources import Source


def _role(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _plus_one(source: Source) -> Source:
    return source.map(lambda weight: weight.float() + 1, type="F32")


class Llama(Family):
    names: ClassVar = {
        **Family.names,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.w2": "ffn_down_exps",
        "block_sparse_moe.experts.w3": "ffn_up_exps",
    }

    def window(self) -> int:
        return 0 if self.config.value("model_type") == "llama" else super().window()

    def reordering(self, name: str) -> Reordering | None:
        """RoPE pairs a head's halves there, and neighbours here."""
        return Reordering(0, (2, self.head_size() // 2, 1)) if ".attn_q." in name or ".attn_k." in name else None


class Mistral3(Llama):
    def settings(self) -> dict[str, Any]:
        slope = Settings(self.rope()).factor("llama_4_scaling_beta", 0)
        return super().settings() | ({"attention.temperature_scale": slope} if slope else {})


class Granite(Llama):
    names: ClassVar = {
        **Family.names,
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
        "shared_mlp.input_linear": "ffn_gate_up_shexp",
        "shared_mlp.output_linear": "ffn_down_shexp",
    }

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "attention.scale": self.config.number("attention_multiplier", 1),
            "embedding_scale": self.config.number("embedding_multiplier", 1),
            "residual_scale": self.config.number("residual_multiplier", 1),
            "logit_scale": self.config.number("logits_scaling", 1),
            "expert_shared_feed_forward_length": self.config.integer("shared_intermediate_size", 0, least=0),
        }


class Phi3(Family):
    names: ClassVar = {**Family.names, "mlp.gate_up_proj": "ffn_up"}


class Qwen(Family):
    fixed: ClassVar = {**Family.fixed, "norm_topk_prob": (True,)}

    def window(self) -> int:
        return super().window() if self.config.flag("use_sliding_window", False) else 0

    def sliding_layers(self) -> list[bool]:
        if "layer_types" in self.config or self.expert_count():
            return super().sliding_layers()
        return [index >= self.config.integer("max_window_layers", least=0) for index in range(self.depth)]


class Qwen35(Qwen):
    names: ClassVar = {
        **Family.names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt": "ssm_dt",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
    }
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}

    def settings(self) -> dict[str, Any]:
        config, rope = self.config, Settings(self.rope())
        heads, interval = config.integer("linear_num_value_heads"), config.integer("full_attention_interval", 4)
        sections = [rope.integer("mrope_section", usual, axis, least=0) for axis, usual in enumerate((11, 11, 10))]
        return super().settings() | {
            "rope.dimension_sections": [*sections, 0],
            "full_attention_interval": interval,
            "attention.recurrent_layers": self.layers_of("linear_attention", interval),
            "ssm.conv_kernel": config.integer("linear_conv_kernel_dim"),
            "ssm.state_size": config.integer("linear_key_head_dim"),
            "ssm.group_count": config.integer("linear_num_key_heads"),
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * config.integer("linear_value_head_dim"),
            "expert_shared_feed_forward_length": config.integer("shared_expert_intermediate_size", 0, least=0),
        }

    def converted(self, name: str, source: Source) -> Named:
        role = _role(name)
        if role == "ssm_a":
            source = source.map(lambda logarithm: -logarithm.float().exp(), type="F32")
        elif role == "ssm_conv1d" and source.shape[1:2] == (1,):
            source = source.map(lambda taps: taps.flatten(1), shape=source.shape[:1] + source.shape[2:])
        elif role.endswith("norm") and role != "ssm_norm":
            source = _plus_one(source)
        return super().converted(name, source)

    def restored(self, name: str, values: Tensor) -> Tensor:
        role = _role(name)
        return (-values).log() if role == "ssm_a" else values - int(role.endswith("norm") and role != "ssm_norm")

    def reordering(self, name: str) -> Reordering | None:
        """The axis ends with the value heads. Those of a key head are neighbours there, and take turns here."""
        role, size = _role(name), self.config.integer("linear_value_head_dim")
        if role in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            size = 1
        elif role not in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
            return None
        key_heads, heads = self.config.integer("linear_num_key_heads"), self.config.integer("linear_num_value_heads")
        return Reordering(int(role == "ssm_out"), (key_heads, heads // key_heads, size), only_at_end=True)


class Gemma(Family):
    names: ClassVar = {
        **Family.names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    defaults: ClassVar = {
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "vocab_size": 262208,
        "rope_theta": 1e6,
    }
    fixed: ClassVar = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "attn_logit_softcapping": (0,),
        "use_bidirectional_attention": (False, "vision"),
    }

    def settings(self) -> dict[str, Any]:
        sliding = Settings(self.config.table("rope_parameters")).table("sliding_attention")
        if sliding.get("rope_type", "default") != "default" or sliding.get("partial_rotary_factor", 1) != 1:
            raise self.config.unsupported("rope_parameters")
        base = Settings(sliding).number("rope_theta", self.config.number("rope_local_base_freq", 10000))
        cap = self.config.factor("final_logit_softcapping", 0.0)
        return super().settings() | {"rope.freq_base_swa": base, "final_logit_softcapping": cap}

    def sliding_layers(self) -> list[bool]:
        return self.layers_of("sliding_attention", self.config.integer("sliding_window_pattern", 6))

    def rope(self) -> dict[str, Any]:
        common = super().rope()
        return common | Settings(common).table("full_attention")


class Gemma3(Gemma):
    def settings(self) -> dict[str, Any]:
        return super().settings() | {"attention.scale": 1 / sqrt(self.config.number("query_pre_attn_scalar", 256))}

    def converted(self, name: str, source: Source) -> Named:
        return super().converted(name, _plus_one(source) if name.endswith("norm.weight") else source)

    def restored(self, name: str, values: Tensor) -> Tensor:
        return values - int(name.endswith("norm.weight"))


class Gemma4(Gemma):
    names: ClassVar = {
        **Gemma.names,
        "layer_scalar": "layer_output_scale",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        **{f"post_feedforward_layernorm_{branch}": f"post_ffw_norm_{branch}" for branch in (1, 2)},
        **{f"experts.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "gate_up", "down")},
    }
    defaults: ClassVar = {**Gemma.defaults, "sliding_window": 512, "vocab_size": 262144}

    def settings(self) -> dict[str, Any]:
        config, sliding, size = self.config, self.sliding_layers(), super().head_size()
        borrowing = config.integer("num_kv_shared_layers", 0, least=0, most=self.depth)
        full_heads = self._of_full_layers("num_key_value_heads", "num_global_key_value_heads", self.kv_heads)
        inner = [config.integer("intermediate_size")] * self.depth
        if config.flag("use_double_wide_mlp", False):
            inner[self.depth - borrowing :] = [2 * inner[0]] * borrowing
        return super().settings() | {
            "feed_forward_length": inner,
            "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0, least=0),
            "attention.head_count_kv": [self.kv_heads if slides else full_heads for slides in sliding],
            "attention.shared_kv_layers": borrowing,
            "attention.key_length_swa": size,
            "attention.value_length_swa": size,
            "rope.dimension_count_swa": size,
        }

    def head_size(self) -> int:
        return self._of_full_layers("head_dim", "global_head_dim", 512)

    def expert_count(self) -> int:
        return super().expert_count() if self.config.flag("enable_moe_block", False) else 0

    def _of_full_layers(self, key: str, older_key: str, default: int) -> int:
        if layers := self.config.table("per_layer_config"):
            first = Settings(Settings(layers).table(next(iter(layers))))
            return first.integer(key, self.config.value(key), most=MAX_HEAD_SIZE)
        applies = key == "head_dim" or self.config.flag("attention_k_eq_v", False)
        return self.config.integer(older_key, default, most=MAX_HEAD_SIZE) if applies else default


class GptOss(Family):
    names: ClassVar = {
        **Family.names,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks",
        "mlp.router": "ffn_gate_inp",
    }
    defaults: ClassVar = {"head_dim": 64, "rope_theta": 150000.0}
    fixed: ClassVar = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,)}

    def sliding_layers(self) -> list[bool]:
        return self.layers_of("sliding_attention", 2)

    def joined(self, sources: dict[str, Source]) -> Named:
        for name in [name for name in sources if name.endswith("_proj") and len(sources[name].shape) == 3]:
            experts, columns, rows = sources[name].shape
            sources[name] = sources[name].map(lambda stack: stack.mT, shape=(experts, rows, columns))
        for name in [name.removesuffix("_blocks") for name in sources if name.endswith("_blocks")]:
            sources[name] = _mxfp4(name, sources.pop(f"{name}_blocks"), sources.pop(f"{name}_scales", None))
        return super().joined(sources)

    def gate_and_up(self, rows: int) -> tuple[slice, slice]:
        return slice(0, None, 2), slice(1, None, 2)


def _mxfp4(name: str, blocks: Source, scales: Source | None) -> Source:
    """A byte holds weights 2i and 2i + 1 of its block there, and i and i + 16 here, after the scale."""
    if (
        not scales
        or blocks.shape != (*scales.shape, 16)
        or len(blocks.shape) != 4
        or {blocks.type, scales.type} != {"U8"}
    ):
        raise FormatError(f"the MXFP4 blocks and scales of {name!r:.100} do not match")

    def repacked(pairs: Tensor) -> Tensor:
        low, high = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).chunk(2, -1)
        return torch.cat([scales.load()[..., None], low | high << 4], -1).flatten(-2)

    return blocks.map(repacked, shape=(*blocks.shape[:2], 32 * blocks.shape[2]), type="MXFP4")


_FAMILIES: dict[str, tuple[str, type[Family]]] = {  # by the model_type of the text model, less any _text
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral"), ("llama", Llama)),
    **dict.fromkeys(("granitemoe", "granitemoeshared"), ("granitemoe", Granite)),
    **dict.fromkeys(("gemma4", "gemma4_unified"), ("gemma4", Gemma4)),
    "gemma3": ("gemma3", Gemma3),
    "gpt_oss": ("gpt-oss", GptOss),
    "granite": ("granite", Granite),
    "ministral3": ("mistral3", Mistral3),
    "phi3": ("phi3", Phi3),
    "qwen2": ("qwen2", Qwen),
    "qwen3": ("qwen3", Qwen),
    "qwen3_moe": ("qwen3moe", Qwen),
    "qwen3_5": ("qwen35", Qwen35),
    "qwen3_5_moe": ("qwen35moe", Qwen35),
}


def find_family(whole: dict[str, Any]) -> Family:
    """Of a model that also sees or hears, only the text model is taken."""
    config = whole | Settings(whole).table("text_config")
    if whole.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = True
    if (kind := str(config.get("model_type")).removesuffix("_text")) not in _FAMILIES:
        raise UnsupportedError(f"the model_type {kind!r:.40} is not supported, only {', '.join(sorted(_FAMILIES))}")
    if (method := Settings(config).table("quantization_config").get("quant_method")) not in (None, "fp8", "mxfp4"):
        raise UnsupportedError(f"it is already quantised with {method!r:.40}; convert the original checkpoint")
    architecture, family = _FAMILIES[kind]
    return family(architecture, config)
