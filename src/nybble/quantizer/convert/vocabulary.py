"""A checkpoint's tokenizer and chat template as GGUF keys."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, pre_tokenizers

from nybble.errors import FormatError, UnsupportedError
from nybble.quantizer.convert.family import Family
from nybble.quantizer.convert.sources import read_json
from nybble.text.schemes import SPACE
from nybble.text.splitting import SPLITTINGS, Splitting
from nybble.text.vocabulary import PREFIX, TokenType

Entries = dict[int, tuple[str, TokenType, float]]  # by id: the text, the type and the score

_NO_SCORE = -1e9
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Checkpoints often fail to mark these as special, and do mark Gemma 4's channels, which a reader must see.
_CONTROL = re.compile(r"<[|｜].*[|｜]>|<unused\d+>|<pad>|<mask>|<(start|end)_of_turn>")
_VISIBLE = re.compile(r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>')
# Any two of the known pre-tokenizers cut this differently.
_PROBE = (
    "I'm sure THEY'LL say it's camelCase,HTTPServer (x)=>y;\n\n  12345678 3.14 $5 a/b //\n/ e\u0301te\u0301 नमस्ते"
    " 你好，世界 かなカナ 한국어abc !?\r\n\t x   y ٣٤٥٦ \U0001f600+~ Ǆ  \n  "
)


def tokenizer_metadata(folder: Path, family: Family, size: int) -> dict[str, Any]:
    """`size` counts the embedding's rows: tokens past them are dropped, and gaps are filled."""
    fast, config = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    has_model = (folder / "tokenizer.model").is_file()
    if not fast and not has_model:
        return {PREFIX + "model": "none"}
    try:
        if has_model and family.architecture != "gemma4" and (not fast or fast["model"].get("byte_fallback")):
            keys, entries = _sentencepiece(folder / "tokenizer.model")
        else:
            keys, entries = _from_json(fast, family.architecture)
        _add_tokens(entries, folder, fast, config)
        filled = [entries.get(token) or (f"[PAD{token}]", TokenType.UNUSED, _NO_SCORE) for token in range(size)]
        keys["tokens"], keys["token_type"] = [text for text, _, _ in filled], [int(kind) for _, kind, _ in filled]
        if keys["model"] != "gpt2":
            keys["scores"] = [score for _, _, score in filled]
        if keys["model"] == "llama" and config.get("add_prefix_space") is False:
            keys["add_space_prefix"] = False
        keys |= _roles(folder, family, config, keys["tokens"])
        keys["add_bos_token"] = keys["model"] == "gemma4" or _adds_bos(fast, config)  # Gemma 4 fails without one
        if suppressed := read_json(folder / "generation_config.json").get("suppress_tokens"):
            keys["suppress_tokens"] = [token for token in map(int, suppressed) if 0 <= token < size]
        return {PREFIX + key: value for key, value in keys.items()} | _templates(folder, config)
    except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise FormatError(f"the tokenizer's files are damaged: {error!r:.100}") from error


def _sentencepiece(path: Path) -> tuple[dict[str, Any], Entries]:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=path.read_bytes())
    tests = {
        TokenType.UNKNOWN: model.is_unknown,
        TokenType.CONTROL: model.is_control,
        TokenType.UNUSED: model.is_unused,
        TokenType.BYTE: model.is_byte,
    }
    entries = {}
    for token in range(len(model)):
        kind = next((kind for kind, test in tests.items() if test(token)), TokenType.NORMAL)
        entries[token] = model.id_to_piece(token), kind, model.get_score(token)
    return {"model": "llama", "pre": "default", "add_space_prefix": model.normalize("a")[0] == SPACE}, entries


def _from_json(fast: dict[str, Any], architecture: str) -> tuple[dict[str, Any], Entries]:
    model = fast["model"]
    if model.get("type", "BPE") != "BPE":
        raise UnsupportedError(f"tokenizer.json holds a {model['type']!r:.40} model, and only BPE is supported")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    merges = [f"{left} {right}" for left, right in pairs]
    if not model.get("byte_fallback"):
        keys = {"model": "gpt2", "pre": _splitting_name(fast), "merges": merges}
        return keys, {token: (text, TokenType.NORMAL, 0.0) for text, token in model["vocab"].items()}

    scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(pairs)))}
    entries = {
        token: (text, TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL, scores.get(text, _NO_SCORE))
        for text, token in model["vocab"].items()
    }
    if architecture == "gemma4":
        return {"model": "gemma4", "merges": merges, "add_space_prefix": False}, entries
    return {"model": "llama", "pre": "default", "add_space_prefix": _cut(fast, "a")[0][0] == SPACE}, entries


def _splitting_name(fast: dict[str, Any]) -> str:
    """The known pre-tokenizer that behaves as this one does, however its expressions are spelt."""
    wanted, whole_words = _cut(fast | {"normalizer": None}, _PROBE), bool(fast["model"].get("ignore_merges"))
    alike = [name for name, splitting in SPLITTINGS.items() if _cut_by(splitting) == wanted]
    if not alike:
        raise UnsupportedError("the pre-tokenizer of tokenizer.json cuts text unlike any that GGUF has a name for")
    return max(alike, key=lambda name: SPLITTINGS[name].whole_words == whole_words)


def _cut(fast: dict[str, Any], text: str) -> list[str]:
    stages = {stage: fast.get(stage) for stage in ("normalizer", "pre_tokenizer")}
    try:
        bare = tokenizers.Tokenizer.from_str(json.dumps(stages | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(str(error)) from error
    text = bare.normalizer.normalize_str(text) if bare.normalizer else text
    return [word for word, _ in bare.pre_tokenizer.pre_tokenize_str(text)] if bare.pre_tokenizer else [text]


def _cut_by(splitting: Splitting) -> list[str]:
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    chain = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    return [word for word, _ in chain.pre_tokenize_str(_PROBE)]


def _add_tokens(entries: Entries, folder: Path, fast: dict[str, Any], config: dict[str, Any]) -> None:
    added = {token: {"content": text} for text, token in read_json(folder / "added_tokens.json").items()}
    added |= {int(token): item for token, item in config.get("added_tokens_decoder", {}).items()}
    added |= {item["id"]: item for item in fast.get("added_tokens", [])}
    for token, item in added.items():
        text = item["content"]
        if (item.get("special") or _CONTROL.fullmatch(text)) and not _VISIBLE.fullmatch(text):
            entries[token] = text, TokenType.CONTROL, _NO_SCORE
        else:
            entries[token] = text.replace(SPACE, " "), TokenType.USER_DEFINED, _NO_SCORE


def _roles(folder: Path, family: Family, config: dict[str, Any], tokens: list[str]) -> dict[str, int]:
    ids = {text: token for token, text in enumerate(tokens)}
    named = read_json(folder / "special_tokens_map.json") | config

    def candidates(role: str) -> list[int]:
        name = named.get(f"{role}_token") or ""
        found = [ids.get(name["content"] if isinstance(name, dict) else name)]
        for source in (family.config.metadata, read_json(folder / "generation_config.json")):
            found += value if isinstance(value := source.get(f"{role}_token_id"), list) else [value]
        return [token for token in dict.fromkeys(found) if isinstance(token, int) and 0 <= token < len(tokens)]

    keys = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    return {f"{key}_token_id": token for role in keys for key, token in zip(keys[role], candidates(role), strict=False)}


def _adds_bos(fast: dict[str, Any], config: dict[str, Any]) -> bool:
    if isinstance(stated := config.get("add_bos_token"), bool) or not fast:
        return stated is not False
    processor = fast.get("post_processor") or {}
    return any("SpecialToken" in step.get("single", [{}])[0] for step in processor.get("processors", [processor]))


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    key, jinja = "tokenizer.chat_template", folder / "chat_template.jinja"
    found = config.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template") or []
    if jinja.is_file():
        found = jinja.read_text(encoding="utf-8-sig")
    named = {"default": found} if isinstance(found, str) else {item["name"]: item["template"] for item in found}
    return {key if name == "default" else f"{key}.{name}": str(template) for name, template in named.items()}
