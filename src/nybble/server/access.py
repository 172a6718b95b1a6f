"""Who may use the server."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from nybble.server.errors import error_response


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Collection[str] = ()  # web pages that may call; "*" is all
    hosts: Collection[str] = ()  # names that may reach a loopback address, besides localhost

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # A browser sends some cross-origin requests without asking first, so withholding CORS headers is not enough.
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            raise HTTPException(403, f"the origin {origin!r} is not allowed: see --allow-origin")
        # A page can point its own name at 127.0.0.1, and then counts as the same origin.
        host = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").lower()
        if is_loopback(scope["server"][0]) and not _address(host) and host not in ("localhost", *self.hosts):
            raise HTTPException(403, f"the host name {host!r} is not allowed: see --allow-host")
        is_open = scope["path"] == "/health" or scope["method"] == "OPTIONS"
        if self.api_key is not None and not is_open:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                raise HTTPException(401, "the API key is missing or wrong: send 'Authorization: Bearer KEY'")


@dataclass(frozen=True)
class AccessMiddleware:
    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            try:
                self.access.check(scope)
            except HTTPException as refusal:
                app = error_response(refusal)
        await app(scope, receive, send)


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address is not None and address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
