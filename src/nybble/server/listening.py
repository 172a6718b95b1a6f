"""The socket, and the server's life from start to shutdown."""

import asyncio
import math
import os
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from nybble.errors import ResourceError
from nybble.llm import LLM
from nybble.server.access import Access
from nybble.server.app import create_app
from nybble.server.service import Limits, Service


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes any free one."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise ResourceError(f"cannot listen on {host!r}, port {port}: {reason}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGTERM or SIGINT, or until `should_exit` is set."""

    def __init__(self, llm: LLM, access: Access, limits: Limits, on_ready: Callable[[], None]) -> None:
        self._service, self._on_ready = Service(llm, limits), on_ready
        config = uvicorn.Config(
            create_app(self._service, access),
            log_level="warning",
            lifespan="off",
            http="h11",  # httptools, which uvicorn would prefer, has no limit on the size of headers
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=10,  # outlasts the 5 s that OpenAI's client keeps a connection for
            timeout_graceful_shutdown=math.ceil(limits.shutdown_seconds) + 2,  # for clients that do not read
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again afterwards: stopping is no failure."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._service.end_all)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._service.limits.shutdown_seconds, self._service.end_all)
        await super().shutdown(sockets)
