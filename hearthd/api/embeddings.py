"""POST /v1/embeddings, and what Ollama's routes share with it."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.common.answering import trims
from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.protocol.messages import BatchTexts
from hearthd.serving.embedding import embed_for_app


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


async def vectors_for(
    request: Request, body: Inputs, *, base64: bool = False
) -> tuple[Model, list[orjson.Fragment], int]:
    """The model that answered, its vectors, and their tokens."""
    names = request.app.ctx.embedder_names
    name = body.model if isinstance(body.model, str) else ""
    model = await names.choose(request.work, name)
    truncate = trims(request, None) if body.truncate is None else body.truncate
    inputs = BatchTexts(body.input, truncate)
    vectors, tokens = await embed_for_app(
        request.work, model, inputs, dimensions=body.dimensions, base64=base64
    )
    if vectors:
        await names.confirm(name, model)
    return model, list(map(orjson.Fragment, vectors)), tokens


async def create_embeddings(request: Request) -> HTTPResponse:
    body = validate(_Embeddings, read_object(request))
    if not body.input:
        raise HearthError("input is empty. Send at least one text.", param="input")
    model, vectors, tokens = await vectors_for(request, body, base64=body.encoding_format == "base64")
    data = [
        {"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"object": "list", "data": data, "model": model.name, "usage": usage})
