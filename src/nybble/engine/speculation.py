"""Guesses a sequence's next tokens from its own past."""

_GRAM = 3
# The shortest match for each length of draft. With the last real token, each length fills a bucket of the runner's.
_LENGTHS = {24: 15, 10: 7, 5: 3, 4: 1}
_MOST_MATCH = 24  # that backing off may ask for
_COPYING = 12  # a match this long is taken to be a copy, and its end to be an edit
_REJOINED = 16  # the match that a copy is credited with when it goes on after an edit
_EDIT = 6  # most tokens that an edit removes or adds
_FOLLOWED = 64  # of a prompt's last tokens: enough for the longest match
_MAPPED_AT_ONCE = 4096  # of the others, in about a millisecond, which a GPU's step hides


class Drafter:
    """Follows an earlier passage for as long as the sequence repeats it. The longer it has, the longer the draft.

    A drafter belongs to one request, whose tokens only grow, so an edited conversation never meets a stale map.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._after: dict[tuple[int, ...], int] = {}  # each n-gram, and the position after its latest occurrence
        self._seen = max(len(tokens) - _FOLLOWED, _GRAM - 1)
        self._unmapped = range(self._seen, _GRAM - 1, -1)  # where the prompt's other n-grams end, newest first
        self._source = 0  # the position that predicts the next token
        self._match = 0  # how many tokens before the source equal the last ones
        self._needed = min(_LENGTHS)
        self._left = range(0)  # what followed in a passage whose copy has just broken off
        self._left_at = 0

    def propose(self) -> tuple[int, ...]:
        if self._unmapped:
            self._map_more()
        for end in range(self._seen + 1, len(self._tokens) + 1):
            self._follow(end)
        if self._match < self._needed:
            return ()
        length = next(length for match, length in _LENGTHS.items() if match <= self._match)
        passage = self._tokens[self._source : self._source + length]
        return tuple((passage * length)[:length])  # a passage that reaches the end is a loop

    def report(self, drafted: int, accepted: int) -> None:
        """Backs off after a draft that did not pay, and recovers after one that did."""
        paid = accepted >= min(drafted, 2)
        self._needed = max(self._needed - 2, min(_LENGTHS)) if paid else min(self._needed + 3, _MOST_MATCH)

    def _map_more(self) -> None:
        ends, self._unmapped = self._unmapped[:_MAPPED_AT_ONCE], self._unmapped[_MAPPED_AT_ONCE:]
        columns = (reversed(self._tokens[ends[-1] - back : ends[0] - back + 1]) for back in range(_GRAM, 0, -1))
        for gram, end in zip(zip(*columns, strict=True), ends, strict=True):
            self._after.setdefault(gram, end)

    def _follow(self, end: int) -> None:
        """Takes in the token before `end`."""
        tokens, gram = self._tokens, tuple(self._tokens[end - _GRAM : end])
        if self._match and tokens[self._source] == gram[-1]:
            self._source, self._match = self._source + 1, self._match + 1
        else:
            if self._match >= _COPYING:
                self._left, self._left_at = range(self._source, min(self._source + _EDIT, end - 1)), end
            self._source = self._after.get(gram, 0)
            self._match = _GRAM if self._source else 0
        if end - self._left_at <= _EDIT and (rejoined := [at for at in self._left if tokens[at] == gram[-1]]):
            self._source, self._match, self._left = rejoined[0] + 1, _REJOINED, range(0)
        self._after[gram] = self._seen = end
