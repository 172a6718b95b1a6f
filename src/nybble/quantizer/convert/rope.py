"""A config's RoPE parameters as GGUF keys and tensors."""

from collections.abc import Mapping
from math import log, pi, sqrt
from typing import Any

import torch

from nybble.errors import UnsupportedError
from nybble.models.rope import pair_frequencies
from nybble.models.settings import MAX_POSITIONS, Settings
from nybble.quantizer.convert.sources import Source

_STILL = 1e30  # a divisor that leaves a pair unrotated


def rope_parts(parameters: Mapping[str, Any], head_size: int, context: int) -> tuple[dict[str, Any], dict[str, Source]]:
    rope = Settings(parameters)
    base, share = rope.number("rope_theta", 10000), min(rope.number("partial_rotary_factor", 1), 1)
    original = rope.integer("original_max_position_embeddings", context, least=2, most=MAX_POSITIONS)
    size = int(head_size * share)
    keys: dict[str, Any] = {"freq_base": base, "dimension_count": size}
    tensors = {}
    match kind := rope.value("rope_type", rope.value("type", "default")):
        case "default" | "dynamic":  # dynamic scaling starts only past the context
            pass
        case "linear":
            keys |= {"scaling.type": kind, "scaling.factor": rope.number("factor")}
        case "yarn":
            keys |= {f"scaling.{key}": value for key, value in _yarn(rope, original, context).items()}
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = torch.from_numpy(original * pair_frequencies(size, base) / (2 * pi))
            kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
            tensors["rope_freqs"] = 1 / (kept + (1 - kept) / rope.number("factor"))
        case "longrope" | "su":
            stretch = max(rope.number("factor", context / original), 1)
            magnitude = rope.number("attention_factor", sqrt(1 + log(stretch) / log(original)))
            keys |= {"scaling.type": "longrope", "scaling.original_context_length": original}
            keys["scaling.attn_factor"] = magnitude
            for span in ("long", "short"):
                factors = [rope.number(f"{span}_factor", layer=pair) for pair in range(size // 2)]
                tensors[f"rope_factors_{span}"] = torch.tensor(factors)
        case "proportional":  # the frequencies of a whole head, of which only the first turn
            keys |= {"dimension_count": head_size, "scaling.factor": rope.number("factor", 1)}
            tensors["rope_freqs"] = torch.where(torch.arange(head_size // 2) < size // 2, 1, _STILL)
        case _:
            raise UnsupportedError(f"the RoPE scaling {kind!r:.40} is not implemented")
    return {f"rope.{key}": keys[key] for key in keys}, {f"{name}.weight": Source.of(tensors[name]) for name in tensors}


def _yarn(rope: Settings, original: int, context: int) -> dict[str, Any]:
    factor = rope.number("factor", context / original)
    growth = 0.1 * log(max(factor, 1))
    wanted = 1 + growth
    if (above := rope.factor("mscale", 0)) and (below := rope.factor("mscale_all_dim", 0)):
        wanted = (1 + above * growth) / (1 + below * growth)
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original,
        "attn_factor": rope.number("attention_factor", wanted) / (1 + growth),  # over YaRN's own magnitude
        "yarn_beta_fast": rope.factor("beta_fast", 32.0),
        "yarn_beta_slow": rope.factor("beta_slow", 1.0),
        "yarn_truncate": rope.flag("truncate", True),
    }
