"""Texts to vectors, for every dialect, and POST /v1/embeddings."""

import asyncio
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field
from sanic import Blueprint, HTTPResponse

from hearthd.errors import HearthError, busy
from hearthd.http import limits
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import Request
from hearthd.http.key_limiter import call_in_turn
from hearthd.http.stream import json_reply
from hearthd.models.model import Model
from hearthd.protocol.messages import BatchTexts, Embed
from hearthd.protocol.updates import Usage

_LARGEST_AT_ONCE = 8  # For one key. Smaller requests count in proportion: indexers send hundreds together.
_LARGE_BODY = 8 << 20


@dataclass
class _Backlog:
    """One key's requests. It has one batch in line at a time, so that other keys get their turns."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    sizes: list[float] = field(default_factory=list)  # 1 is a request with the most inputs, or a large body.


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
    truncate: bool = False


class _Embeddings(Inputs):
    encoding_format: Literal["float", "base64"] = "float"


def blueprint() -> Blueprint:
    routes = Blueprint("embeddings")
    routes.add_route(create_embeddings, "/v1/embeddings", ["POST"])
    routes.add_route(create_embeddings, "/embeddings", ["POST"], name="bare_embeddings")
    return routes


async def embed(
    request: Request, model: Model, body: Inputs, *, base64: bool = False, query: str | None = None
) -> tuple[list[orjson.Fragment], int]:
    """Vectors of length one, and how many tokens they took. With a `query`, each is a reranker's score."""
    caller = request.caller
    backlog = request.app.ctx.state(_Backlog, caller.owner)
    size = max(len(body.input) / limits.EMBEDDING_INPUTS, len(request.body) / _LARGE_BODY)
    if sum(backlog.sizes) + size > _LARGEST_AT_ONCE:
        raise busy()
    usage = Usage()
    vectors: list[bytes] = []
    settle = caller.admit()
    backlog.sizes.append(size)
    try:
        async with model.lease(caller.tenant) as client:
            if (body.dimensions or 0) > (most := model.info.dimensions):
                message = f"This model's vectors have {most} dimensions. Ask for that many or fewer."
                raise HearthError(message, param="dimensions")
            async with backlog.turn:
                batches = await call_in_turn(
                    request, model, client, BatchTexts(body.input, body.truncate, query)
                )
            for batch in batches:
                async with backlog.turn:
                    usage.prefill_tokens += sum(map(len, batch))
                    vectors += await client.call(Embed(batch, body.dimensions, base64, caller.background))
    finally:
        backlog.sizes.remove(size)
        settle(usage)
    return [orjson.Fragment(vector) for vector in vectors], usage.prefill_tokens


async def create_embeddings(request: Request) -> HTTPResponse:
    body = validate(_Embeddings, read_object(request))
    if not body.input:
        raise HearthError("input is empty. Send at least one text.", param="input")
    model = request.models.choose(body.model, "embedding")
    vectors, tokens = await embed(request, model, body, base64=body.encoding_format == "base64")
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"object": "list", "data": data, "model": model.name, "usage": usage})
