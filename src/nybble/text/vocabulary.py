"""A GGUF file's tokens and what each is for, checked."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from nybble.errors import FormatError

PREFIX = "tokenizer.ggml."

# A file names one EOS token, but models end their turns with any of these. Some files also mistype them as text.
_END_TOKENS = (
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "<EOT>", "<|EOT|>",
    "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>",
)  # fmt: skip
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """The `tokenizer.ggml.*` keys. A file without them has no tokens."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model = self.value("model", "none")
        self.is_empty = self.model in ("none", "no_vocab")
        self.tokens: list[str] = [] if self.is_empty else self.array("tokens", str)
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.types: list[int] = list(self.per_token("token_type", int, TokenType.NORMAL))
        self.stop_ids = self._find_stop_ids()
        for token in {*self.stop_ids, *self._ids_of(_END_TOKENS), self.role_id("bos")}:
            # In a small vocabulary the BOS or EOS token may be an ordinary letter too.
            if token is not None and len(self.tokens[token]) > 1:
                self.types[token] = TokenType.CONTROL

    def value[T](self, key: str, default: T) -> T:
        value = self._metadata.get(PREFIX + key, default)
        if not isinstance(value, type(default)):
            raise FormatError(f"{PREFIX}{key} is a {type(value).__name__}, not a {type(default).__name__}")
        return value

    def array(self, key: str, kind: Any) -> list[Any]:
        values = self._metadata.get(PREFIX + key)
        # The items of a GGUF array have one type.
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise FormatError(f"{PREFIX}{key} is missing, or is not an array of the right type")
        return values

    def per_token(self, key: str, kind: Any, default: object) -> list[Any]:
        if self.is_empty or PREFIX + key not in self._metadata:
            return [default] * len(self.tokens)
        values = self.array(key, kind)
        if len(values) != len(self.tokens):
            raise FormatError(f"{PREFIX}{key} has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def role_id(self, role: str) -> int | None:
        """The token that the file gives a role, such as "bos"."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        token = self.value(f"{role}_token_id", default)
        # Converters write "none" as -1, signed or not.
        return token if 0 <= token < len(self.tokens) else None

    def of_type(self, *types: TokenType) -> dict[str, int]:
        return {self.tokens[token]: token for token, kind in enumerate(self.types) if kind in types}

    def _ids_of(self, names: tuple[str, ...]) -> set[int]:
        return {self.ids[name] for name in names if name in self.ids}

    def _find_stop_ids(self) -> frozenset[int]:
        stops = self._ids_of(_END_TOKENS)
        # Elsewhere this is the HTML tag.
        stops |= {token for token in self._ids_of(("</s>",)) if self.types[token] == TokenType.CONTROL}
        stops |= {token for role in _END_ROLES if (token := self.role_id(role)) is not None}
        if "<|return|>" in self.ids:
            stops -= self._ids_of(("<|end|>",))  # gpt-oss ends its reasoning with it, and then answers
        return frozenset(stops)
