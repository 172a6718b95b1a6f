"""Guesses a sequence's next tokens from its own past."""

_GRAM = 3
_MOST_MATCH = 24  # that backing off may ask for
_LENGTHS = (15, 7, 3)  # with the last real token, each fills a bucket of the runner's


class Drafter:
    """Follows an earlier passage for as long as the sequence repeats it. The longer it has, the longer the draft.

    A drafter belongs to one request, whose tokens only grow, so an edited conversation never meets a stale map.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._after: dict[tuple[int, ...], int] = {}  # each n-gram, and the position after its latest occurrence
        self._seen = _GRAM - 1
        self._source = 0  # the position that predicts the next token
        self._match = 0  # how many tokens before the source equal the last ones
        self._needed = _GRAM

    def propose(self) -> tuple[int, ...]:
        self._catch_up()
        if self._match < self._needed:
            return ()
        length = next(length for length in _LENGTHS if length <= self._match)
        passage = self._tokens[self._source : self._source + length]
        return tuple((passage * length)[:length])  # a passage that reaches the end is a loop

    def report(self, accepted: int) -> None:
        """Backs off after a draft that did not pay, and recovers after one that did."""
        self._needed = min(self._needed + 3, _MOST_MATCH) if accepted < 2 else max(self._needed - 2, _GRAM)

    def _catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen + 1, len(tokens) + 1):
            gram = tuple(tokens[end - _GRAM : end])
            if self._match and tokens[self._source] == gram[-1]:
                self._source += 1
                self._match += 1
            else:
                self._source = self._after.get(gram, 0)
                self._match = _GRAM if self._source else 0
            self._after[gram] = self._seen = end
