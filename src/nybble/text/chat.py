"""Chat templates: a conversation to token ids.

Only the template may write control tokens. So those in its own strings are marked before it runs, and whatever else
looks like one in the result is text, however the template has cut or joined the messages.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from nybble.errors import FormatError, InputError
from nybble.text import sandbox
from nybble.text.tokenizer import Tokenizer, check_text

Message = Mapping[str, Any]

# The marks are lone surrogates, which valid text cannot hold.
_TOKEN_MARK = "\udc00"
_ROLE_MARK = "\udc01"
_UNMARK = dict.fromkeys(map(ord, _TOKEN_MARK + _ROLE_MARK))
# Some templates assemble these, as in '<|' + role + '|>'.
_ROLE_TOKEN = re.compile(r"(\W+)(?:system|developer|user|assistant|tool|observation)\W+", re.IGNORECASE)
_TOKEN_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """A Jinja chat template, rendered as `transformers` renders it. It is compiled on first use.

    `tool_source` takes the place of `source` in conversations with tools.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None, tool_source: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.tool_source = tool_source or source

    @classmethod
    def from_metadata(cls, tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> Self:
        """The file's own template. If it has none, using the result raises an error that says so."""
        key = "tokenizer.chat_template"
        return cls(tokenizer, metadata.get(key), metadata.get(f"{key}.tool_use"))

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        context: int | None = None,
        **variables: Any,
    ) -> list[int]:
        """The prompt's token ids. `variables` go to the template: `enable_thinking=False`, for one.

        `context` is as in `Tokenizer.encode`.
        """
        marked = self._render(messages, tools, add_generation_prompt, variables)
        return self.tokenizer.encode_parts(list(self._parts(marked)), self.tokenizer.adds_bos, context)

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The prompt as text, for reading. It no longer tells control tokens from their names."""
        return self._render(messages, tools, add_generation_prompt, variables).translate(_UNMARK)

    def _render(self, messages: Sequence[Message], tools: object, generation: bool, variables: dict[str, Any]) -> str:
        source = self.tool_source if tools else self.source
        if source is None:
            raise InputError("this model has no chat template: supply one, or use raw completion")
        if not isinstance(source, str):
            raise FormatError(f"the chat template is a {type(source).__name__}, not text")
        given = {"documents": None, **variables, "messages": _checked(messages), "tools": tools}
        try:
            serialised = json.dumps(given, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"a conversation must be plain JSON data: {error}") from error
        check_text(serialised)
        given = self._token_variables | given | {"add_generation_prompt": generation}
        return sandbox.render(source.removeprefix("\ufeff"), self._marks, given, len(serialised))

    def _parts(self, marked: str) -> Iterator[str | int]:
        for index, piece in enumerate(self._marked_token.split(marked)):
            text = piece.translate(_UNMARK)
            check_text(text)
            yield self.tokenizer.control_tokens[text] if index % 2 else text

    @cached_property
    def _role_heads(self) -> dict[str, str]:
        """Each role token, and the punctuation that it starts with."""
        return {name: found[1] for name in self.tokenizer.control_tokens if (found := _ROLE_TOKEN.fullmatch(name))}

    @cached_property
    def _marks(self) -> list[tuple[str, str]]:
        heads = sorted(set(self._role_heads.values()))
        return [(self.tokenizer.control_pattern, _TOKEN_MARK)] + [(rf"{re.escape(h)}\Z", _ROLE_MARK) for h in heads]

    @cached_property
    def _marked_token(self) -> re.Pattern[str]:
        roles = [_ROLE_MARK + re.escape(name) for name in self._role_heads]
        return re.compile(f"({'|'.join([_TOKEN_MARK + self.tokenizer.control_pattern, *roles])})")

    @cached_property
    def _token_variables(self) -> dict[str, Any]:
        vocabulary = self.tokenizer.vocabulary
        ids = {variable: vocabulary.role_id(role) for variable, role in _TOKEN_VARIABLES.items()}
        return {variable: _TOKEN_MARK + vocabulary.tokens[id_] for variable, id_ in ids.items() if id_ is not None}


def _checked(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("messages must be a list of one message or more")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"message {index} must be a dictionary with a role")
        if message.get("content") is None and message["role"] != "assistant":
            raise InputError(f"message {index} has no content")
        # Templates differ in what they call an earlier turn's reasoning.
        reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key) is not None), None)
        aliases = {} if reasoning is None else {"thinking": reasoning, "reasoning_content": reasoning}
        content = {"content": _joined(message["content"])} if isinstance(message.get("content"), list) else {}
        checked.append({**message, **aliases, **content})
    return checked


def _joined(parts: list[Any]) -> str:
    """Most templates take only a string, and would print a list as Python code."""
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise InputError(f"a message's parts must be {{'type': 'text', 'text': ...}}, not {kind!r}")
    return "".join(part["text"] for part in parts)
