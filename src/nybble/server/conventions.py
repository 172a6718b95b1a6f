"""How a model sets its reasoning and its tool calls apart from its answer, as told by its chat template."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from nybble.server import calls
from nybble.server.calls import ToolCall, Tools


class Section(Enum):
    OPENING = auto()  # nothing but whitespace yet
    ANSWER = auto()
    REASONING = auto()
    CALL = auto()
    HEADER = auto()  # gpt-oss: says which section comes next


@dataclass(frozen=True)
class Convention:
    exits: dict[Section, dict[str, Section]] = field(default_factory=dict)  # the markers that end each section
    first: Section = Section.ANSWER
    read_calls: Callable[[str, Tools], list[ToolCall]] | None = None
    bare_calls: bool = False  # a reply that opens with "{" may be a call
    skip_to_answer: str = ""  # ends the prompt, where the model must answer at once


PLAIN = Convention()
JSON_CALLS = Convention(first=Section.OPENING, read_calls=calls.read_json, bare_calls=True)
_HARMONY = Convention(
    exits={
        Section.HEADER: {"<|message|>": Section.ANSWER},
        **{section: {"<|end|>": Section.HEADER} for section in (Section.ANSWER, Section.REASONING, Section.CALL)},
    },
    first=Section.HEADER,
    read_calls=calls.read_harmony,
    skip_to_answer="<|channel|>final<|message|>",
)

# The markers that open and close reasoning.
_REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))

# A sign in the template; the markers that open and close a call; the reader of what lies between.
_LLAMA_SIGN = "<|start_header_id|>"
_CALLS = (
    ("<tool_call>", ["<tool_call>"], "</tool_call>", calls.read_qwen),
    ("<|tool_call>", ["<|tool_call>"], "<tool_call|>", calls.read_gemma),
    ("[TOOL_CALLS]", ["[TOOL_CALLS]"], None, calls.read_mistral),
    ("<|start_of_role|>", ["<|tool_call|>", "<tool_call>"], None, calls.read_json),  # Granite 3 writes either
    (_LLAMA_SIGN, ["<|python_tag|>"], None, calls.read_json),
)


def find_convention(template: str, prompt_end: str, with_tools: bool) -> Convention:
    """`prompt_end` is the text of the prompt's last tokens: some templates open the reasoning for the model."""
    if "<|channel|>" in template:
        return _HARMONY
    exits: dict[Section, dict[str, Section]] = {section: {} for section in Section}
    first, skip, reader, bare = Section.OPENING, "", None, False
    for start, end in _REASONING:
        if end in template or start in template:
            exits[Section.OPENING][start] = Section.REASONING
            exits[Section.REASONING][end] = Section.OPENING
            if prompt_end.rstrip().endswith(start):
                first, skip = Section.REASONING, f"\n{end}\n\n"
    style = next((style for style in _CALLS if style[0] in template), None)
    if style and with_tools and "tools" in template:
        sign, openers, closer, reader = style
        bare = sign == _LLAMA_SIGN
        exits[Section.ANSWER] = dict.fromkeys(openers, Section.CALL)
        exits[Section.OPENING] |= exits[Section.ANSWER]
        exits[Section.CALL] = {closer: Section.ANSWER} if closer else exits[Section.ANSWER]
    return Convention(exits, first, reader, bare, skip) if any(exits.values()) else PLAIN
