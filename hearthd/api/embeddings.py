"""Texts to vectors, for every dialect, and POST /v1/embeddings."""

import asyncio
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field
from sanic import Blueprint, HTTPResponse

from hearthd import limits
from hearthd.api.common.generation import trims
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.model_calls import call_in_turn
from hearthd.http.stream import json_reply
from hearthd.protocol.messages import BatchTexts, Embed
from hearthd.protocol.updates import Usage


class _Turn(asyncio.Lock):
    """A person has one batch in line at a time, so that others get their turns."""


def _texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "send text, because token ids belong to another model's tokenizer. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    return [value] if isinstance(value, str) else value


class Inputs(Body):
    model: object = None
    input: Annotated[list[str], Field(max_length=limits.EMBEDDING_INPUTS), BeforeValidator(_texts)]
    dimensions: int | None = Field(None, ge=1)
    truncate: bool | None = None


class _Embeddings(Inputs):
    encoding_format: Literal["float", "base64"] = "float"


def blueprint() -> Blueprint:
    routes = Blueprint("embeddings")
    routes.add_route(create_embeddings, "/v1/embeddings", ["POST"], ctx_work="embedding")
    routes.add_route(create_embeddings, "/embeddings", ["POST"], name="bare_embeddings", ctx_work="embedding")
    return routes


async def embed(
    request: Request, model: Model, body: Inputs, *, base64: bool = False, query: str | None = None
) -> tuple[list[orjson.Fragment], int]:
    """Vectors of length one, and how many tokens they took. With a `query`, each is a reranker's score."""
    caller, ticket = request.caller, request.ticket
    turn, usage = request.app.ctx.state(_Turn, caller.owner), Usage()
    vectors: list[bytes] = []
    truncate = trims(request, None) if body.truncate is None else body.truncate
    ticket.describe = lambda: {
        "model": model.name,
        "prompt_done": len(vectors),
        "prompt_total": len(body.input),
    }
    # The reply is held whole, at about 12 bytes a number.
    await ticket.reserve_memory(12 * len(body.input) * (model.info.dimensions if query is None else 1))
    await ticket.reserve_tokens(len(body.input) * model.context)
    try:
        async with model.lease(caller.tenant) as client:
            if (body.dimensions or 0) > (most := model.info.dimensions):
                message = f"This model's vectors have {most} dimensions. Ask for that many or fewer."
                raise HearthError(message, param="dimensions")
            async with turn:
                batches = await call_in_turn(request, client, BatchTexts(body.input, truncate, query))
            ticket.keep_tokens(sum(len(tokens) for batch in batches for tokens in batch))
            for batch in batches:
                async with turn:
                    ticket.raise_if_ended()
                    usage.prefill_tokens += sum(map(len, batch))
                    vectors += await client.call(Embed(batch, body.dimensions, base64, caller.key.background))
    finally:
        ticket.charge(usage)
    return [orjson.Fragment(vector) for vector in vectors], usage.prefill_tokens


async def create_embeddings(request: Request) -> HTTPResponse:
    body = validate(_Embeddings, read_object(request))
    if not body.input:
        raise HearthError("input is empty. Send at least one text.", param="input")
    model = request.allowed.choose(body.model, "embedding")
    vectors, tokens = await embed(request, model, body, base64=body.encoding_format == "base64")
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"object": "list", "data": data, "model": model.name, "usage": usage})
