import json
import re
from functools import partial

import pytest

from nybble import InputError, Sampling
from nybble.engine import flight, grammar
from tests.support.engine import load
from tests.support.models import tiny_model
from tests.support.vocabulary import sentencepiece_metadata

SCHEMA = {
    "title": "A thing",
    "type": "object",
    "properties": {"not": {"enum": ["é", "<|im_end|>"]}, "count": {"$ref": "#/$defs/small"}},
    "required": ["not", "count"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": 3, "maximum": 12}},
}


@pytest.mark.parametrize("schema", [SCHEMA, "\ufeff" + json.dumps(SCHEMA)], ids=["dictionary", "text"])
def test_a_random_model_obeys_a_schema(tiny, schema, queued):
    for result in load(tiny(), queued).generate(["a", "b", "c"], json_schema=schema, temperature=2, seed=1):
        value = json.loads(result.text)
        assert (result.finish_reason, list(value)) == ("stop", ["not", "count"])
        assert value["not"] in ("é", "<|im_end|>")
        assert value["count"] in range(3, 13)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "Hi the [0-9]{2}"},
        {"grammar": 'root ::= "Hi the " [0-9] [0-9]'},
        {"grammar": 'start: "Hi the " /\\d/ "7"'},
    ],
    ids=["regex", "gbnf", "lark"],
)
def test_forced_text_gains_no_space_from_sentencepiece(tmp_path, constraint):
    llm = load(tiny_model(tmp_path / "model.gguf", metadata=sentencepiece_metadata(320)))
    assert re.fullmatch(r"Hi the \d\d", llm.chat([{"role": "user", "content": "Hi"}], seed=0, **constraint).text)


def test_a_large_batch_obeys_as_each_does_alone(tiny):
    llm, prompts = load(tiny(), queued=True), [[token] for token in range(flight._WORTH_THREADS + 3)]
    options = {"regex": "[a-f]{2,6}-[0-9]{1,3}", "temperature": 2, "seed": 1}
    together = [result.text for result in llm.generate(prompts, **options)]
    assert together == [llm.generate(prompt, **options).text for prompt in prompts]
    assert all(re.fullmatch(options["regex"], text) for text in together)


def test_a_grammar_that_fails_on_the_way_ends_alone(tiny, queued, monkeypatch):
    monkeypatch.setattr(flight, "_WORTH_THREADS", 2)
    monkeypatch.setattr(grammar, "LLParserLimits", partial(grammar.LLParserLimits, max_items_in_row=60))
    llm, ambiguous = load(tiny(), queued), 'start: "ab" (word word)+ "!"\nword: "c"+ | word word | word word word'
    sound = llm.submit("a", Sampling(regex="[a-f]{40}"))
    doomed = llm.submit("a", Sampling(grammar=ambiguous, logit_bias={llm.tokenizer.encode("c")[-1]: 100}))
    with pytest.raises(InputError, match="cannot be enforced"):
        doomed.result()
    assert re.fullmatch("[a-f]{40}", sound.result().text)


def test_drafts_obey_the_constraint(tiny, queued):
    llm = load(tiny(), queued)
    assert llm.generate("xyz" * 9, regex="(xyz){5}!(xyz){4}", temperature=0).text == "xyz" * 5 + "!" + "xyz" * 4
    assert 0 < llm.stats().accepted_tokens < llm.stats().drafted_tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"properties": {"a": {"anyOf": [{"minimun": 3}]}}}}, "minimun"),
        ({"json_schema": {"$ref": "#/examples/0", "examples": [{"$ref": "#/examples/0", "maximun": 3}]}}, "maximun"),
        ({"json_schema": {"$ref": "#/nowhere/3"}}, "does not exist"),
        ({"json_schema": {"type": "string", "contentEncoding": "base64"}}, "contentEncoding"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"const": {1, 2}}}, "serializable"),
        ({"json_schema": "{"}, "line 1"),
        ({"json_schema": "[" * 1_000_000}, "nested too deeply"),
        ({"regex": "("}, "unclosed group"),
        ({"grammar": "root ::= missing"}, "missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(tiny, options, cause):
    llm = load(tiny())
    with pytest.raises(InputError, match=cause) as refusal:
        llm.generate("a", **options)
    assert "\n" not in str(refusal.value)
    assert llm.generate("a", regex="ok").text == "ok"
