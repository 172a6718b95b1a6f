"""The tokenizer of a GGUF file."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from nybble.errors import FormatError, InputError
from nybble.text.schemes import build_scheme
from nybble.text.vocabulary import TokenType, Vocabulary

_SURROGATE = re.compile("[\ud800-\udfff]")
_ASCII_SPACE = " \t\n\v\f\r"


class Tokenizer:
    """Text to token ids and back, as llama.cpp does it, from a GGUF file's metadata.

    A file without a vocabulary gives a tokenizer of length 0: it decodes everything to "" and refuses to encode.
    """

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = vocabulary = Vocabulary(metadata)
        self.has_vocabulary = not vocabulary.is_empty
        self.bos_id = vocabulary.role_id("bos")
        self.eos_id = vocabulary.role_id("eos")
        self.stop_ids = vocabulary.stop_ids
        self.control_tokens = vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self._control_ids = frozenset(self.control_tokens.values())
        self._user_tokens = vocabulary.of_type(TokenType.USER_DEFINED)
        self._normal_bytes: dict[int, bytes] = {}  # of the tokens decoded so far
        self.adds_bos = False
        if self.has_vocabulary:
            self._scheme = build_scheme(vocabulary)
            # Early Gemma 4 files say false, and the model does not work without it.
            wanted = vocabulary.value("add_bos_token", self._scheme.adds_bos) or vocabulary.model == "gemma4"
            self.adds_bos = wanted and self.bos_id is not None

        # Phi-3's added tokens swallow the whitespace after them. Its files do not record that.
        self._swallowing_ids: set[int] = set()
        if metadata.get("general.architecture") == "phi3" and vocabulary.model == "llama":
            added = self.control_tokens | self._user_tokens
            self._swallowing_ids = {added[name] for name in added.keys() - {"<unk>", "<s>", "<|endoftext|>"}}

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def encode(self, text: str, bos: bool = False, special: bool = False, context: int | None = None) -> list[int]:
        """`bos` puts one BOS token first. `special` reads the names of control tokens as those tokens.

        Given a `context`, text that is far too long for it is refused without encoding all of it.
        """
        check_text(text)
        return self.encode_parts(self._cut(text, self._whole_pattern) if special else [text], bos, context)

    def encode_parts(self, parts: Sequence[str | int], bos: bool = False, context: int | None = None) -> list[int]:
        """Encodes token ids mixed with text. The text never yields a control token."""
        if not self.has_vocabulary:
            raise InputError("this model has no vocabulary: give it token ids, not text")
        if context is not None:
            self._refuse_overlong("".join(part for part in parts if isinstance(part, str)), context)
        pieces: list[str | int] = []
        for part in parts:
            for piece in self._cut(part, self._user_pattern) if isinstance(part, str) else [part]:
                if isinstance(piece, str) and pieces and pieces[-1] in self._swallowing_ids:
                    piece = piece.lstrip(_ASCII_SPACE)
                if piece != "":
                    pieces.append(piece)

        lead = " " if self._scheme.adds_space else ""
        texts = [lead + piece for piece in pieces if isinstance(piece, str)]
        # Unlike `encode`, the batch call lets other threads run.
        encodings = iter(self._scheme.encoder.encode_batch_fast(texts, add_special_tokens=False))
        ids: list[int] = []
        for piece in pieces:
            ids += self._without_control(next(encodings).ids) if isinstance(piece, str) else [piece]
        if bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`. Control tokens give their names if `special`, and otherwise nothing."""
        data = bytearray()
        starts_text = True
        for token in map(operator.index, ids):  # an element of a tensor is in no set
            piece = self.token_bytes(token, special)
            is_whole = token in self._control_ids or self._type(token) == TokenType.USER_DEFINED
            if piece and starts_text and not is_whole and self._scheme.adds_space:
                piece = piece.removeprefix(b" ")
            data += piece
            starts_text = is_whole
        return data.decode(errors="replace")

    def token_bytes(self, token: int, special: bool = False) -> bytes:
        """What one token adds to the text. It may be part of a character."""
        if (token := operator.index(token)) in self._normal_bytes:
            return self._normal_bytes[token]
        match self._type(token):
            case TokenType.NORMAL:
                return self._normal_bytes.setdefault(token, self._scheme.to_bytes(self.vocabulary.tokens[token]))
            case TokenType.BYTE:
                return self._byte_values.get(token, b"")
            case TokenType.USER_DEFINED:
                return self.vocabulary.tokens[token].encode()
            case TokenType.CONTROL | TokenType.UNKNOWN if special:
                return self.vocabulary.tokens[token].encode()
        return b""

    def is_control(self, token: int) -> bool:
        return token in self._control_ids

    @cached_property
    def control_pattern(self) -> str:
        """A regular expression for the name of any control token."""
        return _any_of(self.control_tokens)

    @cached_property
    def _user_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self._user_tokens)})")

    @cached_property
    def _whole_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.control_tokens | self._user_tokens)})")

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        names = {byte: self._scheme.byte_token(byte) for byte in range(256)}
        return {byte: self.vocabulary.ids[name] for byte, name in names.items() if name in self.vocabulary.ids}

    @cached_property
    def _byte_values(self) -> dict[int, bytes]:
        return {token: bytes([byte]) for byte, token in self._byte_ids.items()}

    def _refuse_overlong(self, text: str, context: int) -> None:
        head = max(100_000, 8 * context)
        # The margin is for cutting the text, which changes its tokens a little.
        if len(text) > 2 * head and (count := len(self.encode(text[:head]))) > 1.1 * context + 16:
            raise InputError(
                f"the prompt has {len(text)} characters, of which the first {head} make {count} tokens, "
                f"and the context holds {context}"
            )

    def _type(self, token: int) -> int:
        if token < 0:
            raise InputError(f"{token} is not a token id")
        # A model may pad its output layer past the vocabulary.
        return self.vocabulary.types[token] if token < len(self) else TokenType.UNUSED

    def _cut(self, text: str, names: re.Pattern[str]) -> list[str | int]:
        return [self.vocabulary.ids[piece] if index % 2 else piece for index, piece in enumerate(names.split(text))]

    def _without_control(self, ids: list[int]) -> list[int]:
        """Spells out any control token that merging arrived at."""
        if self._control_ids.isdisjoint(ids):
            return ids
        spelt = []
        for token in ids:
            if token in self._control_ids:
                name = self._scheme.to_bytes(self.vocabulary.tokens[token])
                spelt += [self._byte_ids[byte] for byte in name if byte in self._byte_ids]
            else:
                spelt.append(token)
        return spelt


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"expected text, not {type(text).__name__}")
    if found := _SURROGATE.search(text):
        raise InputError(f"the text is not valid Unicode: it holds the lone surrogate U+{ord(found[0]):04X}")


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the longest start that both have."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _any_of(names: Iterable[str]) -> str:
    """A regular expression for the longest of `names`, nested as a trie so that thousands cost no more than a few."""

    def trie(endings: list[str], depth: int) -> str:
        if depth > 100:
            raise FormatError("the vocabulary's added tokens extend one another more than 100 deep")
        stem = endings[0][: shared_length(endings[0], endings[-1])]  # they are sorted
        rests = [ending[len(stem) :] for ending in endings]
        branches = [trie(list(group), depth + 1) for first, group in groupby(rests, lambda rest: rest[:1]) if first]
        optional = "" if rests[0] else "?"
        return re.escape(stem) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")

    ordered = sorted(filter(None, names))
    return trie(ordered, 0) if ordered else r"\A(?!)"
