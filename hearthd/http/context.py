"""The objects on `app.ctx` and `request.ctx`."""

from __future__ import annotations

import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, TypeVar

import sanic
from sanic.http import Http

from hearthd.errors import HearthError
from hearthd.models.host import ModelHost
from hearthd.models.supervisor import Tenant
from hearthd.ops.metrics import Metrics
from hearthd.protocol.updates import Usage

T = TypeVar("T")


class AppContext(SimpleNamespace):
    def __init__(self, models: ModelHost, metrics: Metrics) -> None:
        self.models = models
        self.metrics = metrics
        self._states: dict[object, Any] = {}

    def state(self, kind: type[T], owner: str | None = None) -> T:
        """The app's one object of this class, or that owner's, made on first use.

        Routes keep their state here, so that this module need not import them.
        """
        if (kind, owner) not in self._states:
            self._states[kind, owner] = kind()
        found: T = self._states[kind, owner]
        return found


@dataclass(frozen=True)
class Caller:
    name: str  # For logs and usage.
    owner: str  # Whose cache and stored responses these are. Unlike a name, never reused.
    background: bool
    admin: bool
    # Counts a request against the caller's limits, or refuses it. Call the result when the work has ended,
    # with None if it never began.
    admit: Callable[[], Callable[[Usage | None], None]]

    @property
    def tenant(self) -> Tenant:
        return Tenant(self.owner, self.background)

    def require_admin(self) -> None:
        if not self.admin:
            message = (
                "Only an admin may add or remove models. The owner makes such a key with `key add NAME "
                "--admin`, or uses the `model` commands. The ollama command sends no key: it needs "
                "--trust-admin."
            )
            raise HearthError(message, status=403, code="admin_only")


@dataclass
class RequestContext(SimpleNamespace):
    id: str = field(default_factory=lambda: "req_" + secrets.token_hex(8))
    started: float = field(default_factory=time.monotonic)
    caller: Caller | None = None  # None on public routes.
    headers: dict[str, str] = field(default_factory=dict)  # To add to the reply.
    logged: bool = False  # A generation writes its own line, when it ends.


App = sanic.Sanic[sanic.Config, AppContext]


class Request(sanic.Request[App, RequestContext]):
    @staticmethod
    def make_context() -> Any:
        return RequestContext()

    @property
    def path(self) -> str:
        """Forgives the slashes and the extra /v1 that come of joining a base URL to a route."""
        path = re.sub("/{2,}", "/", super().path).rstrip("/") or "/"
        return re.sub("^(/v1)+(?=/v1/|/api/)", "", path)

    def close_afterwards(self) -> None:
        if isinstance(self.stream, Http):
            self.stream.keep_alive = False

    @property
    def caller(self) -> Caller:
        assert self.ctx.caller is not None, "the gate sets this on every route that is not public"
        return self.ctx.caller

    @property
    def models(self) -> ModelHost:
        return self.app.ctx.models
