"""Qwen 3.5, dense or with experts: mostly Gated DeltaNet layers, and some of gated attention."""

from nybble.backends.records import DeltaNet, Norm
from nybble.layers import DeltaNetLayer, Layer, Mixture, Rope
from nybble.models.decoder import MAX_HEAD_SIZE
from nybble.models.qwen import Qwen3

_MAX_TAPS = 16


class Qwen35(Qwen3):
    has_attention_gate = True
    feed_forward_norm = "post_attention_norm"

    def mixer(self, index: int) -> Layer:
        by_interval = (index + 1) % self.settings.integer("full_attention_interval", 4) != 0
        is_recurrent = self.settings.flag("attention.recurrent_layers", by_interval, index)
        return self.delta_net(index) if is_recurrent else self.attention(index)

    def rope(self, index: int) -> Rope | None:
        # The first three sections follow an image's time, height and width, which for text are all its position.
        sections = self.settings.value("rope.dimension_sections", [])
        if not isinstance(sections, list) or any(sections[3:]):
            raise self.settings.unsupported("rope.dimension_sections")
        return super().rope(index)

    def delta_net(self, index: int) -> DeltaNetLayer:
        at, settings, weights = f"blk.{index}", self.settings, self.weights
        key_heads, heads = settings.integer("ssm.group_count"), settings.integer("ssm.time_step_rank")
        size = settings.integer("ssm.state_size", most=MAX_HEAD_SIZE)
        taps = settings.integer("ssm.conv_kernel", least=2, most=_MAX_TAPS)
        if heads % key_heads:
            raise settings.invalid("ssm.group_count", key_heads, f"a divisor of the {heads} value heads")
        if (values := settings.integer("ssm.inner_size")) != heads * size:
            raise settings.unsupported("ssm.inner_size")
        channels = 2 * key_heads * size + values
        rows = {"attn_qkv": channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
        self.slots.append(((taps - 1, channels), (heads, size, size)))
        return DeltaNetLayer(
            norm=self.input_norm(f"{at}.attn_norm"),
            inputs=weights.side_by_side({f"{at}.{name}": (rows[name], self.width) for name in rows}),
            output=weights.projection(f"{at}.ssm_out", self.width, values),
            spec=DeltaNet(
                key_heads=key_heads,
                convolution=weights.vector(f"{at}.ssm_conv1d.weight", channels, taps),
                decay_rate=weights.vector(f"{at}.ssm_a", heads),
                decay_bias=weights.vector(f"{at}.ssm_dt.bias", heads),
                norm=self.norm(f"{at}.ssm_norm", size),
            ),
            state=len(self.slots) - 1,
        )

    def experts(self, index: int, norm: Norm) -> Layer:
        at = f"blk.{index}.ffn_gate_inp"
        router = self.weights.side_by_side({at: (self.expert_count, self.width), f"{at}_shexp": (self.width,)})
        shared = self.glu(index, norm, "_shexp", self.settings.integer("expert_shared_feed_forward_length"))
        return Mixture(norm, router, self.experts_used(index), self.expert_stack(index, norm), shared)
