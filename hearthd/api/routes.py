"""Every route and its handler. A failure is answered in the caller's own dialect."""

import pkgutil
from collections.abc import Callable, Coroutine
from typing import Any

from sanic import HTTPResponse

from hearthd.api import (
    admin,
    admin_assistants,
    chats,
    embeddings,
    kobold,
    libraries,
    llama_server,
    me,
    page,
    pins,
    rerank,
    set_up,
    sign_ins,
    status,
    vector_stores,
)
from hearthd.api.anthropic import reply as anthropic
from hearthd.api.common.answering import error_body
from hearthd.api.context import App, Request
from hearthd.api.ollama import answers as ollama
from hearthd.api.ollama import embeddings as ollama_embeddings
from hearthd.api.ollama import manage as ollama_manage
from hearthd.api.ollama import models as ollama_models
from hearthd.api.openai import chat as openai_chat
from hearthd.api.openai import completions as openai_completions
from hearthd.api.responses import routes as responses
from hearthd.errors import HearthError
from hearthd.http.access_log import finish_reply
from hearthd.http.errors import explain
from hearthd.http.stream import json_reply
from hearthd.serving.work import Purpose

_Handler = Callable[..., Coroutine[Any, Any, HTTPResponse | None]]


def is_public(request: Request) -> bool:
    """The only requests that need no key."""
    if request.method in ("GET", "HEAD"):
        return request.path in ("/", "/health") or request.path.startswith("/web/")
    if request.method == "POST":
        return request.path in ("/sign-in", "/sign-out")  # Each has a secret of its own in its body.
    return request.method == "OPTIONS"


def add_routes(app: App) -> None:
    def add(
        route: str, handler: _Handler, purpose: Purpose = "other", *, reads_own_body: bool = False
    ) -> None:
        """`purpose` tells the gate which of the caller's limits apply."""
        method, path = route.split()
        app.add_route(
            handler,
            path,
            ["GET", "HEAD"] if method == "GET" else [method],
            name=route,
            stream=reads_own_body,
            error_format="json",  # Otherwise Sanic parses the handler's source to guess one.
            ctx_purpose=purpose,
        )

    # The server itself.
    add("GET /", status.index)
    add("GET /health", status.health)
    add("GET /metrics", status.metrics)
    add("GET /web/<name>", page.web_file)

    # OpenAI. Some clients leave /v1 out.
    for v1 in ("/v1", ""):
        add(f"GET {v1}/models", status.models)
        add(f"POST {v1}/chat/completions", openai_chat.chat_completions, "answer")
        add(f"POST {v1}/completions", openai_completions.completions, "answer")
        add(f"POST {v1}/responses", responses.create_response, "answer")
        add(f"POST {v1}/embeddings", embeddings.create_embeddings, "embedding")
        add(
            f"POST {v1}/audio/transcriptions",
            _speech("transcriptions:transcribe_file"),
            "audio",
            reads_own_body=True,
        )
        add(
            f"POST {v1}/audio/translations",
            _speech("transcriptions:translate_file"),
            "audio",
            reads_own_body=True,
        )
        add(f"POST {v1}/audio/speech", _speech("speech:create_speech"), "audio")
        add(f"GET {v1}/audio/voices", _speech("speech:list_voices"))
    add("GET /v1/models/<name:path>", status.one_model)
    add("POST /v1/responses/input_tokens", responses.count_response, "tokenizer")
    add("GET /v1/responses/<identity>", responses.stored_response)
    add("DELETE /v1/responses/<identity>", responses.delete_response)
    add("GET /v1/vector_stores", vector_stores.listing)
    add("GET /v1/vector_stores/<library>", vector_stores.read)
    add("POST /v1/vector_stores/<library>/search", vector_stores.search, "embedding")

    # Anthropic.
    add("POST /v1/messages", anthropic.create_message, "answer")
    add("POST /v1/messages/count_tokens", anthropic.count_message, "tokenizer")

    # Ollama.
    add("POST /api/chat", ollama.chat, "answer")
    add("POST /api/generate", ollama.generate_text, "answer")
    add("POST /api/embed", ollama_embeddings.embed_many, "embedding")
    add("POST /api/embeddings", ollama_embeddings.embed_one, "embedding")
    add("GET /api/version", ollama_models.version)
    add("GET /api/tags", ollama_models.tags)
    add("GET /api/ps", ollama_models.running)
    add("POST /api/show", ollama_models.show)
    add("POST /api/pull", ollama_manage.pull)
    add("POST /api/create", ollama_manage.create)
    add("POST /api/copy", ollama_manage.create)
    add("DELETE /api/delete", ollama_manage.delete)
    add("POST /api/push", ollama_manage.refuse)
    add("POST /api/blobs/<digest>", ollama_manage.refuse)

    # KoboldAI.
    add("POST /api/v1/generate", kobold.generate_whole, "answer")
    add("POST /api/extra/generate/stream", kobold.generate_stream, "answer")
    add("GET /api/extra/generate/check", kobold.check)
    add("POST /api/extra/generate/check", kobold.check)
    add("POST /api/extra/abort", kobold.abort)
    add("POST /api/extra/tokencount", kobold.token_count, "tokenizer")
    add("GET /api/extra/perf", kobold.performance)
    add("GET /api/v1/model", kobold.model)
    add("GET /api/v1/config/max_length", kobold.max_length)
    add("GET /api/v1/config/max_context_length", kobold.context_length)
    add("GET /api/extra/true_max_context_length", kobold.context_length)
    add("GET /api/v1/info/version", kobold.api_version)
    add("GET /api/extra/version", kobold.extra_version)
    add("GET /api/extra/preloadstory", kobold.preloaded_story)

    # llama-server, and the paths that rerankers' clients use.
    add("POST /completion", llama_server.complete, "answer")
    add("POST /infill", llama_server.infill, "answer")
    add("POST /embedding", llama_server.embedding, "embedding")
    add("GET /props", llama_server.props)
    add("POST /apply-template", openai_chat.apply_template, "tokenizer")
    add("POST /tokenize", status.tokenize, "tokenizer")
    add("POST /detokenize", status.detokenize, "tokenizer")
    for path in ("/v1/rerank", "/rerank", "/v2/rerank", "/v1/reranking", "/reranking"):
        add(f"POST {path}", rerank.rerank, "embedding")

    # The page's chats.
    add("GET /chats", chats.listing)
    add("POST /chats", chats.import_chat)
    add("GET /chats/<chat>", chats.read)
    add("PATCH /chats/<chat>", chats.change)
    add("DELETE /chats/<chat>", chats.delete)
    add("POST /chats/<chat>/copies", chats.send_copy)
    add("GET /chats/<chat>/events", chats.events, "watch")
    add("POST /chats/<chat>/answers", chats.ask, "answer")
    add("POST /chats/<chat>/stop", chats.stop)
    add("POST /chats/<chat>/answer-now", chats.answer_now)
    add("POST /chats/<chat>/read-ahead", chats.read_ahead, "read-ahead")
    add("POST /chats/<chat>/files", chats.add_file)
    add("GET /chats/<chat>/files/<file>", chats.read_file)
    add("DELETE /chats/<chat>/files/<file>", chats.drop_file)
    add("POST /chats/<chat>/files/<file>/check", chats.check_file, "tokenizer")
    add("GET /chats/<chat>/speech/<message>", _speech("page:read_aloud"), "voice")
    add("POST /voice/load", _speech("page:load"), "voice")
    add("POST /voice/transcript", _speech("page:transcript"), "voice")
    add("POST /markdown", page.markdown)

    # The page's person, and their libraries.
    add("POST /sign-in", sign_ins.sign_in)
    add("POST /sign-out", sign_ins.sign_out)
    add("POST /me/invitation", sign_ins.invite_own_browser)
    add("POST /me/handover", sign_ins.leave_draft)
    add("DELETE /me/handover", sign_ins.take_draft)
    add("GET /me", me.describe)
    add("PATCH /me/preferences", me.change_preferences)
    add("POST /me/keys", me.add_device)
    add("DELETE /me/keys/<name>", me.revoke_device)
    add("POST /me/unlock", pins.unlock)
    add("POST /me/pin", pins.change)
    add("POST /me/browser-key", pins.browser_key)
    add("GET /libraries", libraries.listing)
    add("POST /libraries", libraries.add)
    add("PATCH /libraries/<library>", libraries.change)
    add("DELETE /libraries/<library>", libraries.remove)
    add("POST /libraries/<library>/files", libraries.add_file)
    add("GET /libraries/<library>/files/<file>", libraries.read_file)
    add("DELETE /libraries/<library>/files/<file>", libraries.remove_file)

    # The owner's view.
    add("GET /admin/people", admin.people)
    add("PATCH /admin/people/<person>", admin.change_person)
    add("DELETE /admin/people/<person>", admin.remove_person)
    add("DELETE /admin/people/<person>/pin", admin.remove_pin)
    add("POST /admin/keys", admin.add_key)
    add("PATCH /admin/keys/<name>", admin.change_key)
    add("DELETE /admin/keys/<name>", admin.revoke_key)
    add("GET /admin/set-up", set_up.describe)
    add("PATCH /admin/set-up", set_up.change)
    add("GET /admin/usage", admin.usage)
    add("GET /admin/models", admin.models)
    add("POST /admin/models/load", admin.load)
    add("POST /admin/models/unload", admin.unload)
    add("POST /admin/models/default", admin.make_default)
    add("DELETE /admin/downloads", admin.discard_downloads)
    add("POST /admin/assistants", admin_assistants.save)
    add("GET /admin/work", admin.work)

    app.register_middleware(finish_reply, "response")
    app.error_handler.add(Exception, _on_error)


def _speech(name: str) -> _Handler:
    """A handler in api/speech/, which is imported at its first call so that unused speech costs nothing."""

    async def handler(request: Request, **parts: str) -> HTTPResponse | None:
        real: _Handler = pkgutil.resolve_name(f"hearthd.api.speech.{name}")
        return await real(request, **parts)

    return handler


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
    if request.method == "OPTIONS" and error.status in (404, 405):
        # No route takes OPTIONS, so each preflight ends here. One for an unknown path passes too, or the
        # browser would hide the real request's 404 behind a CORS failure.
        return HTTPResponse(status=204, headers=getattr(exception, "headers", {}))
    request.ctx.error = error.copy()  # Without its traceback, which holds the request.
    response = json_reply(_error_body(request, error), error.status)
    response.headers.update(getattr(exception, "headers", {}))
    if error.retry_after is not None:
        response.headers["retry-after"] = str(error.retry_after)
    if error.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    return response
