"""Keeps slow and idle connections from using up the server's descriptors."""

import asyncio
import contextlib
import logging
import math
import resource
import socket
import ssl
import time
from functools import partial
from typing import Any

from sanic.http.constants import Stage
from sanic.server.protocols.http_protocol import HttpProtocol

from hearthd import limits

log = logging.getLogger("hearthd.requests")

_WANTED_DESCRIPTORS = 16384
_WARN_SECONDS = 60


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # A sandbox may forbid it.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Connections:
    """The open connections, which the app keeps as `ctx.connections`."""

    def __init__(self) -> None:
        # The other half is for the database, the models' processes, and a burst that is accepted at once.
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._warned_at = -math.inf
        self.closing = False  # The server is stopping.
        self.open: dict[Any, None] = {}  # Ordered sets, the oldest first.
        self.strangers: dict[Any, None] = {}  # Those that have not shown a key.

    def add(self, connection: "Protocol") -> None:
        if 0 < self._most <= len(self.open):
            idle = (other for other in self.open if other.is_idle)
            victim = next(iter(self.strangers), None) or next(idle, connection)
            self.remove(victim)
            victim.abort()
            if time.monotonic() > self._warned_at + _WARN_SECONDS:
                self._warned_at = time.monotonic()
                log.warning(
                    "%d connections are open, so idle ones are closed. `ulimit -Hn` sets the limit.",
                    self._most,
                )
            if victim is connection:
                return
        self.open[connection] = None
        self.strangers[connection] = None

    def remove(self, connection: "Protocol") -> None:
        self.open.pop(connection, None)
        self.strangers.pop(connection, None)


class Protocol(HttpProtocol):
    __slots__ = ("_stalled",)

    @property
    def is_idle(self) -> bool:
        http = getattr(self, "_http", None)  # Unset at first.
        return http is None or getattr(http, "stage", Stage.IDLE) is Stage.IDLE

    def connection_made(self, transport: Any) -> None:
        self._stalled: asyncio.TimerHandle | None = None
        super().connection_made(transport)  # type: ignore[no-untyped-call]
        self.app.ctx.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.app.ctx.connections.remove(self)
        if self._stalled:
            self._stalled.cancel()
        super().connection_lost(exc)  # type: ignore[no-untyped-call]

    def pause_writing(self) -> None:
        """The client has stopped reading, whether a stream, a large reply or many small ones."""
        super().pause_writing()  # type: ignore[no-untyped-call]
        self._drop_if_stalled(math.inf)

    def resume_writing(self) -> None:
        if self._stalled:
            self._stalled.cancel()
        super().resume_writing()  # type: ignore[no-untyped-call]

    def data_received(self, data: bytes) -> None:
        """Sanic's timeouts restart with every byte, so a trickle of headers could go on for ever."""
        http = getattr(self, "_http", None)
        timeout_start = getattr(self, "_time", 0.0)
        unwanted_body = http is not None and http.stage is Stage.IDLE and getattr(http, "request_body", None)
        trickling = unwanted_body or (http is not None and http.stage is Stage.REQUEST)
        super().data_received(data)
        if trickling:
            self._time = timeout_start

    def _drop_if_stalled(self, unsent_before: float) -> None:
        """Drops the connection unless the client has read something since the last check."""
        transport: Any = self.transport
        unsent = transport.get_write_buffer_size() if transport else math.inf
        if unsent < unsent_before:
            self._stalled = self.loop.call_later(limits.SEND_SECONDS, self._drop_if_stalled, unsent)
        else:
            self.abort()  # type: ignore[no-untyped-call]


class SecondPort:
    """Serves the same app on another socket, with TLS. Sanic's own way would share no graceful stop."""

    def __init__(self, app: Any, sock: socket.socket, tls: ssl.SSLContext) -> None:
        self._app = app
        self._socket = sock
        self._tls = tls
        self._server: asyncio.Server | None = None
        self._open: set[Protocol] = set()

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        protocol = partial(Protocol, loop=loop, app=self._app, connections=self._open)
        self._server = await loop.create_server(protocol, sock=self._socket, ssl=self._tls)

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        deadline = time.monotonic() + self._app.config.GRACEFUL_SHUTDOWN_TIMEOUT
        while time.monotonic() < deadline:
            if all(connection.is_idle for connection in self._open):
                break
            await asyncio.sleep(0.05)
        for connection in list(self._open):
            connection.close()
