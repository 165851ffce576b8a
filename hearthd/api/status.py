"""What the server is, how it is doing, and its tokenizer."""

from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import Field
from sanic import HTTPResponse

from hearthd import __version__, limits
from hearthd.api import page
from hearthd.api.common.answering import chat_model
from hearthd.api.context import Request
from hearthd.hosting.model import Model
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.protocol.messages import Detokenize, Tokenize


async def index(request: Request) -> HTTPResponse:
    if page.is_wanted(request):
        return page.index(request)
    routes = {
        f"{method} /{route.path}"
        for route in request.app.router.routes
        for method in route.methods
        if method != "HEAD"
    }
    return json_reply({"name": "hearthd", "version": __version__, "routes": sorted(routes)})


async def health(request: Request) -> HTTPResponse:
    """It needs no key, so the cause of a failure stays in the log."""
    models = request.all_models
    report: dict[str, Any]
    if models.stopping:
        report = {"status": "stopping"}
    elif models.loading:
        report = {"status": "loading", "stage": models.loading.stage, "progress": models.loading.fraction}
    else:
        defaults = {kind: model.supervisor for kind, model in models.defaults.items()}
        chats = [model for model in models.in_order() if model.kind == "chat"]
        failing = all(model.supervisor.failing or model.entry.problem for model in chats)
        report = {
            "status": "failing" if failing else "ok",
            "load_seconds": round(models.load_seconds, 2),
            "loaded": "chat" in defaults and defaults["chat"].loaded,
            "models": {
                kind: {"state": supervisor.shown_state, "failures": supervisor.total_failures}
                for kind, supervisor in defaults.items()
            },
        }
    if report["status"] != "ok":
        request.ctx.headers["retry-after"] = "2"
    return json_reply(report, 200 if report["status"] == "ok" else 503)


async def metrics(request: Request) -> HTTPResponse:
    return HTTPResponse(
        request.app.ctx.metrics.render(), content_type="text/plain; version=0.0.4; charset=utf-8"
    )


def _model_entry(request: Request, model: Model) -> dict[str, Any]:
    """OpenAI's and Anthropic's fields together, since both SDKs ask the same path."""
    created = int(model.entry.added or request.all_models.loaded_at)
    return {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "hearthd",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC),
        "lifecycle": "active",
        "context_length": model.context,
        "max_model_len": model.context,
        "max_input_tokens": model.context,
        "kind": model.kind,
        "languages": model.info.metadata.get("general.languages", []),
        "features": model.capabilities,
        "thinking_switch": model.info.has_thinking_switch,
        "thinks_first": model.thinks_first,
        "former_names": model.entry.former_names,
        "state": model.state,
    }


async def models(request: Request) -> HTTPResponse:
    data = [_model_entry(request, model) for model in await request.allowed_models.listing()]
    first = data[0]["id"] if data else None
    last = data[-1]["id"] if data else None
    return json_reply({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": False})


async def one_model(request: Request, name: str) -> HTTPResponse:
    await request.allowed_models.listing()
    name = unquote(name)
    model = request.allowed_models.find(name) or request.allowed_models.choose(name, "chat")
    return json_reply(_model_entry(request, model))


class _Text(Body):
    content: Annotated[str, Field(max_length=limits.TOKENIZE_CHARACTERS)]
    add_special: bool = False
    parse_special: bool = True


class _Tokens(Body):
    tokens: list[int]


async def tokenize(request: Request) -> HTTPResponse:
    data = read_object(request)
    body = validate(_Text, data)
    tokenizing = Tokenize(body.content, special=body.parse_special, framed=body.add_special)
    return json_reply({"tokens": await request.work.call(chat_model(request, data), tokenizing)})


async def detokenize(request: Request) -> HTTPResponse:
    data = read_object(request)
    body = validate(_Tokens, data)
    text = await request.work.call(chat_model(request, data), Detokenize(tuple(body.tokens)))
    return json_reply({"content": text})
