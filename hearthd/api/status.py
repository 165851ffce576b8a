"""What the server is, how it is doing, and its tokenizer."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import Field
from sanic import HTTPResponse

from hearthd import __version__
from hearthd.api import page
from hearthd.http import limits
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import App, Request
from hearthd.http.key_limiter import off_loop
from hearthd.http.stream import json_reply


def add_routes(app: App) -> None:
    page.add_routes(app)
    app.add_route(index, "/")
    app.add_route(health, "/health")
    app.add_route(metrics, "/metrics")
    app.add_route(tokenize, "/tokenize", ["POST"])
    app.add_route(detokenize, "/detokenize", ["POST"])
    app.add_route(models, "/v1/models")
    app.add_route(models, "/models", name="bare_models")
    app.add_route(one_model, "/v1/models/<name:path>")


async def index(request: Request) -> HTTPResponse:
    if page.is_wanted(request):
        return page.index(request)
    routes = {
        f"{method} /{route.path}"
        for route in request.app.router.routes
        for method in route.methods
        if method not in ("HEAD", "OPTIONS")
    }
    return json_reply({"name": "hearthd", "version": __version__, "routes": sorted(routes)})


async def health(request: Request) -> HTTPResponse:
    service = request.service
    if service.ready and not service.stopping:
        state = {"load_seconds": round(service.ready.load_seconds, 2), "loaded": service.ready.engine.loaded}
        return json_reply({"status": "ok", **state})
    request.ctx.headers["retry-after"] = "2"
    if service.stopping:
        return json_reply({"status": "stopping"}, 503)
    return json_reply({"status": "loading", "stage": service.stage, "progress": service.fraction}, 503)


async def metrics(request: Request) -> HTTPResponse:
    return HTTPResponse(
        request.app.ctx.metrics.render(), content_type="text/plain; version=0.0.4; charset=utf-8"
    )


def _model_entries(request: Request) -> list[dict[str, Any]]:
    """OpenAI's and Anthropic's fields together, since both SDKs ask the same path."""
    ready = request.service.require_ready()
    loaded = [(ready.file.name, ready.context)]
    if ready.embedding:
        loaded.append((ready.embedding.file.name, ready.embedding.embedder.limit))
    return [
        {
            "id": name,
            "object": "model",
            "created": int(ready.loaded_at),
            "owned_by": "hearthd",
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(int(ready.loaded_at), UTC),
            "lifecycle": "active",
            "context_length": context,
            "max_model_len": context,
            "max_input_tokens": context,
        }
        for name, context in loaded
    ]


async def models(request: Request) -> HTTPResponse:
    data = _model_entries(request)
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"], "has_more": False}
    return json_reply({"object": "list", "data": data, **ends})


async def one_model(request: Request, name: str) -> HTTPResponse:
    entries = _model_entries(request)
    return json_reply(next((entry for entry in entries if entry["id"] == name), entries[0]))


class _Text(Body):
    content: Annotated[str, Field(max_length=limits.TOKENIZE_CHARACTERS)]
    add_special: bool = False
    parse_special: bool = True


class _Tokens(Body):
    tokens: list[int]


async def tokenize(request: Request) -> HTTPResponse:
    body = validate(_Text, read_object(request))
    vocab = request.service.require_ready().vocab
    tokens = await off_loop(
        request, lambda: vocab.tokenize(body.content, special=body.parse_special, framed=body.add_special)
    )
    return json_reply({"tokens": tokens})


async def detokenize(request: Request) -> HTTPResponse:
    body = validate(_Tokens, read_object(request))
    vocab = request.service.require_ready().vocab
    return json_reply({"content": await off_loop(request, lambda: vocab.detokenize(body.tokens))})
