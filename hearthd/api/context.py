"""The app and the request, as the routes know them."""

from __future__ import annotations

from typing import Any

import sanic

from hearthd.api.services import Services, Session
from hearthd.hosting.host import ModelHost
from hearthd.http.access_log import log_request
from hearthd.http.request import BaseRequest
from hearthd.serving.caller import AllowedModels, Caller
from hearthd.serving.work import Work
from settings import Settings


class App(sanic.Sanic[sanic.Config, Services]):
    async def handle_request(self, request: Any) -> None:
        """No middleware or signal runs when a client leaves, and its work must be closed then too."""
        try:
            await super().handle_request(request)
            if request.ctx.has_work and request.work.memory:
                await request.drained()
        finally:
            if request.ctx.has_work:
                request.work.close(request.log_outcome)
            # Sanic keeps the request in a context variable, so it lasts as long as the idle connection does.
            request.body = b""


class Request(BaseRequest[App]):
    work: Work  # The gate sets it, on every route that is not public.

    def begin(self, work: Work) -> None:
        self.work = work
        self.ctx.has_work = True

    def log_outcome(self) -> None:
        refused = self.ctx.error and not self.work.usage
        outcome = self.ctx.status if refused else (self.work.outcome or self.ctx.status)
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
    def allowed_models(self) -> AllowedModels:
        return self.work.allowed_models

    @property
    def session(self) -> Session:
        return self.app.ctx.sessions[self.caller.person.id]

    @property
    def all_models(self) -> ModelHost:
        """Every model, whatever the caller's rules. To choose one for the caller, use `allowed_models`."""
        return self.app.ctx.host

    @property
    def settings(self) -> Settings:
        return self.app.ctx.settings
