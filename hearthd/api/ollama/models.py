"""Ollama's routes about models. hearthd serves only what it was started with."""

import hashlib
from datetime import UTC, datetime

from pydantic import AliasChoices, Field
from sanic import HTTPResponse

from hearthd.api.common.fields import Json
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.stream import NDJSON, json_reply, line
from hearthd.protocol.messages import ModelInfo

_VERSION = "0.12.11"  # Clients pick features by it. This one had thinking levels and logprobs.
_NEVER = datetime(2318, 1, 1, tzinfo=UTC)


class _Named(Body):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))


def tagged(name: str) -> str:
    """Open WebUI adds the tag to a name that has none, and then looks for that name."""
    return name if ":" in name else f"{name}:latest"


def _named(request: Request) -> ModelInfo | None:
    name = tagged(validate(_Named, read_object(request)).model).lower()
    return next(
        (info for info in request.models.infos().values() if tagged(info.file.name).lower() == name), None
    )


def _details(info: ModelInfo) -> Json:
    family = info.metadata.get("general.architecture", "")
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": info.metadata.get("general.size_label", ""),
        "quantization_level": info.quantization,
    }


def _modified_at(request: Request) -> datetime:
    return datetime.fromtimestamp(int(request.models.loaded_at), UTC)


def _entry(request: Request, info: ModelInfo) -> Json:
    return {
        "name": tagged(info.file.name),
        "model": tagged(info.file.name),
        "modified_at": _modified_at(request),
        "size": info.file.size,
        "digest": hashlib.sha256(info.file.fingerprint.encode()).hexdigest(),
        "details": _details(info),
    }


async def version(request: Request) -> HTTPResponse:
    return json_reply({"version": _VERSION})


async def tags(request: Request) -> HTTPResponse:
    return json_reply({"models": [_entry(request, info) for info in request.models.infos().values()]})


async def running(request: Request) -> HTTPResponse:
    entries = [
        _entry(request, info) | {"expires_at": _NEVER, "context_length": info.context}
        for kind, info in request.models.infos().items()
        if request.models.supervisors[kind].state == "ready"
    ]
    return json_reply({"models": entries})


async def show(request: Request) -> HTTPResponse:
    """Any other name gets the chat model, as it does in a chat."""
    info = _named(request) or request.models.info("chat")
    capabilities, template = ["embedding"], ""
    if not info.dimensions:
        offered = {"completion": True, "tools": True, "thinking": info.thinks, "insert": info.fills_in}
        capabilities = [name for name in offered if offered[name]]
        # LiteLLM and Continue look for these words in the template.
        template = info.template + ("{# tools .Suffix #}" if info.fills_in else "{# tools #}")
    context = {f"{info.metadata.get('general.architecture')}.context_length": info.context}
    return json_reply(
        {
            "modified_at": _modified_at(request),
            "template": template,
            "parameters": f"num_ctx {info.context}",
            "details": _details(info),
            "model_info": info.metadata | context,
            "capabilities": capabilities,
        }
    )


async def pull(request: Request) -> HTTPResponse:
    """Many apps pull their model at every start, to be sure of it."""
    if _named(request) is None:
        return await manage(request)
    return HTTPResponse(line({"status": "success"}), content_type=NDJSON)


async def manage(request: Request) -> HTTPResponse:
    names = " and ".join(tagged(info.file.name) for info in request.models.infos().values())
    raise HearthError(
        f"hearthd does not manage models over its API. It serves {names}. "
        "For another, start it with --model or --embedding-model, which download what they name."
    )
