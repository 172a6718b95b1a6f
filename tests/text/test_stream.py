import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nybble import InputError
from nybble.text import StopStrings, TextStream, Tokenizer
from tests.support.vocabulary import sentencepiece_metadata, vocabulary_metadata

TOKENIZER = Tokenizer(vocabulary_metadata())


def streamed(stream, pieces):
    return [*map(stream.push, pieces), stream.flush()]


def test_a_character_waits_for_all_its_bytes():
    assert streamed(TextStream(TOKENIZER), [0xE6, 0xAD, 0xAA]) == ["", "", "\u6b6a", ""]


def test_a_cut_character_is_one_replacement():
    assert "".join(streamed(TextStream(TOKENIZER), [0xE6, 0xAD])) == TOKENIZER.decode([0xE6, 0xAD]) == "\ufffd"


def test_a_continuation_keeps_its_leading_space():
    tokenizer = Tokenizer(sentencepiece_metadata())
    assert streamed(TextStream(tokenizer), tokenizer.encode("the", bos=True)) == ["", " the", ""]


def test_a_stop_string_spans_tokens():
    stream = TextStream(TOKENIZER, stop="é!")
    assert "".join(streamed(stream, TOKENIZER.encode("okéé!Hi"))) == "oké"
    assert stream.stopped


@pytest.mark.parametrize(
    ("pieces", "stop", "expected", "stopped"),
    [
        (["ok", "!\n"], "\n", ["ok", "!", ""], True),
        (["a", "EN"], "END", ["a", "", "EN"], False),
        (["a", "EN", "Dx", "y"], "END", ["a", "", "", "", ""], True),
        (["aa", "a", "b"], "aab", ["", "a", "", ""], True),
        (["E", "x"], "END", ["", "Ex", ""], False),
    ],
)
def test_stop_strings(pieces, stop, expected, stopped):
    stops = StopStrings(stop)
    assert streamed(stops, pieces) == expected
    assert stops.stopped is stopped


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_the_cutting_does_not_matter(pieces, stops):
    text = "".join(streamed(StopStrings(stops), pieces))
    assert text == "".join(streamed(StopStrings(stops), ["".join(pieces)]))
    assert "".join(pieces).startswith(text) and not any(stop in text for stop in stops)


def test_an_empty_stop_string_is_refused():
    with pytest.raises(InputError, match="stop string"):
        TextStream(TOKENIZER, stop=[""])
