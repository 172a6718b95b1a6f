import json

import pytest

from nybble.server.calls import call_schema
from nybble.server.conventions import find_convention
from nybble.server.reply import ReplyReader
from nybble.text import Tokenizer
from tests.support.vocabulary import vocabulary_metadata

HARMONY_TOKENS = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"]
CONTROL = [*HARMONY_TOKENS, "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call|>"]
WHOLE = Tokenizer(vocabulary_metadata(control=CONTROL))
SPELT = Tokenizer(vocabulary_metadata(control=CONTROL, user_defined=[]))
TOOLS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}, "g": {}}

QWEN = "tools <tool_call> </think>"
LLAMA = "tools <|start_header_id|>"
HARMONY = "tools <|channel|>"
F = '{"name": "f", "arguments": {"s": "é"}}'
CALL_F, CALL_G = ("f", {"s": "é"}), ("g", {})


def read(template, ids, tokenizer=WHOLE, prompt_end="", tools=TOOLS, stop=(), parallel=True):
    reader = ReplyReader(tokenizer, find_convention(template, prompt_end, bool(tools)), tools, stop, parallel)
    for token in tokenizer.encode(ids, special=True) if isinstance(ids, str) else ids:
        reader.push(token)
    reader.finish()
    delta = reader.take()
    return delta.reasoning, delta.content, [(call.name, json.loads(call.arguments)) for call in delta.calls]


@pytest.mark.parametrize("tokenizer", [WHOLE, SPELT], ids=["markers as tokens", "markers spelt out"])
@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (QWEN, " a < b \n", ("", " a < b \n", [])),
        (QWEN, "<think>\nHm.\n\nSo\n</think>\n\nHi", ("Hm.\n\nSo", "Hi", [])),
        (QWEN, "<think>Cut sho", ("Cut sho", "", [])),
        (QWEN, "Use <think> tags", ("", "Use <think> tags", [])),
        (QWEN, "<thi", ("", "<thi", [])),
        (QWEN, f"<think>Hm</think>\nok\n<tool_call>\n{F}\n</tool_call>\n", ("Hm", "ok", [CALL_F])),
        (QWEN, f'<tool_call>{F}</tool_call>\n<tool_call>{{"name": "g"}}</tool_call>', ("", "", [CALL_F, CALL_G])),
        (
            QWEN,
            "<tool_call>\n<function=f>\n<parameter=s>\n12\n\n</parameter>\n<parameter=n>\n12\n</parameter>\n"
            "</function>\n</tool_call>",
            ("", "", [("f", {"s": "12\n", "n": 12})]),
        ),
        (LLAMA, '{"name": "f", "parameters": {"s": "é"}}', ("", "", [CALL_F])),
        (LLAMA, f'<|python_tag|>{F}; {{"name": "g", "parameters": {{}}}}', ("", "", [CALL_F, CALL_G])),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Hi<|return|>",
            ("Hm", "Hi", []),
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            '<|constrain|>json<|message|>{"s": "é"}<|call|>',
            ("Hm", "", [CALL_F]),
        ),
        (HARMONY, " to=functions.g<|channel|>commentary json<|message|>{}<|call|>", ("", "", [CALL_G])),
        (HARMONY, "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant<|channel|>fi", ("", "Wait", [])),
        (
            "tools [TOOL_CALLS] [/THINK]",
            '[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{"s": "é"}[TOOL_CALLS]g[ARGS]{}',
            ("Hm", "", [CALL_F, CALL_G]),
        ),
        ("tools [TOOL_CALLS]", f"[TOOL_CALLS][{F}]", ("", "", [CALL_F])),
        ("tools <|start_of_role|>", f"<|tool_call|>[{F}]", ("", "", [CALL_F])),
        ("tools <|start_of_role|>", f"<tool_call>[{F}]", ("", "", [CALL_F])),
        (
            "tools <|tool_call> <channel|>",
            '<|channel>thought\nHm<channel|><|tool_call>call:f{s:<|"|>a,"b":<|"|>,o:{n:[1,true]}}<tool_call|>',
            ("Hm", "", [("f", {"s": 'a,"b":', "o": {"n": [1, True]}})]),
        ),
        ("plain", "<think>a</think> ", ("", "<think>a</think> ", [])),
    ],
)
def test_conventions(tokenizer, template, reply, expected):
    assert read(template, reply, tokenizer) == expected


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (QWEN, '<tool_call>{"name": "f", "argu'),
        (QWEN, '<tool_call>{"name": "other"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
        (QWEN, "<tool_call><function=f><parameter=s>a</function></tool_call>"),
        (QWEN, "<tool_call>" + "[" * 5000),
        (LLAMA, '{"name": "f", "age": 3}'),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_not_a_call_stays_text(template, reply):
    assert read(template, reply) == ("", reply, [])


def test_without_tools_a_call_is_text():
    assert read(QWEN, f"<tool_call>{F}</tool_call>", tools={}) == ("", f"<tool_call>{F}</tool_call>", [])


def test_the_prompt_may_open_the_reasoning():
    assert read(QWEN, "Hm\n</think>\n\nHi", prompt_end="assistant\n<think>\n") == ("Hm", "Hi", [])


def test_the_name_of_a_control_token_is_text():
    ids = WHOLE.encode("<|channel|>final<|message|>", special=True) + WHOLE.encode("a<|end|>b")
    assert read(HARMONY, ids) == ("", "a<|end|>b", [])


def test_stop_strings_spare_the_reasoning():
    assert read(QWEN, "<think>a. b</think>c. d", stop=["."]) == ("a. b", "c", [])


def test_one_call_unless_parallel():
    assert read(QWEN, f"<tool_call>{F}</tool_call>" * 2, parallel=False) == ("", "", [CALL_F])


def test_text_is_passed_on_at_once():
    reader = ReplyReader(WHOLE, find_convention(QWEN, "", True), TOOLS, ())
    seen = []
    for token in WHOLE.encode("<think>a</think>b<c"):
        reader.push(token)
        delta = reader.take()
        seen.append(delta.reasoning + delta.content)
    assert seen == ["", "a", "", "b", "", "<c"]


def test_a_call_schema_keeps_references_working():
    schema = call_schema({"g": {}, "f": {"$defs": {"a": {"const": 1}}, "properties": {"x": {"$ref": "#/$defs/a"}}}})
    target = schema
    for step in schema["anyOf"][1]["properties"]["arguments"]["properties"]["x"]["$ref"].split("/")[1:]:
        target = target[int(step) if step.isdigit() else step]
    assert target == {"const": 1}
