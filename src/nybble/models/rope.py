"""Rotary position embeddings: from a file's keys and tensors to a frequency for each pair of dimensions."""

from math import ceil, floor, log, pi

import numpy as np
from numpy.typing import NDArray

from nybble.errors import UnsupportedError
from nybble.layers import Rope
from nybble.models.settings import MAX_POSITIONS, Settings
from nybble.models.weights import Weights

_SCALINGS = ("none", "linear", "yarn", "longrope")


def plain_rope(settings: Settings, weights: Weights, size: int, base_key: str = "rope.freq_base") -> Rope:
    return Rope(weights.constant(pair_frequencies(size, _base(settings, base_key))))


def scaled_rope(settings: Settings, weights: Weights, size: int, context: int, yarn_truncates: bool) -> Rope:
    """With whatever the file has to stretch it over a longer context."""
    scaling = settings.value("rope.scaling.type", "linear")
    if scaling not in _SCALINGS:
        raise UnsupportedError(f"the RoPE scaling {scaling!r:.40} is not one of {', '.join(_SCALINGS)}")
    base = _base(settings, "rope.freq_base")
    factor = settings.factor("rope.scaling.factor", settings.factor("rope.scale_linear"))
    frequencies, magnitude = pair_frequencies(size, base), settings.factor("rope.scaling.attn_factor")
    if scaling == "yarn":
        frequencies *= 1 + _yarn_ramp(settings, size, base, yarn_truncates) * (1 / factor - 1)
        magnitude *= _yarn_magnitude(settings, factor)
    elif scaling != "none":
        frequencies /= factor

    if weights.has("rope_freqs.weight"):
        frequencies /= weights.values("rope_freqs.weight", size // 2)
    elif scaling == "longrope" or weights.has("rope_factors_long.weight"):
        long, short = (weights.values(f"rope_factors_{name}.weight", size // 2) for name in ("long", "short"))
        frequencies /= long if context > original_context(settings) else short
    return Rope(weights.constant(frequencies), magnitude)


def original_context(settings: Settings) -> int:
    trained = settings.integer("context_length", most=MAX_POSITIONS)
    return settings.integer("rope.scaling.original_context_length", 0, least=0, most=MAX_POSITIONS) or trained


def _base(settings: Settings, key: str) -> float:
    if (base := settings.number(key, 10000)) <= 1:
        raise settings.invalid(key, base, "above 1")
    return base


def pair_frequencies(size: int, base: float) -> NDArray[np.float64]:
    return np.power(base, -np.arange(0, size, 2) / size)


def _yarn_ramp(settings: Settings, size: int, base: float, truncates: bool) -> NDArray[np.float64]:
    """From 0 for pairs that turn often within the original context, and keep their pace, to 1 for those that slow."""

    def pair_that_turns(times: float) -> float:
        return size / 2 * log(original_context(settings) / (2 * pi * times)) / log(base)

    low = pair_that_turns(settings.factor("rope.scaling.yarn_beta_fast", 32))
    high = pair_that_turns(settings.factor("rope.scaling.yarn_beta_slow", 1))
    if settings.flag("rope.scaling.yarn_truncate", truncates):
        low, high = floor(low), ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return np.clip((np.arange(size // 2) - low) / max(high - low, 0.001), 0, 1)


def _yarn_magnitude(settings: Settings, factor: float) -> float:
    growth, damping = 0.1 * log(max(factor, 1)), settings.factor("rope.scaling.yarn_log_multiplier", 0)
    return settings.factor("rope.scaling.yarn_attn_factor", (1 + growth) / (1 + damping * growth))
