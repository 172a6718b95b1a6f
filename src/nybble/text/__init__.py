"""Text to token ids and back: the tokenizer, chat templates and incremental decoding."""

from nybble.text.chat import ChatTemplate
from nybble.text.stream import StopStrings, TextStream, unfinished_start
from nybble.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "StopStrings", "TextStream", "Tokenizer", "unfinished_start"]
