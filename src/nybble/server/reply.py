"""Sorts a reply's tokens, as they come, into answer, reasoning and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nybble.server.calls import ToolCall, Tools
from nybble.server.conventions import Convention, Section
from nybble.text import StopStrings, TextStream, Tokenizer, unfinished_start


@dataclass
class Delta:
    """What a reply has gained."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def extend(self, more: "Delta") -> None:
        self.content += more.content
        self.reasoning += more.reasoning
        self.calls += more.calls


class ReplyReader:
    """Whitespace next to a marker is dropped. Stop strings apply to the answer alone.

    Where a marker is a control token, only that token counts, and its name in the text is text.
    """

    def __init__(
        self, tokenizer: Tokenizer, convention: Convention, tools: Tools, stop: Sequence[str], parallel: bool = True
    ) -> None:
        self._tokenizer, self._convention, self._tools, self._parallel = tokenizer, convention, tools, parallel
        self._stream, self._stops = TextStream(tokenizer), StopStrings(stop)
        self._delta = Delta()
        self._pending = ""  # of this section, not yet passed on
        self._opener = ""  # the marker that began this section, if it was text
        self._enter(convention.first)
        self._after_marker = self._section is Section.REASONING
        self.call_count = 0

    @property
    def stopped(self) -> bool:
        """Whether the reply is over, whatever else the model writes."""
        return self._stops.stopped or (self.call_count > 0 and not self._parallel)

    def push(self, token: int) -> None:
        if not self._tokenizer.is_control(token):
            self._read(self._stream.push(token))
        elif (name := self._tokenizer.vocabulary.tokens[token]) in self._exits:
            self._leave(name)
        elif self._section in (Section.CALL, Section.HEADER) and token not in self._tokenizer.stop_ids:
            self._pending += name

    def finish(self) -> None:
        self._read(self._stream.flush())
        if self._section is Section.CALL:
            self._end_call("")
        elif self._section is not Section.HEADER or "<|" not in self._pending:
            self._pass_on(len(self._pending))
        self._delta.content += self._stops.flush()

    def take(self) -> Delta:
        """Everything new since the last time."""
        delta, self._delta = self._delta, Delta()
        return delta

    def _enter(self, section: Section) -> None:
        self._section = section
        self._exits = self._convention.exits.get(section, {})
        self._text_exits = [marker for marker in self._exits if marker not in self._tokenizer.control_tokens]

    def _read(self, text: str) -> None:
        searched = max(0, len(self._pending) - max(map(len, self._text_exits), default=0))
        self._pending += text
        if self._section is Section.OPENING:
            self._open()
        found = [(at, marker) for marker in self._text_exits if (at := self._pending.find(marker, searched)) >= 0]
        if found:
            at, marker = min(found)
            self._pending, rest = self._pending[:at], self._pending[at + len(marker) :]
            self._leave(marker)
            self._read(rest)
        elif self._section in (Section.ANSWER, Section.REASONING):
            certain = self._pending[: unfinished_start(self._pending, self._text_exits)]
            self._pass_on(len(certain.rstrip() if self._exits else certain))

    def _open(self) -> None:
        """Leaves the opening once the text can no longer be one of its markers."""
        text = self._pending.lstrip()
        if text and not any(marker.startswith(text) or text.startswith(marker) for marker in self._text_exits):
            self._opener = ""
            self._enter(Section.CALL if self._convention.bare_calls and text[0] == "{" else Section.ANSWER)

    def _leave(self, marker: str) -> None:
        following = self._exits[marker]
        as_text = marker if marker in self._text_exits else ""
        if self._section is Section.HEADER:
            if "to=" in self._pending:
                self._pending += marker  # the header names the function, so it is part of the call
                self._enter(Section.CALL)
                return
            following = Section.REASONING if "analysis" in self._pending else following
        elif self._section is Section.CALL:
            self._end_call("" if following is Section.CALL else as_text)
        else:
            self._pass_on(len(self._pending.rstrip()))
        self._after_marker = self._section is not Section.HEADER
        self._pending, self._opener = "", as_text
        self._enter(following)

    def _end_call(self, closer: str) -> None:
        """What does not read as a call is answer, so that nothing is lost."""
        read = self._convention.read_calls
        try:
            calls = read(self._pending, self._tools) if read else []
        except (ValueError, RecursionError):
            calls = []
        if not calls:
            self._pending = self._opener + self._pending + closer
            self._pass_on(len(self._pending))
        for call in calls:
            if not self.stopped:
                self._delta.calls.append(call)
                self.call_count += 1

    def _pass_on(self, length: int) -> None:
        text, self._pending = self._pending[:length], self._pending[length:]
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        if self._section is Section.REASONING:
            self._delta.reasoning += text
        elif not self.stopped:
            self._delta.content += self._stops.push(text)
