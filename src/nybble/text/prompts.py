"""From a prompt, as a caller gives it, to token ids that a model can run."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nybble.errors import InputError
from nybble.text.chat import ChatTemplate, Message
from nybble.text.tokenizer import Tokenizer, shared_length

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Prompts:
    template: ChatTemplate
    context: int
    vocabulary_size: int  # the model's, which may be padded past the tokenizer's

    @property
    def tokenizer(self) -> Tokenizer:
        return self.template.tokenizer

    def conversation(
        self, messages: Sequence[Message], tools: Any = None, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self._fitting(self.template.encode(messages, tools=tools, context=self.context, **variables or {}))

    def encode(self, prompt: Any) -> list[int]:
        tokens = self.ids(prompt, bos=True)
        if not tokens or (isinstance(prompt, str) and not prompt):
            raise InputError("the prompt is empty")
        return self._fitting(tokens)

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self.context:
            raise InputError(f"the prompt has {len(tokens)} tokens, and the context holds {self.context}")
        return tokens

    def ids(self, prompt: Any, bos: bool = False) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, bos=bos and self.tokenizer.adds_bos, context=self.context)
        try:
            if isinstance(prompt, bytes | bytearray):
                raise TypeError
            ids = list(map(operator.index, prompt))
        except TypeError:
            raise InputError(f"a prompt must be text or a list of token ids, not {prompt!r:.40}") from None
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocabulary_size:
                raise InputError(f"token id {token} is outside the vocabulary of {self.vocabulary_size}")
        return ids

    def joined(self, prompt: Prompt, continuation: Prompt) -> tuple[list[int], int]:
        """The tokens of both, and the index of the first one to score."""
        head = self.ids(prompt, bos=True)
        if isinstance(prompt, str) and isinstance(continuation, str):
            tokens = self.ids(prompt + continuation, bos=True)  # a token may span the join
        else:
            tokens = head + self.ids(continuation)
        if tokens == head:
            raise InputError("a continuation is empty")
        first = shared_length(head, tokens)
        if first:
            return self._fitting(tokens), first
        # Nothing predicts a first token. Models that have no BOS token see documents start after an EOS token.
        opener = self.tokenizer.eos_id if self.tokenizer.bos_id is None else self.tokenizer.bos_id
        if opener is None:
            raise InputError("this model has no BOS or EOS token to start from, so the prompt cannot be empty")
        return self._fitting([opener, *tokens]), 1
