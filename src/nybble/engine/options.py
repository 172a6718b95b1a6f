"""What a request may ask for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from nybble.errors import InputError

MOST_LOGPROBS = 100
_COLDEST = 1e-5  # below this temperature, dividing by it is no longer safe in float32
_STRONGEST = 1e6  # keeps edited logits finite


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a request picks its tokens, and when it ends.

    The steps run in this order: bias, penalties, constraint, temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = None  # None: until the context is full
    temperature: float = 0.8  # 0: greedy
    top_k: int = 40  # 0: off
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    repeat_penalty: float = 1.0  # on the last `repeat_last_n` tokens, the prompt's included
    repeat_last_n: int = 64
    presence_penalty: float = 0.0  # these two, on generated tokens
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # report each token's log-probability, and this many alternatives
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 0, optional=True)
        check_integer("top_k", self.top_k, 0)
        check_integer("seed", self.seed, -(2**63), 2**64 - 1, optional=True)
        check_integer("repeat_last_n", self.repeat_last_n, 0)
        check_integer("logprobs", self.logprobs, 0, MOST_LOGPROBS, optional=True)
        _check_number("temperature", self.temperature, 0, _STRONGEST)
        _check_number("top_p", self.top_p, 0, 1)
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repeat_penalty", self.repeat_penalty, 1 / _STRONGEST, _STRONGEST)
        _check_number("presence_penalty", self.presence_penalty, -_STRONGEST, _STRONGEST)
        _check_number("frequency_penalty", self.frequency_penalty, -_STRONGEST, _STRONGEST)
        if not isinstance(self.stop, Sequence):
            raise InputError("stop must be a string or a list of strings")
        if not isinstance(self.logit_bias, Mapping):
            raise InputError("logit_bias must map token ids to numbers")
        for token, bias in self.logit_bias.items():
            check_integer("a token id in logit_bias", token, 0)
            _check_number(f"logit_bias[{token}]", bias, -math.inf, _STRONGEST)
        for name, text in (("regex", self.regex), ("grammar", self.grammar)):
            if not isinstance(text, str | None):
                raise InputError(f"{name} must be text")
        if [self.json_schema, self.regex, self.grammar].count(None) < 2:
            raise InputError("give only one of json_schema, regex and grammar")
        if self.is_constrained and self.ignore_eos:
            raise InputError("ignore_eos cannot be combined with json_schema, regex or grammar")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _COLDEST

    @property
    def is_constrained(self) -> bool:
        return not (self.json_schema is None and self.regex is None and self.grammar is None)

    @property
    def edits_logits(self) -> bool:
        penalised = self.repeat_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalised or self.logit_bias or self.is_constrained)


def check_integer(name: str, value: Any, low: int, high: float = math.inf, *, optional: bool = False) -> None:
    if not (optional and value is None) and not (isinstance(value, Integral) and low <= int(value) <= high):
        limits = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} is {value!r:.40}, and must be a whole number, {limits}")


def _check_number(name: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, Real) and value <= high and not value < low):
        raise InputError(f"{name} is {value!r:.40}, and must be a number from {low:g} to {high:g}")
