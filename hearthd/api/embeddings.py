"""Texts to vectors, for every dialect, and POST /v1/embeddings."""

import asyncio
import base64
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field
from sanic import HTTPResponse

from hearthd.errors import HearthError
from hearthd.http import limits
from hearthd.http.body import Body, read_object, validate
from hearthd.http.context import App, Request
from hearthd.http.key_limiter import busy, off_loop
from hearthd.http.stream import json_reply
from hearthd.runtime.engine.job import Usage
from hearthd.service import Embedding

_CHARACTERS_A_TOKEN = 32  # Far more than text ever has. What lies past this is never tokenized.
_LARGEST_AT_ONCE = 8  # For one key. Smaller requests count in proportion: indexers send hundreds together.

Vector = NDArray[np.float32]


def _texts(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError(
            "send text, because token ids belong to another model's tokenizer. "
            "In LangChain, set check_embedding_ctx_length=False"
        )
    return [value] if isinstance(value, str) else value


class Inputs(Body):
    input: Annotated[list[str], Field(max_length=limits.EMBEDDING_INPUTS), BeforeValidator(_texts)]
    dimensions: int | None = Field(None, ge=1)
    truncate: bool = False


class _Embeddings(Inputs):
    encoding_format: Literal["float", "base64"] = "float"


def add_routes(app: App) -> None:
    app.ctx.embedding_turns = defaultdict(asyncio.Lock)
    app.ctx.embedding_shares = defaultdict(list)  # By owner: each request's size, where 1 is the largest.
    app.add_route(create_embeddings, "/v1/embeddings", ["POST"])
    app.add_route(create_embeddings, "/embeddings", ["POST"], name="bare_embeddings")


def require_embedding(request: Request) -> Embedding:
    embedding = request.service.require_ready().embedding
    if embedding is None:
        raise HearthError(
            "This server has no embedding model. Start hearthd with "
            "--embedding-model sentence-transformers/all-MiniLM-L6-v2, or another.",
            code="no_embedding_model",
        )
    return embedding


async def embed(request: Request, body: Inputs) -> tuple[list[Vector], int]:
    """Vectors of length one, and how many tokens they took."""
    embedding = require_embedding(request)
    embedder, engine = embedding.embedder, request.service.require_ready().engine
    if (body.dimensions or 0) > embedder.dimensions:
        message = f"This model's vectors have {embedder.dimensions} dimensions. Ask for that many or fewer."
        raise HearthError(message, param="dimensions")
    # A key has one piece of work in line at a time, so that chats and other keys get their turns.
    turn = request.app.ctx.embedding_turns[request.caller.owner]
    shares: list[float] = request.app.ctx.embedding_shares[request.caller.owner]
    share = max(len(body.input) / limits.EMBEDDING_INPUTS, len(request.body) / limits.BODY_BYTES)
    if sum(shares) + share > _LARGEST_AT_ONCE:
        raise busy()
    usage = Usage()
    vectors: list[Vector] = []
    settle = request.caller.admit()
    shares.append(share)
    try:
        async with turn:
            inputs = await off_loop(request, lambda: _tokenize(embedding, body.input, body.truncate))
        for batch in embedder.batches(inputs):
            async with turn:
                usage.prefill_tokens += sum(map(len, batch))
                rows = await asyncio.wrap_future(engine.call(partial(embedder.embed, batch)))
            rows = rows[:, : body.dimensions]
            vectors.extend(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))
    finally:
        shares.remove(share)
        settle(usage)
    return vectors, usage.prefill_tokens


def _tokenize(embedding: Embedding, texts: Sequence[str], truncate: bool) -> list[Sequence[int]]:
    vocab, limit = embedding.embedder.vocab, embedding.embedder.limit
    closing = vocab.closing
    longest = limit * _CHARACTERS_A_TOKEN
    inputs: list[Sequence[int]] = []
    for index, text in enumerate(texts):
        tokens = vocab.tokenize(text[:longest], special=False, framed=True)
        if not tokens:
            raise HearthError(f"Input {index} is empty. Send some text.", param="input")
        if not truncate and (len(tokens) > limit or len(text) > longest):
            size = f"{len(text)} characters" if len(text) > longest else f"{len(tokens)} tokens"
            raise HearthError(
                f"This model's maximum context length is {limit} tokens. However, input {index} has {size}. "
                'Split it, or send "truncate": true to embed only its start.',
                code="context_length_exceeded",
                param="input",
            )
        kept = tokens if len(tokens) <= limit else tokens[: limit - len(closing)] + closing
        inputs.append(array("i", kept))  # A ninth of a list's size, and it may wait for minutes.
    return inputs


def as_numbers(vector: Vector) -> orjson.Fragment:
    """Half the digits that Python's floats would print."""
    return orjson.Fragment(orjson.dumps(vector, option=orjson.OPT_SERIALIZE_NUMPY))


def _as_base64(vector: Vector) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


async def create_embeddings(request: Request) -> HTTPResponse:
    body = validate(_Embeddings, read_object(request))
    if not body.input:
        raise HearthError("input is empty. Send at least one text.", param="input")
    model = require_embedding(request).file.name
    vectors, tokens = await embed(request, body)
    encode = _as_base64 if body.encoding_format == "base64" else as_numbers
    data = [
        {"object": "embedding", "index": index, "embedding": encode(vector)}
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"object": "list", "data": data, "model": model, "usage": usage})
