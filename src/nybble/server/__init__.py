"""The OpenAI protocol over HTTP."""

from nybble.server.access import Access, is_loopback
from nybble.server.listening import Server, listen
from nybble.server.service import Limits

__all__ = ["Access", "Limits", "Server", "is_loopback", "listen"]
