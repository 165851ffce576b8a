"""Puts the dialects on the app, and answers every failure in the caller's own."""

from typing import Any

from sanic import HTTPResponse

from hearthd.api import (
    admin,
    chats,
    embeddings,
    kobold,
    libraries,
    llama_server,
    me,
    page,
    pins,
    rerank,
    status,
    vector_stores,
)
from hearthd.api.anthropic import reply as anthropic
from hearthd.api.common.errors import error_body
from hearthd.api.context import App, Request
from hearthd.api.ollama import routes as ollama
from hearthd.api.openai import routes as openai
from hearthd.api.responses import routes as responses
from hearthd.api.speech import routes as speech
from hearthd.errors import HearthError
from hearthd.http.access_log import finish_reply
from hearthd.http.errors import explain
from hearthd.http.stream import json_reply


def is_public(request: Request) -> bool:
    """The only requests that need no key."""
    if request.method in ("GET", "HEAD"):
        return request.path in ("/", "/health") or request.path.startswith("/web/")
    return request.method == "OPTIONS"


def add_routes(app: App) -> None:
    dialects = (openai, responses, embeddings, rerank, speech, llama_server, anthropic, kobold, ollama)
    for module in (status, page, me, pins, chats, libraries, vector_stores, admin, *dialects):
        app.blueprint(module.blueprint())
    app.register_middleware(finish_reply, "response")
    app.error_handler.add(Exception, _on_error)


def _error_body(request: Request, error: HearthError) -> dict[str, Any]:
    path = request.path
    if path.startswith(("/api/v1/", "/api/extra/")):
        return kobold.error_body(error)
    if path.startswith("/api/"):
        return ollama.error_body(error)
    # Both SDKs ask for /v1/models, and only a header tells them apart.
    if path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        return anthropic.error_body(error)
    return error_body(error)


def _on_error(request: Request, exception: Exception) -> HTTPResponse:
    error = explain(exception)
    request.ctx.error = error.copy()  # Without its traceback, which holds the request.
    if request.method == "OPTIONS" and error.status == 404:
        return HTTPResponse(status=204)  # Or a browser would hide the 404 behind a CORS failure.
    response = json_reply(_error_body(request, error), error.status)
    response.headers.update(getattr(exception, "headers", {}))
    if error.retry_after is not None:
        response.headers["retry-after"] = str(error.retry_after)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response
