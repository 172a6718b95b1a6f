"""The three ways a vocabulary encodes plain text. All are byte-pair merging, run by the `tokenizers` library."""

from abc import ABC, abstractmethod
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

from nybble.errors import FormatError, UnsupportedError
from nybble.text.splitting import find_splitting
from nybble.text.vocabulary import TokenType, Vocabulary

SPACE = "▁"

# Byte-level tokens spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
BYTE_LETTERS = [chr(256 + _HIDDEN_BYTES.index(byte) if byte in _HIDDEN_BYTES else byte) for byte in range(256)]
_LETTER_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(BYTE_LETTERS)}


class Scheme(ABC):
    encoder: tokenizers.Tokenizer
    adds_bos: bool  # for files that do not say
    adds_space = False  # before each stretch of plain text

    @abstractmethod
    def to_bytes(self, token: str) -> bytes:
        """What a normal token stands for."""

    @abstractmethod
    def byte_token(self, byte: int) -> str:
        """The token for one byte."""


class ByteLevel(Scheme):
    """GPT-2's: words cut by regular expressions, then merged from bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        splitting = find_splitting(vocabulary.value("pre", "") or "default")
        self.adds_bos = splitting.adds_bos
        self.encoder = _encoder(vocabulary, _listed_merges(vocabulary), ignore_merges=splitting.whole_words)
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.encoder.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_letters])

    def to_bytes(self, token: str) -> bytes:
        return b"".join([_LETTER_BYTES.get(letter) or letter.encode() for letter in token])

    def byte_token(self, byte: int) -> str:
        return BYTE_LETTERS[byte]


class _CharacterLevel(Scheme):
    """Merges start from characters; one that has no token is spelt in bytes."""

    adds_bos = True

    def __init__(self, vocabulary: Vocabulary, merges: list[tuple[str, str]]) -> None:
        self.encoder = _encoder(vocabulary, merges, byte_fallback=True)
        self.encoder.normalizer = normalizers.Replace(" ", SPACE)

    def to_bytes(self, token: str) -> bytes:
        return token.replace(SPACE, " ").encode()

    def byte_token(self, byte: int) -> str:
        return f"<0x{byte:02X}>"


class SentencePiece(_CharacterLevel):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, _scored_merges(vocabulary))
        self.adds_space = vocabulary.value("add_space_prefix", True)


class Gemma4(_CharacterLevel):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, _listed_merges(vocabulary))
        self.encoder.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")


def build_scheme(vocabulary: Vocabulary) -> Scheme:
    match vocabulary.model:
        case "gpt2":
            return ByteLevel(vocabulary)
        case "llama":
            return SentencePiece(vocabulary)
        case "gemma4":
            return Gemma4(vocabulary)
    raise UnsupportedError(f"the tokenizer {vocabulary.model!r} (tokenizer.ggml.model) is not supported")


def _listed_merges(vocabulary: Vocabulary) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in vocabulary.array("merges", str)]


def _scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scoring token, the leftmost first among equals.

    Runs of spaces score equally. Ranking longer tokens first lets the leftmost grow before another starts.
    """
    tokens, known = vocabulary.tokens, vocabulary.ids
    scores = vocabulary.per_token("scores", (float, int), 0.0)
    normal = vocabulary.of_type(TokenType.NORMAL)
    ranked = sorted(normal.values(), key=lambda token: (-scores[token], -len(tokens[token])))
    longest_cut = 256  # far above any real token, and keeps this linear in the file's size
    return [
        (left, right)
        for token in map(tokens.__getitem__, ranked)
        for cut in range(min(len(token) - 1, longest_cut), 0, -1)
        if (left := token[:cut]) in known and (right := token[cut:]) in known
    ]


def _encoder(vocabulary: Vocabulary, merges: list[tuple[str, str]], **options: Any) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary.ids, merges, **options))
    except UnicodeError as error:
        raise FormatError("the vocabulary holds a token that is not UTF-8") from error
    except Exception as error:  # the library raises nothing narrower
        raise FormatError("tokenizer.ggml.merges holds an entry that is not two tokens which make a third") from error
