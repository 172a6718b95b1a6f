"""Checks against llama.cpp and transformers, on public files in folders that the environment names."""

import gzip
import json
import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from nybble import InputError, gguf
from nybble.text import ChatTemplate, Tokenizer
from tests.support.vocabulary import vocabulary_metadata

VOCABULARIES = ["llama-spm", "phi-3", "gpt-2", "llama-bpe", "qwen2", "qwen35", "gemma-4", "refact"]
VOCABULARIES += ["deepseek-coder", "deepseek-llm"]
FRAGMENTS = [
    *[
        "Hello",
        " world",
        "I'm",
        "WE'LL",
        " naïve",
        "e\u0301",
        " Việt",
        "привет",
        "你好，世界。",
        "こんにちは",
        "한국어 ",
    ],
    *["नमस्ते", "สวัสดี", "مرحبا ", "აბგ", "👩\u200d👧", "𝒜", "1", "4567", "٣٤", "½", "\x01", "\ufeff", "▁"],
    *["\n", "\r\n", "\t", " ", "\u00a0", "\u3000", "\u0085", " " * 17, " " * 300, "\n" * 40],
    *["def f(x):", "x**2", '{"a": [1]}', "//", "=>", "$`^~", "camelCase", "<b>", "<s>", "<|im_end|>", "<|channel>"],
]
WEATHER = {"name": "weather", "description": "Météo <now>"}
WEATHER["parameters"] = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TALK = [{"role": role, "content": " Hi é "} for role in ("system", "user", "assistant", "user")]
TOOL_TURNS = [
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "3 C"},
]
CONVERSATIONS = [
    (TALK[1:], {}),
    (TALK, {"enable_thinking": False}),
    (TALK + TOOL_TURNS, {"tools": [{"type": "function", "function": WEATHER}]}),
]


def folder(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def check_cases(tokenizer, stem):
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{stem}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [[int(token) for token in line.split()] for line in Path(f"{stem}.out").read_text().splitlines()]
    assert [tokenizer.encode(text) for text in texts] == expected
    assert [tokenizer.decode(ids) for ids in expected] == texts


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "deepseek-coder"])
def test_packed_cases(name, tmp_path):
    stem = folder("NYBBLE_TOKENIZER_CASES") / name
    (tmp_path / "vocabulary.gguf").write_bytes(gzip.decompress(Path(f"{stem}.gguf.gz").read_bytes()))
    check_cases(Tokenizer(gguf.open(tmp_path / "vocabulary.gguf").metadata), stem)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_equal_llama_cpps(name):
    path = folder("NYBBLE_LLAMA_CPP_SOURCE") / "models" / f"ggml-vocab-{name}.gguf"
    program = folder("NYBBLE_LLAMA_CPP_BIN") / "llama-tokenize"
    tokenizer = Tokenizer(gguf.open(path).metadata)
    check_cases(tokenizer, path)
    text = "".join(random.Random(0).choices(FRAGMENTS, k=2000)) + "."
    command = [program, "-m", path, "--stdin", "--ids", "--no-escape"]
    expected = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
    assert tokenizer.encode(text, bos=tokenizer.adds_bos, special=True) == expected


def test_templates_render_as_in_transformers():
    paths = sorted((folder("NYBBLE_LLAMA_CPP_SOURCE") / "models" / "templates").glob("*.jinja"))
    from transformers.utils.chat_template_utils import render_jinja_template

    assert paths
    for path in paths:
        source = path.read_text()
        names = re.findall(r"<[|｜][\w▁]+[|｜]>|\[/?[A-Z_]{3,}\]|<\|\w+>|<\w+\|>", source)
        tokenizer = Tokenizer(vocabulary_metadata(control=["<BOS>", "<|user|>", "<|assistant|>", *names]))
        template = ChatTemplate(tokenizer, source)
        for messages, options in CONVERSATIONS:
            variables = {"add_generation_prompt": True, "bos_token": "<BOS>", "eos_token": "<BOS>", **options}
            try:
                [expected], _ = render_jinja_template([messages], chat_template=source, **variables)
            except Exception as error:
                if "'append'" not in str(error):  # transformers forbids what Kimi's templates need
                    with pytest.raises(InputError):
                        template.render(messages, **options)
                continue
            assert template.encode(messages, **options) == tokenizer.encode(expected, special=True), path.name
