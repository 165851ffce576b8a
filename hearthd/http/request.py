"""A request, as the plumbing knows it. api/context.py adds who is calling."""

import re
import secrets
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

import sanic
from sanic.http import Http

from hearthd.errors import HearthError

A = TypeVar("A", bound=sanic.Sanic[Any, Any])


@dataclass
class RequestContext(SimpleNamespace):
    id: str = field(default_factory=lambda: "req_" + secrets.token_hex(8))
    started: float = field(default_factory=time.monotonic)
    key_name: str | None = None  # None on public routes.
    status: int | None = None  # None until the reply has begun.
    error: HearthError | None = None  # What it was refused with.
    headers: dict[str, str] = field(default_factory=dict)  # To add to the reply.
    has_work: bool = False  # If so, its log line is written when that work ends, and not with its reply.


class BaseRequest(sanic.Request[A, RequestContext]):
    @staticmethod
    def make_context() -> Any:
        return RequestContext()

    @property
    def path(self) -> str:
        """Forgives the slashes and the extra /v1 that come of joining a base URL to a route."""
        path = re.sub("/{2,}", "/", super().path).rstrip("/") or "/"
        return re.sub("^(/v1)+(?=/v1/|/api/)", "", path)

    async def drained(self) -> None:
        """Waits while the reply so far fills the server's own buffer."""
        protocol: Any = self.protocol
        if protocol.transport and not protocol.transport.is_closing():
            await protocol.send(b"")

    def close_afterwards(self) -> None:
        if isinstance(self.stream, Http):
            self.stream.keep_alive = False


Request = BaseRequest[Any]
