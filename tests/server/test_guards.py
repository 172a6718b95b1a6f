"""Bad requests, limits and access."""

import codecs
import json
import threading

import openai
import pytest

from nybble.server import Access
from tests.support.server import ENDLESS, HI, serving, slow_down, wait_until

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
SHORT = {"messages": HI, "max_tokens": 1}
FUNCTION = {"type": "function", "function": {"name": "f"}}


def refusal(response):
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status, error["message"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"", "Invalid JSON"),
        (CHAT, b"\xff{}", "Invalid JSON"),
        (CHAT, b"[" * 100_000, "recursion"),
        (CHAT, b'{"messages": [{"role": "user", "content": "\\ud83d"}]}', "Invalid JSON"),
        (CHAT, b"[]", "object"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "root", "content": "Hi"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
            "arguments",
        ),
        (CHAT, SHORT | {"mirostat": 2}, "mirostat: this parameter is not supported"),
        (CHAT, SHORT | {"temperature": -1}, "temperature"),
        (CHAT, SHORT | {"temperature": float("nan")}, "temperature"),
        (CHAT, SHORT | {"n": 10**9}, "limit of 256"),
        (CHAT, SHORT | {"stop": ""}, "stop"),
        (CHAT, SHORT | {"logit_bias": {"9999": 1}}, "9999"),
        (CHAT, SHORT | {"logit_bias": {"1": 101}}, "-100 to 100"),
        (CHAT, dict.fromkeys(map(str, range(1000)), 1), "1000 keys"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 1_000_000}]}, "first 100000"),
        (CHAT, SHORT | {"top_logprobs": 1}, "logprobs=true"),
        (CHAT, SHORT | {"modalities": ["audio"]}, "modalities"),
        (CHAT, SHORT | {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, SHORT | {"chat_template_kwargs": {"messages": []}}, "'messages'"),
        (CHAT, SHORT | {"tool_choice": FUNCTION}, "not among the tools"),
        (CHAT, SHORT | {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        (CHAT, SHORT | {"response_format": {"type": "json_schema"}}, "json_schema"),
        (
            CHAT,
            SHORT | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "schema",
        ),
        (COMPLETE, {"prompt": ""}, "empty"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": ["Hi", [9999]]}, "9999"),
        (COMPLETE, {"prompt": "Hi", "echo": True}, "echo"),
        (COMPLETE, {"prompt": "Hi", "suffix": "ok"}, "suffix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_cause(served, path, body, cause):
    status, message = refusal(served.ask(path, body))
    assert status == 400 and cause in message


def test_nulls_harmless_parameters_and_a_byte_order_mark_pass(served):
    body = json.dumps(SHORT | {"stop": None, "tools": None, "audio": None, "user": "me", "store": False})
    assert served.ask(CHAT, codecs.BOM_UTF8 + body.encode()).status == 200


def test_unknown_routes_take_the_same_shape(served):
    assert [refusal(served.ask(path))[0] for path in ("/docs", CHAT, "/v1/models/other")] == [404, 405, 404]


def test_the_body_limit(llm):
    with serving(llm, body_bytes=1000) as served:
        assert refusal(served.ask(CHAT, b"", {"Content-Length": str(10**12)}))[0] == 413
        assert refusal(served.ask(CHAT, iter([b" " * 600] * 2)))[0] == 413
        assert served.ask(CHAT, json.dumps(SHORT).ljust(1000)).status == 200


def test_the_queue_limit(llm, monkeypatch):
    slow_down(monkeypatch, llm)
    with serving(llm, sequences=2) as served:
        with served.send(CHAT, ENDLESS | {"n": 2}):
            wait_until(lambda: llm.stats().running == 2)
            with pytest.raises(openai.RateLimitError, match="2 sequences") as caught:
                served.chat()
            assert caught.value.response.headers["Retry-After"] == "1"
            assert served.ask("/health").status == 200
        wait_until(lambda: not llm.stats().running)
        for _ in range(3):  # a refused request gives its place back too
            assert served.ask(COMPLETE, {"prompt": ""}).status == 400
        assert len(served.chat(n=2, max_tokens=1).choices) == 2


@pytest.mark.parametrize(
    ("slow", "at_once"),
    [
        ({"response_format": {"type": "json_object"}}, 2),
        ({"tools": [FUNCTION], "tool_choice": "required"}, 2),
        ({"user": "a" * 5000}, 2),
        ({"user": "a" * 200_000}, 1),
    ],
    ids=["schema", "call", "long", "large"],
)
def test_a_request_that_is_slow_to_prepare_holds_up_no_short_one(served, llm, monkeypatch, slow, at_once):
    preparing, may_go_on, encode = [], threading.Event(), llm.template.encode

    def held(*arguments, **options):
        preparing.append(None)
        may_go_on.wait(30)
        return encode(*arguments, **options)

    monkeypatch.setattr(llm.template, "encode", held)
    with served.send(CHAT, SHORT | slow) as first, served.send(CHAT, SHORT | slow) as second:
        wait_until(lambda: len(preparing) >= at_once)
        assert served.ask(COMPLETE, {"prompt": "Hi", "max_tokens": 1}).status == 200
        assert len(preparing) == at_once
        may_go_on.set()
        for connection in (first, second):
            connection.getresponse().read()
    assert len(preparing) == 2


def test_the_api_key(llm):
    with serving(llm, Access(api_key="secret")) as served:
        assert served.chat().choices
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="secre").models.list()
        assert served.ask(CHAT, SHORT, {"Authorization": "Bearer é"}).status == 401
        assert [served.ask(path).status for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com:8080"}, 403),
        ({"Host": "localhost.example.com"}, 403),
        ({"Host": "LOCALHOST:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_web_pages_are_kept_out(served, headers, status):
    response = served.ask(CHAT, SHORT, headers)
    assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, None)


def test_allowed_origins_and_hosts(llm):
    page = "https://example.com"
    with serving(llm, Access("secret", origins=[page], hosts=["llm.example"])) as served:
        asking = {"Origin": page, "Access-Control-Request-Method": "POST"}
        assert served.ask(CHAT, headers=asking, method="OPTIONS").status == 200
        headers = {"Origin": page, "Host": "llm.example", "Authorization": "Bearer secret"}
        response = served.ask(CHAT, SHORT, headers)
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, page)
        assert served.ask(CHAT, SHORT, headers | {"Origin": "https://example.org"}).status == 403
