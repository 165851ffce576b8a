"""What the server is, how it is doing, and its tokenizer."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import Field
from sanic import Blueprint, HTTPResponse

from hearthd import __version__
from hearthd.api import page
from hearthd.http import limits
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.key_limiter import call_model
from hearthd.http.stream import json_reply
from hearthd.protocol.messages import Detokenize, Tokenize


def blueprint() -> Blueprint:
    routes = Blueprint("status")
    routes.add_route(index, "/")
    routes.add_route(health, "/health")
    routes.add_route(metrics, "/metrics")
    routes.add_route(tokenize, "/tokenize", ["POST"])
    routes.add_route(detokenize, "/detokenize", ["POST"])
    routes.add_route(models, "/v1/models")
    routes.add_route(models, "/models", name="bare_models")
    routes.add_route(one_model, "/v1/models/<name:path>")
    return routes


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
    """It needs no key, so the cause of a failure stays in the log."""
    models = request.models
    report: dict[str, Any]
    if models.stopping:
        report = {"status": "stopping"}
    elif models.loading:
        report = {"status": "loading", "stage": models.loading.stage, "progress": models.loading.fraction}
    else:
        chat = models.supervisors["chat"]
        report = {
            "status": "failing" if chat.failing else "ok",
            "load_seconds": round(models.load_seconds, 2),
            "loaded": chat.state == "ready",
            "models": {
                kind: {"state": each.state, "failures": each.total_failures}
                for kind, each in models.supervisors.items()
            },
        }
    if report["status"] != "ok":
        request.ctx.headers["retry-after"] = "2"
    return json_reply(report, 200 if report["status"] == "ok" else 503)


async def metrics(request: Request) -> HTTPResponse:
    return HTTPResponse(
        request.app.ctx.metrics.render(), content_type="text/plain; version=0.0.4; charset=utf-8"
    )


def _model_entries(request: Request) -> list[dict[str, Any]]:
    """OpenAI's and Anthropic's fields together, since both SDKs ask the same path."""
    loaded_at = int(request.models.loaded_at)
    return [
        {
            "id": name,
            "object": "model",
            "created": loaded_at,
            "owned_by": "hearthd",
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(loaded_at, UTC),
            "lifecycle": "active",
            "context_length": context,
            "max_model_len": context,
            "max_input_tokens": context,
        }
        for name, context in [(info.file.name, info.context) for info in request.models.infos().values()]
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
    tokenizing = Tokenize(body.content, special=body.parse_special, framed=body.add_special)
    return json_reply({"tokens": await call_model(request, tokenizing)})


async def detokenize(request: Request) -> HTTPResponse:
    body = validate(_Tokens, read_object(request))
    return json_reply({"content": await call_model(request, Detokenize(tuple(body.tokens)))})
