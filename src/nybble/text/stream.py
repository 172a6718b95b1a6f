"""Generated tokens to text, piece by piece."""

import codecs
from collections.abc import Iterable

from nybble.errors import InputError
from nybble.text.tokenizer import Tokenizer


class StopStrings:
    """Passes text on up to the first stop string, holding back whatever may be the start of one."""

    def __init__(self, stop: str | Iterable[str] = ()) -> None:
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stops):
            raise InputError("each stop string must be text of one character or more")
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self._held + text
        # The stop that is complete first wins, so that it does not matter how the text was cut into pieces.
        spans = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if spans:
            self.stopped, self._held = True, ""
            return text[: min(spans)[1]]
        cut = unfinished_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class TextStream:
    """Decodes tokens one at a time. The pieces join to the same text however the tokens cut it."""

    def __init__(self, tokenizer: Tokenizer, stop: str | Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopStrings(stop)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared. Neither it nor anything after it is returned."""
        return self._stops.stopped

    def push(self, token: int) -> str:
        """The text that this token makes certain."""
        return self._stops.push(self._decoder.decode(self._tokenizer.token_bytes(token)))

    def flush(self) -> str:
        """What was held back, once there are no more tokens."""
        return self._stops.push(self._decoder.decode(b"", final=True)) + self._stops.flush()


def unfinished_start(text: str, strings: Iterable[str]) -> int:
    """Where the longest tail of `text` that could grow into one of `strings` starts; `len(text)` if there is none."""
    earliest = len(text)
    for string in strings:
        start = text.find(string[0], max(0, len(text) - len(string) + 1), earliest)
        while start >= 0 and not string.startswith(text[start:]):
            start = text.find(string[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
