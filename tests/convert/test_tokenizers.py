"""A converted vocabulary gives the ids that the checkpoint's own tokenizer gives."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers, processors, trainers

import nybble
from nybble.quantizer.convert import Checkpoint, convert
from nybble.text import ChatTemplate, Tokenizer
from nybble.text.splitting import SPLITTINGS
from tests.support.checkpoints import edit_config, random_model

SIZE = 512
LINES = [
    "The quick brown fox jumps over the lazy dog, and then the dog's owner isn't amused.",
    "def add(first, second):\n    return first + second  # 12345 + 678",
    "naïve café 你好 мир 🙂",
]
TEXT = " ".join(LINES) + " unseen: ζ"
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_HEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"


@pytest.fixture
def saved(tmp_path):
    def save(case="llama"):
        sizes = {"vocab_size_per_layer_input": SIZE} if case == "gemma4" else {}
        random_model(case, vocab_size=SIZE, **sizes).save_pretrained(tmp_path)
        return tmp_path

    return save


def split_by(*patterns):
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def byte_level(folder, pre_tokenizer, whole_words=False):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer, alphabet = pre_tokenizer, pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<|pad|>", "<|begin|>", "<|stop|>"], "show_progress": False}
    tokenizer.train_from_iterator(LINES, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, **options))
    tokenizer.add_tokens(["<think>", "<|unmarked|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def assert_same_ids(folder, expected):
    convert(folder, folder / "out.gguf")
    assert Tokenizer(nybble.open(folder / "out.gguf").metadata).encode(TEXT) == expected
    if binaries := os.environ.get("NYBBLE_LLAMA_CPP_BIN"):
        command = [Path(binaries, "llama-tokenize"), "-m", folder / "out.gguf", "-p", TEXT, "--ids", "--no-bos"]
        assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == expected


@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "whole_words"),
    [
        ("gpt-2", pre_tokenizers.ByteLevel(add_prefix_space=False), False),
        ("smollm", pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]), False),
        ("llama-bpe", split_by(_HEAD + r"\p{N}{1,3}" + _TAIL), True),
        ("dbrx", split_by(_HEAD + r"\p{N}{1,3}" + _TAIL), False),
        ("qwen2", split_by(_HEAD + r"\p{N}" + _TAIL), False),
    ],
)
def test_byte_level(saved, name, pre_tokenizer, whole_words):
    original = byte_level(folder := saved(), pre_tokenizer, whole_words)
    assert Checkpoint(folder).metadata["tokenizer.ggml.pre"] == name
    assert_same_ids(folder, original.encode(TEXT).ids)


def test_every_known_pre_tokenizer_is_told_from_the_others(saved):
    folder = saved()
    for splitting in set(SPLITTINGS.values()):
        byte_level(folder, split_by(*splitting.patterns), splitting.whole_words)
        assert SPLITTINGS[Checkpoint(folder).metadata["tokenizer.ggml.pre"]] == splitting


def test_an_unknown_pre_tokenizer_is_refused(saved):
    byte_level(folder := saved(), split_by(r"\s+"))
    with pytest.raises(nybble.UnsupportedError, match="pre-tokenizer"):
        Checkpoint(folder)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(saved, adds_space):
    folder = saved()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    assert_same_ids(folder, sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT))


@pytest.mark.parametrize(("case", "adds_space"), [("llama", True), ("gemma3", False), ("gemma4", False)])
def test_characters_with_byte_fallback(saved, case, adds_space):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")]
    )
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = "\n".join(LINES).split("\n")
    trainer = trainers.BpeTrainer(vocab_size=380, special_tokens=reserved, initial_alphabet=["\n"], show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.save(str((folder := saved(case)) / "tokenizer.json"))
    edit_config(folder, "tokenizer.json", added_tokens=json.loads(tokenizer.to_str())["added_tokens"][:3])
    assert_same_ids(folder, tokenizer.encode(TEXT).ids)


def test_roles_types_and_the_template(saved):
    original = byte_level(folder := saved(), pre_tokenizers.ByteLevel(add_prefix_space=False))
    original.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 1)])
    original.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<|stop|>"}}))
    edit_config(folder, "generation_config.json", eos_token_id=[2, 0], suppress_tokens=[7, SIZE])
    template = "{% for message in messages %}\n{{ message.content }}\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")

    metadata = Checkpoint(folder).metadata
    tokenizer = Tokenizer(metadata)
    assert (len(tokenizer), tokenizer.adds_bos, tokenizer.bos_id, tokenizer.stop_ids) == (SIZE, True, 1, {0, 2})
    assert tokenizer.encode("<think>") == [original.token_to_id("<think>")]
    assert metadata["tokenizer.ggml.suppress_tokens"] == [7]
    assert "<|unmarked|>" in tokenizer.control_tokens
    assert ChatTemplate.from_metadata(tokenizer, metadata).source == template
