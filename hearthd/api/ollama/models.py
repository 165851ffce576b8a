"""Ollama's routes about models. hearthd serves only what it was started with."""

import hashlib
from datetime import UTC, datetime

from pydantic import AliasChoices, Field
from sanic import HTTPResponse

from hearthd.api.common.fields import Json
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.key_limiter import off_loop
from hearthd.http.stream import NDJSON, json_reply, line
from hearthd.models.find import ModelFile
from hearthd.models.header import read_metadata
from hearthd.service import LoadedModel

_VERSION = "0.12.11"  # Clients pick features by it. This one had thinking levels and logprobs.
_NEVER = datetime(2318, 1, 1, tzinfo=UTC)


class _Named(Body):
    model: str = Field("", validation_alias=AliasChoices("model", "name"))


def tagged(name: str) -> str:
    """Open WebUI adds the tag to a name that has none, and then looks for that name."""
    return name if ":" in name else f"{name}:latest"


def _files(ready: LoadedModel) -> list[ModelFile]:
    return [ready.file, ready.embedding.file] if ready.embedding else [ready.file]


def _named(request: Request) -> ModelFile | None:
    name = tagged(validate(_Named, read_object(request)).model).lower()
    files = _files(request.service.require_ready())
    return next((file for file in files if tagged(file.name).lower() == name), None)


def _context(ready: LoadedModel, file: ModelFile) -> int:
    return ready.embedding.embedder.limit if ready.embedding and file is not ready.file else ready.context


def _metadata(ready: LoadedModel, file: ModelFile) -> Json:
    return ready.metadata if file is ready.file else read_metadata(file.path)


def _details(metadata: Json) -> Json:
    from gguf import LlamaFileType

    kinds = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    family = metadata.get("general.architecture", "")
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        "parameter_size": metadata.get("general.size_label", ""),
        "quantization_level": kinds.get(metadata.get("general.file_type", -1), "unknown"),
    }


def _entry(ready: LoadedModel, file: ModelFile) -> Json:
    return {
        "name": tagged(file.name),
        "model": tagged(file.name),
        "modified_at": datetime.fromtimestamp(int(ready.loaded_at), UTC),
        "size": file.size,
        "digest": hashlib.sha256(file.fingerprint.encode()).hexdigest(),
        "details": _details(_metadata(ready, file)),
    }


def _shown(ready: LoadedModel, file: ModelFile) -> Json:
    metadata, context = _metadata(ready, file), _context(ready, file)
    info = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    capabilities, template = ["embedding"], ""
    if file is ready.file:
        fills = ready.vocab.fim_middle is not None
        offered = {"completion": True, "tools": True, "thinking": ready.chat.thinks, "insert": fills}
        capabilities = [name for name in offered if offered[name]]
        # LiteLLM and Continue look for these words in the template.
        template = ready.chat.template_source + ("{# tools .Suffix #}" if fills else "{# tools #}")
    return {
        "modified_at": datetime.fromtimestamp(int(ready.loaded_at), UTC),
        "template": template,
        "parameters": f"num_ctx {context}",
        "details": _details(metadata),
        "model_info": info | {f"{metadata.get('general.architecture')}.context_length": context},
        "capabilities": capabilities,
    }


async def version(request: Request) -> HTTPResponse:
    return json_reply({"version": _VERSION})


async def tags(request: Request) -> HTTPResponse:
    ready = request.service.require_ready()
    return json_reply({"models": await off_loop(request, lambda: [_entry(ready, f) for f in _files(ready)])})


async def running(request: Request) -> HTTPResponse:
    ready = request.service.require_ready()
    files = [file for file in _files(ready) if file is not ready.file or ready.engine.loaded]

    def entry(file: ModelFile) -> Json:
        return _entry(ready, file) | {"expires_at": _NEVER, "context_length": _context(ready, file)}

    return json_reply({"models": await off_loop(request, lambda: [entry(file) for file in files])})


async def show(request: Request) -> HTTPResponse:
    """Any other name gets the chat model, as it does in a chat."""
    ready = request.service.require_ready()
    file = _named(request) or ready.file
    return json_reply(await off_loop(request, lambda: _shown(ready, file)))


async def pull(request: Request) -> HTTPResponse:
    """Many apps pull their model at every start, to be sure of it."""
    if _named(request) is None:
        return await manage(request)
    return HTTPResponse(line({"status": "success"}), content_type=NDJSON)


async def manage(request: Request) -> HTTPResponse:
    names = " and ".join(tagged(file.name) for file in _files(request.service.require_ready()))
    raise HearthError(
        f"hearthd does not manage models over its API. It serves {names}. "
        "For another, start it with --model or --embedding-model, which download what they name."
    )
