"""The objects on `app.ctx` and `request.ctx`."""

from __future__ import annotations

import re
import secrets
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

import sanic
from sanic.http import Http

from hearthd.errors import HearthError
from hearthd.hosting.host import ModelHost
from hearthd.ops.metrics import Metrics
from hearthd.serving.admission import Admission, Ticket
from hearthd.serving.caller import AllowedModels, Caller
from hearthd.store.database import Database
from hearthd.store.directory import Directory

T = TypeVar("T")


class AppContext(SimpleNamespace):
    def __init__(
        self, models: ModelHost, database: Database, directory: Directory, admission: Admission
    ) -> None:
        self.models = models
        self.metrics = Metrics(models)
        self.database = database
        self.directory = directory
        self.admission = admission
        self.url = ""  # Where others in the house reach the server.
        self._states: dict[tuple[type, str | None], Any] = {}

    def state(self, kind: type[T], owner: str | None = None) -> T:
        """The app's one object of this class, or that owner's, made on first use.

        Routes keep their state here, so that this module need not import them.
        """
        if (kind, owner) not in self._states:
            self._states[kind, owner] = kind()
        found: T = self._states[kind, owner]
        return found

    def states(self, kind: type[T]) -> list[T]:
        return [state for (each, _), state in self._states.items() if each is kind]

    def drop_states(self, owner: str) -> None:
        self._states = {key: state for key, state in self._states.items() if key[1] != owner}


@dataclass
class RequestContext(SimpleNamespace):
    id: str = field(default_factory=lambda: "req_" + secrets.token_hex(8))
    started: float = field(default_factory=time.monotonic)
    caller: Caller | None = None  # None on public routes.
    ticket: Ticket | None = None
    error: HearthError | None = None  # What it was refused with.
    headers: dict[str, str] = field(default_factory=dict)  # To add to the reply.
    logged: bool = False  # A generation writes its own line, when it ends.


class App(sanic.Sanic[sanic.Config, AppContext]):
    async def handle_request(self, request: Any) -> None:
        """No middleware or signal runs when a client leaves, and its ticket must be released then too."""
        try:
            await super().handle_request(request)
            if request.ctx.ticket and request.ctx.ticket.memory:
                await request.drained()
        finally:
            if request.ctx.ticket:
                request.ctx.ticket.release()
            # Sanic keeps the request in a context variable, so it lasts as long as the idle connection does.
            request.body = b""


class Request(sanic.Request[App, RequestContext]):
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

    @property
    def caller(self) -> Caller:
        assert self.ctx.caller is not None, "the gate sets this on every route that is not public"
        return self.ctx.caller

    @property
    def ticket(self) -> Ticket:
        assert self.ctx.ticket is not None, "the gate sets this with the caller"
        return self.ctx.ticket

    @property
    def allowed(self) -> AllowedModels:
        return AllowedModels(self.models, self.caller.person)

    @property
    def models(self) -> ModelHost:
        return self.app.ctx.models
