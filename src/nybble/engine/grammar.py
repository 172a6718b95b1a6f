"""Holds generation to a JSON schema, a regular expression or a grammar, through llguidance."""

import json
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any
from urllib.parse import unquote

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from nybble.engine.options import Sampling
from nybble.errors import InputError
from nybble.text import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that is not text
_LEAD = "\x02"  # merges with nothing, and takes the space that SentencePiece puts before a text
# Unbounded whitespace lets a small model fill its whole reply with it.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "lenient": False, "coerce_one_of": False}

_threads = cache(LLExecutor)

_HOLD_SCHEMAS = {"allOf", "anyOf", "oneOf", "items", "prefixItems", "additionalItems", "additionalProperties"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_LIMITS = {
    *("type", "enum", "const", "$ref", "required", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
}
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator"),
}


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._words = matcher, -(-vocabulary // 32)
        self._allowed: NDArray[np.int32] | None = None
        self._check()

    @staticmethod
    def look_ahead(constraints: Sequence["Constraint"]) -> None:
        """Works out what each allows, side by side. One after another, a batch's would outlast a GPU's step."""
        masks = np.empty((len(constraints), constraints[0]._words), np.int32)
        fill_next_token_bitmask_par(_threads(), [(each._matcher, row) for row, each in enumerate(constraints)], masks)
        for constraint, mask in zip(constraints, masks, strict=True):
            constraint._allowed = mask

    def allowed(self) -> NDArray[np.int32]:
        """A bit for each token."""
        if self._allowed is None:
            self._allowed = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words)
        self._check()
        return self._allowed

    def accept(self, token: int) -> None:
        self._allowed = None
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


class Grammars:
    """Compiles constraints for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        if not tokenizer.stop_ids:
            raise InputError("json_schema, regex and grammar need a model with a vocabulary and an end-of-text token")
        self._tokenizer = LLTokenizer(
            TokenizerWrapper(_Vocabulary(tokenizer, size)), eos_token=sorted(tokenizer.stop_ids)
        )

    def compile(self, options: Sampling) -> Constraint:
        try:
            grammar = _grammar(options)
        except InputError:
            raise
        except RecursionError:
            raise _refusal("it is nested too deeply") from None
        except (TypeError, ValueError) as error:
            raise _refusal(str(error)) from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Constraint(matcher, self._tokenizer.vocab_size)


def _grammar(options: Sampling) -> str:
    if options.regex is not None:
        return grammar_from("regex", options.regex)
    if options.grammar is not None:
        return grammar_from("gbnf", options.grammar)
    schema = options.json_schema
    schema = json.loads(schema.removeprefix("\ufeff") if isinstance(schema, str) else json.dumps(schema))
    check_keywords(schema)
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_JSON_OPTIONS)


def check_keywords(schema: Any) -> None:
    """Refuses the keywords that llguidance would not enforce: it passes over those that it has never heard of."""
    pending, followed = [schema], set()
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        for keyword, value in part.items() if isinstance(part, dict) else ():
            if keyword in _HOLD_SCHEMAS:
                pending.append(value)
            elif keyword in _NAME_SCHEMAS:
                pending += value.values() if isinstance(value, dict) else ()
            elif keyword == "$ref" and isinstance(value, str) and value.startswith("#/") and value not in followed:
                followed.add(value)  # it may point into an annotation
                pending.append(reduce(_member, unquote(value).split("/")[1:], schema))
            elif keyword not in _LIMITS | _ANNOTATIONS and not keyword.startswith("x-"):
                raise _refusal(f"the keyword {keyword!r} is not supported")


def _member(holder: Any, name: str) -> Any:
    """One step of a JSON pointer. None if it leads nowhere, which llguidance reports."""
    if isinstance(holder, list):
        return holder[int(name)] if name.isdecimal() and int(name) < len(holder) else None
    return holder.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(holder, dict) else None


def _refusal(message: str) -> InputError:
    message = message.partition(". Enable '")[0]  # advice about options that are not the caller's
    return InputError(f"the schema or grammar cannot be enforced: {' '.join(message.split()):.300}")


class _Vocabulary:
    """A tokenizer, as llguidance wants one."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self._lead = len(tokenizer.encode(_LEAD))
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), tokenizer.bos_id
        self.tokens = [
            tokenizer.token_bytes(token) or _SPECIAL + tokenizer.token_bytes(token, special=True)
            for token in range(size)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(_LEAD + text.decode())[self._lead :]
