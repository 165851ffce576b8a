"""Ollama's two routes for embeddings."""

from sanic import HTTPResponse

from hearthd.api.context import Request
from hearthd.api.embeddings import Inputs, vectors_for
from hearthd.api.ollama import answers, models
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply


class _Prompt(Body):
    model: object = None
    prompt: str = ""
    truncate: bool = True


async def embed_many(request: Request) -> HTTPResponse:
    body = validate(Inputs, {"input": [], "truncate": True, **read_object(request)})
    model, vectors, tokens = await vectors_for(request, body)
    return json_reply(
        {
            "model": models.tagged(model.name),
            "embeddings": vectors,
            "total_duration": answers.nanoseconds_so_far(request),
            "load_duration": 0,
            "prompt_eval_count": tokens,
        }
    )


async def embed_one(request: Request) -> HTTPResponse:
    body = validate(_Prompt, read_object(request))
    texts = [body.prompt] if body.prompt else []
    _, vectors, _ = await vectors_for(request, Inputs(model=body.model, input=texts, truncate=body.truncate))
    return json_reply({"embedding": vectors[0] if vectors else []})
