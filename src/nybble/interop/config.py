"""The `transformers` config of a GGUF model, from what nybble's own decoder makes of the file."""

from typing import Any

from nybble.errors import UnsupportedError
from nybble.layers import SelfAttention
from nybble.models.decoder import Decoder
from nybble.models.gemma4 import Gemma4
from nybble.models.rope import original_context

SLIDING, FULL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"

_MODEL_TYPES = {  # where the architecture's name is not the model type
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "mistral3": "ministral3",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
}
_ALL_OR_NONE_SLIDE = ("ministral3", "mistral", "mixtral", "phi3", "qwen3_moe")
_SOME_SLIDE = ("gemma3_text", "gemma4_text", "gpt_oss", "ministral", "qwen2", "qwen3")


class Description:
    """`config` leaves out the scaling of RoPE, which a file may hold only as tensors. `attentions` have its result."""

    def __init__(self, architecture: str, decoder: Decoder) -> None:
        self.decoder, self.settings = decoder, decoder.settings
        mixers = [decoder.mixer(index) for index in range(decoder.depth)]
        self.attentions = {index: layer for index, layer in enumerate(mixers) if isinstance(layer, SelfAttention)}
        self.window = self.settings.integer("attention.sliding_window", 0, least=0, most=1 << 31)
        self.kinds = [self._kind(index) for index in range(decoder.depth)]
        self.model_type = self._model_type(architecture)
        self.config = self._common() | self._experts() | self._own()

    def refuse_differences(self) -> None:
        """Of the settings that nybble takes in any architecture, `transformers` has each only in some."""
        slides_well = self.model_type in _SOME_SLIDE + (_ALL_OR_NONE_SLIDE if FULL not in self.kinds else ())
        if SLIDING in self.kinds and not slides_well:
            raise UnsupportedError(f"transformers has no {self.model_type} with these sliding windows")
        if self.settings.factor("final_logit_softcapping", 0) and not self.model_type.startswith("gemma"):
            raise UnsupportedError(f"transformers has no {self.model_type} with capped logits")
        if self.model_type == "gemma4_text" and self.kinds[-1] != FULL:
            raise UnsupportedError("transformers has no gemma4_text whose last layer slides")

    def _kind(self, index: int) -> str:
        if index not in self.attentions:
            return RECURRENT
        return SLIDING if self.window and self.decoder.slides(index) else FULL

    def _model_type(self, architecture: str) -> str:
        has_experts = self.decoder.expert_count > 0
        if architecture == "llama" and has_experts:
            return "mixtral"
        if architecture == "llama" and SLIDING in self.kinds:
            return "ministral" if FULL in self.kinds else "mistral"
        if architecture.startswith("granite"):
            return ("granitemoeshared" if self._shared_size() else "granitemoe") if has_experts else "granite"
        return _MODEL_TYPES.get(architecture, architecture)

    def _layer(self, kind: str) -> SelfAttention:
        """The first of that kind, or else of any."""
        return self.attentions[self.kinds.index(kind) if kind in self.kinds else min(self.attentions)]

    def _size(self, key: str, layer: int = 0) -> int:
        return self.settings.integer(key, 0, layer, least=0)

    def _shared_size(self) -> int:
        return self._size("expert_shared_feed_forward_length")

    def _rope(self, key: str = "rope.freq_base", **more: Any) -> dict[str, Any]:
        return {"rope_type": "default", "rope_theta": self.settings.number(key, 10000), **more}

    def _common(self) -> dict[str, Any]:
        decoder, layer = self.decoder, self._layer(SLIDING)
        config = {
            "model_type": self.model_type,
            "vocab_size": decoder.vocabulary,
            "hidden_size": decoder.width,
            "intermediate_size": self._size("feed_forward_length") or self._size("expert_feed_forward_length"),
            "num_hidden_layers": decoder.depth,
            "num_attention_heads": layer.heads,
            "num_key_value_heads": layer.kv_heads,
            "head_dim": layer.head_size,
            "max_position_embeddings": decoder.context,
            "rms_norm_eps": decoder.eps,
            "rope_parameters": self._rope(),
            "tie_word_embeddings": False,  # its tying takes only parameters; the packed weight is shared instead
        }
        if self.model_type in _SOME_SLIDE or RECURRENT in self.kinds:
            config["layer_types"] = self.kinds
        if SLIDING in self.kinds:
            return config | {"sliding_window": self.window, "use_sliding_window": True}
        return config | ({"sliding_window": None} if self.model_type in _ALL_OR_NONE_SLIDE else {})

    def _experts(self) -> dict[str, Any]:
        if not (count := self.decoder.expert_count):
            return {}
        top = self.settings.integer("expert_used_count")
        inner = self._size("expert_feed_forward_length") or self._size("feed_forward_length")
        common = {"num_experts": count, "moe_intermediate_size": inner}
        if self.model_type == "gemma4_text":
            return common | {"enable_moe_block": True, "top_k_experts": top}
        if self.model_type.startswith("qwen"):
            return common | {"num_experts_per_tok": top, "norm_topk_prob": True}
        return {"num_local_experts": count, "num_experts_per_tok": top, "intermediate_size": inner}

    def _own(self) -> dict[str, Any]:
        decoder, layer = self.decoder, self._layer(FULL)
        share = 2 * len(layer.rope.frequencies) / layer.head_size if layer.rope else 1
        if self.model_type.startswith("granite"):
            return {
                "attention_multiplier": layer.spec.scale,
                "embedding_multiplier": decoder.embedding_scale(),
                "residual_multiplier": decoder.residual_scale(),
                "logits_scaling": 1 / decoder.logit_scale(),
                "shared_intermediate_size": self._shared_size(),
            }
        if self.model_type.startswith("gemma"):
            return {
                "rope_parameters": {FULL: self._rope(), SLIDING: self._rope("rope.freq_base_swa")},
                "final_logit_softcapping": self.settings.factor("final_logit_softcapping", 0) or None,
            } | (self._gemma4(decoder) if isinstance(decoder, Gemma4) else {})
        if self.model_type.startswith("qwen3_5"):
            sections = self.settings.value("rope.dimension_sections", [11, 11, 10])[:3]
            return {
                "rope_parameters": self._rope(partial_rotary_factor=share, mrope_section=sections),
                "linear_conv_kernel_dim": self._size("ssm.conv_kernel"),
                "linear_key_head_dim": self._size("ssm.state_size"),
                "linear_value_head_dim": self._size("ssm.state_size"),
                "linear_num_key_heads": self._size("ssm.group_count"),
                "linear_num_value_heads": self._size("ssm.time_step_rank"),
                "shared_expert_intermediate_size": self._shared_size(),
            }
        if self.model_type == "ministral3":
            slope, span = self.settings.factor("attention.temperature_scale", 0), original_context(self.settings)
            return {"rope_parameters": self._rope(llama_4_scaling_beta=slope, original_max_position_embeddings=span)}
        return {"rope_parameters": self._rope(partial_rotary_factor=share)} if self.model_type == "phi3" else {}

    def _gemma4(self, decoder: Gemma4) -> dict[str, Any]:
        full = self._layer(FULL)
        has_values = any(decoder.weights.has(f"blk.{self.kinds.index(FULL)}.attn_{it}.weight") for it in ("v", "qkv"))
        own = {"head_dim": full.head_size, "num_key_value_heads": full.kv_heads}
        inner = [self._size("feed_forward_length", index) for index in (0, decoder.depth - 1)]
        return {
            "per_layer_config": {index: own for index, kind in enumerate(self.kinds) if kind == FULL},
            "attention_k_eq_v": not has_values,
            "num_kv_shared_layers": self._size("attention.shared_kv_layers"),
            "use_double_wide_mlp": inner[1] > inner[0],
            "hidden_size_per_layer_input": self._size("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": decoder.vocabulary,
        }
