"""Small vocabularies as GGUF metadata. Each encodes any text, and loads in llama.cpp too."""

from nybble.text.schemes import BYTE_LETTERS, SPACE
from nybble.text.vocabulary import TokenType

CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
USER_DEFINED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
WORDS = ("Hi", "ok", " the", " and", "user", "assistant", "ing", "  ")


def vocabulary_metadata(
    size=None, *, words=WORDS, control=CONTROL, user_defined=USER_DEFINED, pre="qwen2", template=CHATML
):
    """Byte-level BPE: token i is byte i, then come `control`, `user_defined`, and every prefix of `words`.

    `size` (at least 285 with the defaults) pads it with normal tokens. The first control token is BOS and EOS.
    """
    spelt = ["".join(BYTE_LETTERS[byte] for byte in word.encode()) for word in words]
    prefixes = _prefixes(spelt)
    typed = {
        **dict.fromkeys(BYTE_LETTERS, TokenType.NORMAL),
        **dict.fromkeys(control, TokenType.CONTROL),
        **dict.fromkeys(user_defined, TokenType.USER_DEFINED),
    }
    typed |= {prefix: TokenType.NORMAL for prefix in prefixes if prefix not in typed}
    return _metadata("gpt2", typed, size, template) | {
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.merges": [f"{prefix[:-1]} {prefix[-1]}" for prefix in prefixes],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 256,
    }


def sentencepiece_metadata(size=None, *, words=WORDS, control=CONTROL, user_defined=USER_DEFINED, template=CHATML):
    """SentencePiece: `<unk>`, `<s>`, `</s>`, the bytes, and then as above. Earlier words score higher."""
    spelt = [word.replace(" ", SPACE) for word in words]
    typed = {
        "<unk>": TokenType.UNKNOWN,
        **dict.fromkeys(("<s>", "</s>"), TokenType.CONTROL),
        **{f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)},
        **dict.fromkeys(control, TokenType.CONTROL),
        **dict.fromkeys(user_defined, TokenType.USER_DEFINED),
        **dict.fromkeys([*_prefixes(spelt), SPACE, *"".join(spelt)], TokenType.NORMAL),
    }
    metadata = _metadata("llama", typed, size, template)
    scores = [-float(token) for token in range(len(metadata["tokenizer.ggml.tokens"]))]
    return metadata | {"tokenizer.ggml.scores": scores}


def _prefixes(words):
    return list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))


def _metadata(model, typed, size, template):
    assert size is None or size >= len(typed), f"this vocabulary needs {len(typed)} tokens"
    typed = typed | {f"w{token}": TokenType.NORMAL for token in range(len(typed), size or 0)}
    metadata = {
        "tokenizer.ggml.model": model,
        "tokenizer.ggml.tokens": list(typed),
        "tokenizer.ggml.token_type": [int(kind) for kind in typed.values()],
    }
    return metadata | ({"tokenizer.chat_template": template} if template else {})
