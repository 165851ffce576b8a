"""What every dialect's routes need to ask for an answer, or to refuse."""

import contextlib
from collections.abc import AsyncIterator

from hearthd.api.common.fields import Json
from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.requests import GenerationRequest
from hearthd.serving.generation import Generation


def error_body(error: HearthError) -> Json:
    """In OpenAI's shape, which the routes that belong to no dialect use too."""
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
    body: Json = {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    if "context_length" in error.fields:
        body["message"] += f" ({error.code})"  # LangChain looks for the code here.
    return {"error": body | error.fields}


@contextlib.asynccontextmanager
async def answering(
    request: Request, model: Model, generation_request: GenerationRequest, *, stream: bool
) -> AsyncIterator[Generation]:
    """`generate`, with an assistant's sources, and with headers that say what was dropped to fit."""
    generation_request = await request.app.ctx.sources.add_to_last_turn(
        request.work, model, generation_request
    )
    async with request.app.ctx.generator.generate(
        request.work, model, generation_request, stream=stream
    ) as generation:
        if generation.prepared.dropped_tokens or generation.prepared.dropped_messages:
            request.ctx.headers["x-dropped-messages"] = str(generation.prepared.dropped_messages)
            request.ctx.headers["x-dropped-tokens"] = str(generation.prepared.dropped_tokens)
        yield generation


def chat_model(request: Request, data: Json) -> Model:
    return request.allowed_models.choose(data.get("model") or request.args.get("model"), "chat")


def name_in(data: Json) -> str:
    """Ollama's own command sends an empty `model` beside the older `name`."""
    return str(data.get("model") or data.get("name") or "")


def trims(request: Request, truncation: str | None) -> bool:
    """Whether to drop old turns: as the request says, or else as the server is set."""
    return truncation == "auto" if truncation else request.settings.overflow == "trim"
