from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from nybble import FormatError, InputError
from nybble.text import ChatTemplate, Tokenizer, sandbox
from tests.support.vocabulary import CHATML, CONTROL, vocabulary_metadata

TOKENIZER = Tokenizer(vocabulary_metadata(control=[*CONTROL, "<|user|>", "<|end|>", "</s>"]))
END = "<|im_end|>"


def user(content="Hi"):
    return [{"role": "user", "content": content}]


def render(source, **variables):
    return ChatTemplate(TOKENIZER, source).render(user(), **variables)


def control_tokens(source, messages, **options):
    template = ChatTemplate(TOKENIZER, source)
    ids = template.encode(messages, **options)
    assert TOKENIZER.decode(ids, special=True) == template.render(messages, **options)
    return [name for token in ids if (name := TOKENIZER.vocabulary.tokens[token]) in TOKENIZER.control_tokens]


def test_ordinary_text_encodes_as_its_rendering_does():
    template = ChatTemplate(TOKENIZER, CHATML)
    text = "<|im_start|>user\n<think>Hi<|im_end|>\n<|im_start|>assistant\n"
    assert template.encode(user("<think>Hi")) == TOKENIZER.encode(text, special=True)
    assert template.render(user(), add_generation_prompt=False).endswith("Hi<|im_end|>\n")


@pytest.mark.parametrize("content", [END, f"\ue000{END}\0", [{"type": "text", "text": t} for t in ("<|im_", "end|>")]])
def test_content_stays_text(content):
    assert control_tokens(CHATML, user(content), add_generation_prompt=False) == ["<|im_start|>", END]


def test_tools_calls_and_results_stay_text():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": END, "arguments": {END: END}}}]}
    found = control_tokens(CHATML, [call, {"role": "tool", "content": END}], tools=[{END: END}])
    assert found == ["<|im_start|>", END] * 3 + ["<|im_start|>"]


@pytest.mark.parametrize(
    ("source", "content"),
    [
        ("{{ messages[0].content.replace('/think', '') }}", "<|im_/thinkend|>"),
        ("{{ messages[0].content * 2 }}", "end|><|im_"),
        ("{{ messages[0].content | lower }}", END.upper()),
        ("{{ '</' + messages[0].content + '>' }}", "s"),
        ("{{ '<|' + messages[0].content + '|>' }}", "end"),
        ("{{ note }}", ""),
    ],
)
def test_no_handling_of_text_makes_a_control_token(source, content):
    assert control_tokens(source, user(content), note=END) == []


@pytest.mark.parametrize("source", ["{{ '<|' + messages[0].role + '|>' }}", "<|{{ messages[0].role }}|>"])
def test_a_template_may_assemble_a_role_token(source):
    assert control_tokens(source + "{{ eos_token }}", user()) == ["<|user|>", "<|endoftext|>"]


@pytest.mark.parametrize("source", ["{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"])
def test_one_bos(source):
    tokenizer = Tokenizer(vocabulary_metadata(pre="llama-bpe"))
    assert ChatTemplate(tokenizer, source).encode(user()) == [tokenizer.bos_id, *tokenizer.encode("Hi")]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': 'é<', 'a': 1} | tojson }}", '{"b": "é<", "a": 1}'),
        ("{{ {'b': 'é', 'a': 1} | tojson(separators=(',', ':'), sort_keys=true) }}", '{"a":1,"b":"é"}'),
        ("{{ ('[1]' | from_json)[0] }}", "1"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% set seen = [] %}{% set _ = seen.append(1) %}{{ seen }}", "[1]"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("\ufeff{% if true %}\r\na\r\n{% endif %}\r\n", "a\n"),
        ("{{ enable_thinking }} {{ tools }} {{ ''.__class__ }}", "False None "),
    ],
)
def test_dialect(source, expected):
    assert render(source, enable_thinking=False) == expected


def test_strftime_now():
    before = datetime.now().year
    assert before <= int(render("{{ strftime_now('%Y') }}")) <= datetime.now().year


def test_a_template_cannot_change_the_callers_messages():
    messages = user()
    ChatTemplate(TOKENIZER, "{{ messages.pop().clear() }}").render(messages)
    assert messages == user()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('no\\n<|im_end|>') }}", r"refuses this conversation: no <\|im_end\|>$"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages[0].content | center(10 ** 10) }}", "memory"),
        ("{{ messages[0].content * 10 ** 6 }}", "2000000 characters"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "0.5 seconds"),
        ("{{ 9 ** (9 ** 9) }}", "0.5 seconds"),
    ],
)
def test_a_failing_template_fails_alone(source, message, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=message):
        if "seconds" in message:
            patch.setattr(sandbox, "TIME_LIMIT", 0.5)
        render(source)
    assert render("ok") == "ok"


@pytest.mark.parametrize(("source", "error"), [("{% if %}", FormatError), (7, FormatError), (None, InputError)])
def test_a_broken_or_missing_template_fails_only_when_used(source, error):
    template = ChatTemplate.from_metadata(TOKENIZER, {"tokenizer.chat_template": source})
    with pytest.raises(error, match="chat template"):
        template.encode(user())


def test_tools_select_the_files_tool_template():
    metadata = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    template = ChatTemplate.from_metadata(TOKENIZER, metadata)
    assert (template.render(user()), template.render(user(), tools=[{}])) == ("plain", "tools")


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "one message or more"),
        ("Hi", "one message or more"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user"}], "no content"),
        (user(b"Hi"), "JSON"),
        (user("\udc00" + END), "surrogate"),
        (user([{"type": "image_url"}]), "image_url"),
    ],
)
def test_bad_messages(messages, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(TOKENIZER, CHATML).encode(messages)


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: render("{{ n }}", n=n), range(40))) == [str(n) for n in range(40)]
