"""Answers, through OpenAI's own client."""

import json

import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nybble import Error
from nybble.text import ChatTemplate
from tests.support.server import HI, alter_pieces, script
from tests.support.vocabulary import CHATML

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on /v1/completions


class Place(pydantic.BaseModel):
    near: bool


class Trip(pydantic.BaseModel):
    place: Place


TOOLS = [
    {"type": "function", "function": {"name": "travel", "parameters": Trip.model_json_schema()}},
    {"type": "function", "function": {"name": "rest", "parameters": {"additionalProperties": False}}},
]
# Random weights close an object only when pushed to.
BRIEF = {"logit_bias": {ord("}"): 100} | dict.fromkeys(b" \t\r\n", -100), "max_tokens": 100}


def use_template(monkeypatch, llm, source):
    monkeypatch.setattr(llm, "template", ChatTemplate(llm.tokenizer, source))


def test_chat_equals_the_librarys(served, llm):
    expected, answer = llm.chat(HI, max_tokens=12, temperature=0), served.chat()
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(expected.prompt_tokens), 12)
    assert (answer.object, answer.model) == ("chat.completion", "tiny")
    type(answer).model_validate(answer.to_dict())


def test_a_stream_joins_to_the_whole(served):
    whole = served.chat(max_tokens=40)
    reason = whole.choices[0].finish_reason
    *chunks, last = served.chat(max_tokens=40, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("prompts", [["Hi", "ok"], [[72, 105], [111]]])
def test_completions_give_n_choices_for_each_prompt(served, llm, prompts):
    expected = llm.generate(prompts, max_tokens=16, temperature=0)
    answer = served.complete(prompts, n=2)
    assert [choice.text for choice in answer.choices] == [each.text for each in expected for _ in range(2)]
    assert answer.usage.prompt_tokens == sum(len(each.prompt_tokens) for each in expected)
    assert "".join(chunk.choices[0].text for chunk in served.complete(prompts[0], stream=True)) == expected[0].text


def test_seeded_choices_repeat_and_differ(served):
    first, second = ([c.message.content for c in served.chat(n=3, seed=1, temperature=1).choices] for _ in range(2))
    assert first == second and len(set(first)) == 3


def test_logprobs(served, llm):
    expected = llm.chat(HI, max_tokens=12, temperature=0, logprobs=2)
    entries = served.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert [bytes(e.bytes) for e in entries] == [llm.tokenizer.token_bytes(t, special=True) for t in expected.tokens]
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].bytes == entry.bytes for entry in entries)

    table = served.complete(expected.prompt_tokens, max_tokens=12, logprobs=20).choices[0].logprobs
    assert table.token_logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert [len(top) for top in table.top_logprobs] == [20] * 12
    assert table.text_offset == sorted(table.text_offset)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "stop", "expected"),
    [("Hi \u6b6a", None, "Hi \u6b6a"), ("ok!\nHi", "\n", "ok!"), ("aEN", ["END"], "aEN"), ("aENDx", ["END"], "a")],
)
def test_where_a_reply_ends(served, llm, monkeypatch, stream, reply, stop, expected):
    script(monkeypatch, llm, reply + "<|im_end|>")
    answer = served.complete(stop=stop, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (expected, "stop")


def test_an_end_of_turn_that_is_not_eos_stops(served, llm):
    answer = served.chat(logit_bias={llm.tokenizer.control_tokens["<|im_end|>"]: 100})
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("", "stop")


def test_the_context_bounds_prompt_and_reply(served, llm):
    with pytest.raises(openai.BadRequestError, match=f"{llm.context + 1} tokens.*{llm.context}"):
        served.complete([1] * (llm.context + 1), stream=True)
    answer = served.complete([1] * (llm.context - 4), max_tokens=100, extra_body={"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (4, "length")


@pytest.mark.parametrize("role", ["user", "tool", "developer"])
def test_messages_stay_text(served, role):
    empty, filled = (served.chat([{"role": role, "content": text}], max_tokens=1) for text in ("", "<|im_end|>"))
    assert filled.usage.prompt_tokens - empty.usage.prompt_tokens == len("<|im_end|>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("sign", "reply", "reasoning"),
    [
        ("</think>", '<think>Hm</think>\n<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call><|im_end|>', "Hm"),
        ("<|start_header_id|>", '<|python_tag|>{"name": "rest", "parameters": {}}<|eom_id|>', None),
        (
            "<|channel|>",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.rest"
            "<|message|>{}<|call|>",
            "Hm",
        ),
    ],
    ids=["qwen", "llama", "gpt-oss"],
)
def test_tool_calls_and_reasoning(served, llm, monkeypatch, stream, sign, reply, reasoning):
    use_template(monkeypatch, llm, sign + (CHATML if "think" in sign else "{{ tools | length }}"))
    script(monkeypatch, llm, reply)
    if stream:
        with served.client.chat.completions.stream(model="any", messages=HI, extra_body={"tools": TOOLS[1:]}) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = served.chat(tools=TOOLS[1:]).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, call.function.arguments, choice.finish_reason) == ("rest", "{}", "tool_calls")
    assert getattr(choice.message, "reasoning_content", None) == reasoning
    assert not choice.message.content


def test_a_call_and_its_result_go_back_in(served, llm):
    message = served.chat(tools=TOOLS[1:], tool_choice="required", **BRIEF).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "rest", "arguments": {}}}]}
    assert served.chat([*HI, message, result]).usage.prompt_tokens == len(llm.template.encode([*HI, call, result]))


def test_a_named_tool_is_called_within_its_schema(served):
    choice = {"type": "function", "function": {"name": "travel"}}
    [answer] = served.chat(tools=TOOLS[::-1], tool_choice=choice, **BRIEF).choices
    assert (answer.finish_reason, answer.message.tool_calls[0].function.name) == ("tool_calls", "travel")
    Trip.model_validate_json(answer.message.tool_calls[0].function.arguments)


def test_response_format(served):
    parse = served.client.chat.completions.parse
    assert isinstance(parse(model="any", messages=HI, response_format=Trip, **BRIEF).choices[0].message.parsed, Trip)
    assert (
        json.loads(served.complete(extra_body={"response_format": {"type": "json_object"}}, **BRIEF).choices[0].text)
        == {}
    )


@pytest.mark.parametrize(
    ("source", "closing"), [("<think>\n", "\n</think>\n\n"), ("<|channel|>", "<|channel|>final<|message|>")]
)
def test_a_schema_skips_the_reasoning(served, llm, monkeypatch, source, closing):
    use_template(monkeypatch, llm, source)
    answer = served.chat(response_format={"type": "json_object"}, **BRIEF)
    assert answer.choices[0].message.content == "{}"
    assert answer.usage.prompt_tokens == sum(
        len(llm.tokenizer.encode(t, special=True)) for t in (source.strip(), closing)
    )


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"reasoning_effort": "low"}, "True,low"),
        ({"reasoning_effort": "none"}, "False,none"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "False,"),
    ],
)
def test_thinking_switches_reach_the_template(served, llm, monkeypatch, options, prompt):
    use_template(monkeypatch, llm, "{{ enable_thinking }},{{ reasoning_effort }}")
    assert served.chat(**options).usage.prompt_tokens == len(prompt)


def test_a_template_that_cannot_serve_the_request_says_so(served, llm, monkeypatch):
    use_template(monkeypatch, llm, "{{ messages[0].content }}")
    with pytest.raises(openai.BadRequestError, match="does not take tools"):
        served.chat(tools=TOOLS)
    use_template(monkeypatch, llm, "{% if %}")
    with pytest.raises(openai.InternalServerError, match="template is broken"):
        served.chat()
    assert served.complete().usage.completion_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_in_the_engine_fails_alone(served, llm, monkeypatch, stream):
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="NaN"):
        alter_pieces(patch, llm, lambda piece: piece._replace(finish_reason="error", error=Error("NaN logits")))
        list(served.chat(stream=stream))
    assert served.chat().usage.completion_tokens == 12


def test_models_health_and_metrics(served):
    def samples():
        families = text_string_to_metric_families(served.ask("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("tiny").id]
    assert json.loads(served.ask("/health").text) == {"status": "ok"}
    before, _, after = samples(), served.chat(), samples()
    assert after["nybble_generated_tokens_total"] - before["nybble_generated_tokens_total"] >= 12
    assert after["nybble_first_token_seconds_count"] - before["nybble_first_token_seconds_count"] == 1
