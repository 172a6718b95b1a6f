"""Pre-tokenizers: how each family of byte-level BPE cuts text into words before merging."""

from dataclasses import dataclass

from nybble.errors import UnsupportedError


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # Oniguruma syntax; each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token stays whole, whatever the merges would make of it
    adds_bos: bool = False  # for files that do not say


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_CJK = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CASED = (  # the letters that have a case, less some blocks
    r"[\p{Lu}\p{Ll}\p{Lt}\u0295&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab6d"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_WORD_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased(number: str, ending: str = "") -> str:
    """Words also break where lower case turns to upper."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_WORD_LEAD}{upper}*{lower}+{ending}|{_WORD_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo granite-docling": Splitting((_GPT2,)),
    "smollm refact starcoder command-r": Splitting((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": Splitting((_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Splitting((_gpt4(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Splitting((_gpt4(_DIGIT),)),
    "qwen35": Splitting((_gpt4(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "gpt-4o": Splitting((_cased(_THREE_DIGITS, ending=f"(?:{_CONTRACTION})?"),)),
    "tekken": Splitting((_cased(_DIGIT),), whole_words=True, adds_bos=True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_CASED}+",
            r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
            r"(?<!\s)\s+\z",  # the look-behind keeps a long run of spaces linear
            _DEEPSEEK_CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": Splitting((_THREE_DIGITS, r"[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3)),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}


def find_splitting(name: str) -> Splitting:
    if name not in SPLITTINGS:
        raise UnsupportedError(f"the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not supported")
    return SPLITTINGS[name]
