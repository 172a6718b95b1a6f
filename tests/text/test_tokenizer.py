import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble import FormatError, InputError, UnsupportedError
from nybble.text import Tokenizer
from nybble.text.schemes import build_scheme
from nybble.text.splitting import SPLITTINGS
from nybble.text.vocabulary import Vocabulary
from tests.support.vocabulary import sentencepiece_metadata, vocabulary_metadata

KEY = "tokenizer.ggml."


def pieces(tokenizer, text, **options):
    return [tokenizer.token_bytes(token, special=True).decode() for token in tokenizer.encode(text, **options)]


def gemma4_metadata():
    metadata = sentencepiece_metadata(
        words=["Hi", " a", "\n\n", "i\n"], control=["<turn|>"], user_defined=["<|channel>"]
    )
    return metadata | {
        KEY + "model": "gemma4",
        KEY + "merges": ["i \n", "H i", "▁ a", "\n \n"],
        KEY + "bos_token_id": 1,
        KEY + "add_bos_token": False,
    }


SCHEMES = {
    "byte level": Tokenizer(vocabulary_metadata()),
    "sentencepiece": Tokenizer(sentencepiece_metadata()),
    "gemma4": Tokenizer(gemma4_metadata()),
}


@pytest.mark.parametrize("tokenizer", SCHEMES.values(), ids=SCHEMES)
def test_a_tensor_of_ids_decodes_as_a_list_does(tokenizer):
    text = f"Hi{min(tokenizer.control_tokens)}Hi a"
    ids = tokenizer.encode(text, special=True)
    assert tokenizer.decode(torch.tensor(ids), special=True) == tokenizer.decode(ids, special=True) == text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["3333", "+", "777", " I", "'", "M", " ", " a"]),
        ("default", ["333", "3", "+", "777", " I", "'", "M"]),
        ("llama-bpe", ["333", "3", "+", "777", " I", "'M", ".\n\n", "(a"]),
        ("smollm", ["a", " ", "3", "3", " b"]),
        ("qwen2", ["3", "3", " e", "\u0301a"]),
        ("qwen35", ["3", "3", " e\u0301a"]),
        ("gpt-4o", ["camel", "Case's", " ", "123", "4", " мир", "Мир", " दुनिया", ";\n/"]),
        ("tekken", ["camel", "Case", "'s", " ", "1", "2"]),
        ("deepseek-v3", ["123", "4", "你好", "abc", ".py", " +=\n"]),
        ("deepseek-coder", ["ab", " (", "1", "2", "\n", "\n", " c"]),
        ("deepseek-llm", ["ab", " (", "1234", "你好", " мир", "  "]),
    ],
)
def test_each_family_cuts_its_own_words(pre, words):
    text = "".join(words)
    encoder = build_scheme(Vocabulary(vocabulary_metadata(pre=pre))).encoder
    spans = encoder.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in spans] == words


def test_a_missing_pre_tokenizer_is_the_default_chain():
    metadata = vocabulary_metadata(words=["3333"])
    del metadata[KEY + "pre"]
    assert pieces(Tokenizer(metadata), "3333") == ["333", "3"]


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["abc"]), ("qwen2", ["a", "b", "c"])])
def test_llama3_looks_a_word_up_before_merging(pre, expected):
    tokenizer = Tokenizer(vocabulary_metadata(words=["abc"], pre=pre) | {KEY + "merges": []})
    assert pieces(tokenizer, "abc") == expected


def test_sentencepiece_merges_by_score_and_adds_a_space():
    assert pieces(Tokenizer(sentencepiece_metadata(words=["ab", "bc"])), "abc") == [" ", "ab", "c"]
    metadata = sentencepiece_metadata(words=["bc", "ab"]) | {KEY + "add_space_prefix": False}
    assert pieces(Tokenizer(metadata), "abc") == ["a", "bc"]


def test_sentencepiece_grows_the_leftmost_of_equal_scores():
    metadata = sentencepiece_metadata(words=["    "])
    del metadata[KEY + "scores"]
    assert pieces(Tokenizer(metadata), " " * 5) == ["    ", "  "]


def test_gemma4_merges_within_lines_and_always_adds_bos():
    assert pieces(SCHEMES["gemma4"], "Hi\n\n a<|channel>") == ["Hi", "\n\n", " a", "<|channel>"]
    assert SCHEMES["gemma4"].adds_bos


def test_phi3_tokens_swallow_whitespace():
    tokenizer = Tokenizer(sentencepiece_metadata(control=["<|user|>"]) | {"general.architecture": "phi3"})
    assert pieces(tokenizer, "<|user|>\n\n the<s>\n", special=True) == ["<|user|>", " the", "<s>", " ", "\n"]


def test_user_defined_tokens_stay_whole_and_control_tokens_need_asking_for():
    tokenizer = SCHEMES["byte level"]
    assert pieces(tokenizer, "<think><|im_end|>") == ["<think>", *"<|im_end|>"]
    assert pieces(tokenizer, "<think><|im_end|>", special=True) == ["<think>", "<|im_end|>"]


def test_the_longest_added_token_wins():
    tokenizer = Tokenizer(vocabulary_metadata(user_defined=["<a>", "<a>b", "<a>bcd", "<c>"]))
    assert pieces(tokenizer, "<a>bc<a>bcd<a><c>") == ["<a>b", "c", "<a>bcd", "<a>", "<c>"]


def test_merging_never_arrives_at_a_control_token():
    assert pieces(Tokenizer(vocabulary_metadata(control=["END"], words=["END"])), "END") == ["E", "N", "D"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({KEY + "pre": "llama-bpe"}, True),
        ({KEY + "pre": "qwen2"}, False),
        ({KEY + "pre": "llama-bpe", KEY + "add_bos_token": False}, False),
        ({KEY + "add_bos_token": True, KEY + "bos_token_id": 2**32 - 1}, False),
    ],
)
def test_adds_bos(changes, expected):
    assert Tokenizer(vocabulary_metadata() | changes).adds_bos is expected


def test_bos_is_never_doubled():
    tokenizer = SCHEMES["sentencepiece"]
    assert pieces(tokenizer, "<s>Hi", bos=True, special=True) == pieces(tokenizer, "Hi", bos=True) == ["<s>", " ", "Hi"]


@pytest.mark.parametrize(
    ("control", "user_defined", "stops"),
    [
        (["<eos>", "<|eot_id|>", "<|im_start|>", "<turn|>"], [], {"<eos>", "<|eot_id|>", "<turn|>"}),
        (["<eos>"], ["<|im_end|>", "</s>"], {"<eos>", "<|im_end|>"}),
        (["<eos>", "<|end|>", "</s>"], [], {"<eos>", "<|end|>", "</s>"}),
        (["<|return|>", "<|call|>", "<|end|>"], [], {"<|return|>", "<|call|>"}),
    ],
)
def test_every_end_of_turn_stops(control, user_defined, stops):
    tokenizer = Tokenizer(vocabulary_metadata(control=control, user_defined=user_defined))
    assert {tokenizer.vocabulary.tokens[token] for token in tokenizer.stop_ids} == stops
    assert tokenizer.decode(tokenizer.stop_ids) == ""


def test_text_is_not_normalised():
    assert SCHEMES["byte level"].encode("e\u0301") == [0x65, 0xCC, 0x81]
    assert SCHEMES["byte level"].encode("\u00e9") == [0xC3, 0xA9]


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.sampled_from([" ", "<think>", "<s>"])),
    st.booleans(),
)
def test_round_trip(scheme, parts, special):
    tokenizer, text = SCHEMES[scheme], "".join(parts)
    assert tokenizer.decode(tokenizer.encode(text, special=special), special=special) == text


@pytest.mark.parametrize("pre", [*{splitting: name for name, splitting in SPLITTINGS.items()}.values(), None])
def test_long_runs_take_linear_time(pre):
    tokenizer = Tokenizer(vocabulary_metadata(pre=pre)) if pre else SCHEMES["sentencepiece"]
    started = time.process_time()
    for text in ("A" * 200_000, " " * 200_000 + "1"):
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert time.process_time() - started < 10  # quadratic work takes minutes


@pytest.mark.parametrize("metadata", [{}, {KEY + "model": "none"}, {KEY + "model": "no_vocab"}])
def test_no_vocabulary(metadata):
    tokenizer = Tokenizer(metadata)
    assert not tokenizer.has_vocabulary and not tokenizer.adds_bos and not tokenizer.stop_ids
    assert tokenizer.decode([1, 2]) == ""
    with pytest.raises(InputError, match="no vocabulary"):
        tokenizer.encode("Hi")


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ("pre", "new-one", UnsupportedError, "'new-one'"),
        ("model", "bert", UnsupportedError, "'bert'"),
        ("tokens", [1, 2], FormatError, "tokens"),
        ("token_type", [1], FormatError, "1 entries for 285 tokens"),
        ("merges", None, FormatError, "merges"),
        ("merges", ["ab"], FormatError, "merges"),
        ("merges", ["a z"], FormatError, "merges"),
        ("merges", ["a no-such-token-as-this-one"], FormatError, "merges"),
        ("bos_token_id", "1", FormatError, "bos_token_id"),
    ],
)
def test_bad_metadata_is_named(key, value, error, message):
    with pytest.raises(error, match=message):
        Tokenizer(vocabulary_metadata() | {KEY + key: value})


def test_text_far_beyond_the_context_is_refused_early():
    tokenizer = Tokenizer(vocabulary_metadata(user_defined=["a" * 100]))
    with pytest.raises(InputError, match=r"10000000 characters.* 100000 tokens.* 4096"):
        tokenizer.encode("b" * 10_000_000, context=4096)
    assert len(tokenizer.encode("a" * 409_600, context=4096)) == 4096


def test_bad_arguments():
    tokenizer = SCHEMES["byte level"]
    with pytest.raises(InputError, match=r"U\+D83D"):
        tokenizer.encode("a\ud83d")
    with pytest.raises(InputError, match="bytes"):
        tokenizer.encode(b"Hi")
    with pytest.raises(InputError, match="-1"):
        tokenizer.decode([-1])
