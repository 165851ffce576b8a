"""The app and the request, as the routes know them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import sanic

from hearthd.api.sessions import Session
from hearthd.api.stored_responses import ResponseStore
from hearthd.hosting.host import ModelHost
from hearthd.hosting.lifecycle import Lifecycle
from hearthd.http.access_log import log_request
from hearthd.http.connections import Connections
from hearthd.http.request import BaseRequest
from hearthd.http.trust import Trust
from hearthd.markdown.renderer import Renderer
from hearthd.ops.daily_backups import DailyBackups
from hearthd.ops.metrics import Metrics
from hearthd.serving.admission import Admission, Work
from hearthd.serving.caller import AllowedModels, Caller
from hearthd.serving.chats.live import LiveChats
from hearthd.serving.libraries import Libraries
from hearthd.store.database import Database
from hearthd.store.key_cache import KeyCache
from hearthd.store.ledger import Ledger
from hearthd.store.libraries import Library
from settings import Settings

_DRAIN_SECONDS = 10


class AppContext(SimpleNamespace):
    """All that the server holds."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self.database = database
        self.daily_backups = DailyBackups(database, settings.backup_dir) if settings.backup_dir else None
        self.ledger = Ledger(database)
        self.key_cache = KeyCache(database, self.ledger, settings.api_key)
        self.models = ModelHost(settings)
        self.lifecycle = Lifecycle(self.models, database)
        self.metrics = Metrics(self.models)
        self.libraries = Libraries(database, self.models)
        self.lifecycle.on_database_change, self.libraries.on_changed = self.libraries.refresh, self._tell_of
        self.admission = Admission(self.models, self.key_cache, self.ledger, self.metrics, self.libraries)
        self.renderer = Renderer()
        self.connections = Connections()
        self.responses = ResponseStore()
        self.sessions = defaultdict[str, Session](lambda: Session(LiveChats(database)))  # By person.
        self.url = ""  # Where others in the house reach the server.
        self.https_port: int | None = None
        self.trust = Trust(
            settings.trust_network, settings.trust_host, settings.cors_origin, admin=settings.trust_admin
        )

    async def end_answers(self) -> None:
        """Waits for the engines to end them. A step may take a while on a large model."""
        self.connections.closing = True
        self.models.stop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while any(work.busy for work in self.admission.in_flight):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        self.models.abandon_jobs()
        await asyncio.gather(*(session.chats.close() for session in self.sessions.values()))
        await asyncio.gather(self.admission.documents.close(), self.libraries.close())

    def _tell_of(self, library: Library) -> None:
        for person, session in self.sessions.items():
            if library.is_open_to(person):
                session.chats.announce("me")


class App(sanic.Sanic[sanic.Config, AppContext]):
    def forget_person(self, person_id: str) -> None:
        """For one who has been removed."""
        # First, or their answers would seem finished.
        self.ctx.admission.check_keys(self.ctx.admission.in_flight)
        if session := self.ctx.sessions.pop(person_id, None):
            self.add_task(session.chats.close())
        self.ctx.responses.forget(person_id)
        self.add_task(self.ctx.models.forget(person_id))
        self.add_task(self.ctx.admission.documents.forget(person_id))

    def tell_devices(self, person_id: str) -> None:
        if session := self.ctx.sessions.get(person_id):
            session.chats.announce("me")

    async def handle_request(self, request: Any) -> None:
        """No middleware or signal runs when a client leaves, and its work must be closed then too."""
        try:
            await super().handle_request(request)
            if request.ctx.logs_later and request.work.memory:
                await request.drained()
        finally:
            if request.ctx.logs_later:
                request.work.close(request.log_outcome)
            # Sanic keeps the request in a context variable, so it lasts as long as the idle connection does.
            request.body = b""


class Request(BaseRequest[App]):
    work: Work  # The gate sets it, on every route that is not public.

    def begin(self, work: Work) -> None:
        self.work, self.ctx.logs_later = work, True

    def log_outcome(self) -> None:
        refused = self.ctx.error and not self.work.usage
        outcome = self.ctx.status if refused else self.work.outcome or self.ctx.status
        log_request(self, outcome or "cancelled", self.work.usage)

    @property
    def offered_keys(self) -> list[str]:
        """Some clients send a placeholder in one header and the real key in the other."""
        scheme, _, bearer = self.headers.get("authorization", "").strip().partition(" ")
        offered = (bearer if scheme.lower() == "bearer" else "", self.headers.get("x-api-key", ""))
        return [secret.strip() for secret in offered if secret.strip()]

    @property
    def caller(self) -> Caller:
        return self.work.caller

    @property
    def allowed(self) -> AllowedModels:
        return self.work.models

    @property
    def session(self) -> Session:
        return self.app.ctx.sessions[self.caller.person.id]

    @property
    def models(self) -> ModelHost:
        return self.app.ctx.models
