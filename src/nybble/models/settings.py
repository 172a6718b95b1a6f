"""An architecture's metadata keys, checked as they are read. A key that nothing reads is refused."""

from collections.abc import Mapping
from typing import Any

from nybble.errors import FormatError, UnsupportedError

MAX_LAYERS = 1024
MAX_SIZE = 1 << 18  # of any width or count; the largest in use is about a quarter of this
MAX_POSITIONS = (1 << 31) - 1

# Keys that change nothing in a pass over text unless something reads them: always, or with one of these values.
_INERT = {
    *("vocab_size", "feed_forward_length", "pooling_type", "tensor_data_layout", "attention.layer_norm_epsilon"),
    *("expert_used_count", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length", "n_deepstack_layers", "deepstack_mapping"),
    "use_parallel_residual",  # early converters set it for models that have no such thing
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (1,),
}
# Outside the architecture's own keys, publishers keep their notes, and forks of llama.cpp these.
_FORKS = ("prism.",)


class Settings:
    """A `default` of None makes a key required. With `layer`, the key may be an array with an item for each layer."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str = "") -> None:
        self.metadata, self.prefix = metadata, prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self.metadata.get(self.prefix + key) is not None

    def value(self, key: str, default: Any = None, layer: int | None = None) -> Any:
        self._read.add(key)
        value = self.metadata[self.prefix + key] if key in self else default
        if value is None:
            raise FormatError(f"the key {self.prefix}{key} is missing")
        if layer is None or not isinstance(value, list):
            return value
        if layer >= len(value):
            raise FormatError(f"{self.prefix}{key} has {len(value)} items, and needs more")
        return value[layer]

    def integer(
        self, key: str, default: int | None = None, layer: int | None = None, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self.value(key, default, layer)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, value, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, layer: int | None = None, zero: bool = False) -> float:
        """A positive number; with `zero`, that may stand for "none"."""
        value = self.value(key, default, layer)
        if type(value) not in (int, float) or not (1e-20 < value < 1e20 or (zero and value == 0)):
            raise self.invalid(key, value, "a positive number")
        return float(value)

    def factor(self, key: str, default: float = 1.0) -> float:
        """A multiplier, which files leave out or set to 0 when they have none."""
        return self.number(key, 0, zero=True) or default

    def flag(self, key: str, default: bool | None = None, layer: int | None = None) -> bool:
        if (value := self.value(key, default, layer)) not in (False, True):
            raise self.invalid(key, value, "true or false")
        return bool(value)

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.value(key, {}), dict):
            raise self.invalid(key, value, "an object")
        return value

    def invalid(self, key: str, value: Any, expected: str) -> FormatError:
        return FormatError(f"{self.prefix}{key} is {value!r:.40}, and must be {expected}")

    def unsupported(self, key: str) -> UnsupportedError:
        return _unsupported(self.prefix + key, self.metadata[self.prefix + key])

    def refuse_unread(self) -> None:
        for name, value in self.metadata.items():
            key = name.removeprefix(self.prefix)
            is_harmless = key == name or key in self._read or key in _INERT or value in _NEUTRAL.get(key, ())
            if name.startswith(_FORKS) or not is_harmless:
                raise _unsupported(name, value)


def _unsupported(name: str, value: Any) -> UnsupportedError:
    return UnsupportedError(f"the key {name!r:.80} ({value!r:.40}) changes the model in a way that is not implemented")
