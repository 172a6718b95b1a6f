"""Reads a tool call as each model family writes it. A reader raises `ValueError` for text that is not a call."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Tools = Mapping[str, Mapping[str, Any]]  # each function's name, and the JSON schema of its arguments


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


def read_json(body: str, tools: Tools) -> list[ToolCall]:
    """`{"name": ..., "arguments": {...}}`, or several: in a list, or one after another."""
    calls = []
    rest = body.strip()
    while rest:
        value, end = json.JSONDecoder().raw_decode(rest)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict) or not item.keys() <= {"name", "arguments", "parameters", "type", "id"}:
                raise ValueError("not a call")
            calls.append(_call(item.get("name"), item.get("arguments", item.get("parameters", {})), tools))
        rest = rest[end:].lstrip("; \n")
    return calls


def read_qwen(body: str, tools: Tools) -> list[ToolCall]:
    """JSON, or since Qwen3-Coder `<function=name><parameter=key>value</parameter></function>`."""
    function = re.fullmatch(r"<function=([^>]+)>(.*)</function>", body.strip(), re.DOTALL)
    if not function:
        return read_json(body, tools)
    name, inside = function.groups()
    properties = tools.get(name, {}).get("properties")
    *parameters, rest = inside.split("</parameter>")
    if rest.strip():
        raise ValueError("a parameter is not closed")
    arguments = {}
    for parameter in parameters:
        key, text = _parts(r"<parameter=([^>]+)>\n?(.*)", parameter.lstrip())
        schema = properties.get(key) if isinstance(properties, dict) else None
        arguments[key] = _typed(text.removesuffix("\n"), schema)
    return [_call(name, arguments, tools)]


def read_mistral(body: str, tools: Tools) -> list[ToolCall]:
    """`name[ARGS]{...}`, or in older models a JSON list."""
    if body.lstrip().startswith("["):
        return read_json(body, tools)
    name, arguments = _parts(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", body.strip())
    return [_call(name, json.loads(arguments), tools)]


def read_gemma(body: str, tools: Tools) -> list[ToolCall]:
    """`call:name{key:<|"|>text<|"|>}`: JSON with bare keys and a token for the quotation mark."""
    name, inside = _parts(r"call:([\w.-]+)(\{.*)", body.strip())
    pieces = inside.split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = [re.sub(r'(?<=[{,])\s*+([^{}\[\]:,"]++):', r'"\1":', piece) for piece in pieces[::2]]
    return [_call(name, json.loads("".join(pieces)), tools)]


def read_harmony(body: str, tools: Tools) -> list[ToolCall]:
    """gpt-oss: a header that holds `to=functions.name`, then the arguments."""
    header, _, arguments = body.partition("<|message|>")
    [name] = _parts(r".*?to=functions\.([\w.-]+).*", header)
    return [_call(name, json.loads(arguments), tools)]


def call_schema(tools: Tools, otherwise: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A schema for what `read_json` reads: one call to any of `tools`, or else a value that fits `otherwise`."""
    options = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "arguments": _moved({"type": "object", **schema}, f"#/anyOf/{index}/properties/arguments"),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(tools.items())
    ]
    return {"anyOf": options if otherwise is None else [*options, _moved(otherwise, f"#/anyOf/{len(options)}")]}


def _moved(schema: Any, root: str) -> Any:
    """The schema, with references to its own parts pointing to where it now lies."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


def _parts(pattern: str, text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(pattern, text, re.DOTALL)):
        raise ValueError("not a call")
    return found.groups()


def _call(name: object, arguments: object, tools: Tools) -> ToolCall:
    if not isinstance(name, str) or name not in tools or not isinstance(arguments, dict):
        raise ValueError("not a call to a tool on offer")
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _typed(text: str, schema: object) -> Any:
    """Qwen's XML does not quote strings, so only the schema tells 12 from "12"."""
    types = _types(schema)
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _types(schema: object) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    declared, options = schema.get("type"), schema.get("anyOf")
    if isinstance(options, list):
        return [kind for option in options for kind in _types(option)]
    return declared if isinstance(declared, list) else [declared]
