"""Ollama's route table, and its two routes for embeddings."""

from sanic import Blueprint, HTTPResponse

from hearthd.api.context import Request
from hearthd.api.embeddings import Inputs, vectors_for
from hearthd.api.ollama import answers, manage, models
from hearthd.api.ollama.answers import error_body
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply

__all__ = ["blueprint", "error_body"]

_WORK = {"chat": "answer", "generate": "answer", "embed": "embedding", "embeddings": "embedding"}


class _Prompt(Body):
    model: object = None
    prompt: str = ""
    truncate: bool = True


def blueprint() -> Blueprint:
    routes = Blueprint("ollama")
    for path, handler, method in (
        ("chat", answers.chat, "POST"),
        ("generate", answers.generate_text, "POST"),
        ("embed", embed_many, "POST"),
        ("embeddings", embed_one, "POST"),
        ("version", models.version, "GET"),
        ("tags", models.tags, "GET"),
        ("ps", models.running, "GET"),
        ("show", models.show, "POST"),
        ("pull", manage.pull, "POST"),
        ("push", manage.refuse, "POST"),
        ("create", manage.create, "POST"),
        ("copy", manage.create, "POST"),
        ("delete", manage.delete, "DELETE"),
    ):
        routes.add_route(
            handler, f"/api/{path}", [method], name=f"ollama_{path}", ctx_work=_WORK.get(path, "other")
        )
    routes.add_route(manage.refuse, "/api/blobs/<digest>", ["POST"], name="ollama_blobs")
    return routes


async def embed_many(request: Request) -> HTTPResponse:
    body = validate(Inputs, {"input": [], "truncate": True, **read_object(request)})
    model = request.allowed.choose(body.model, "embedding")
    vectors, tokens = await vectors_for(request, model, body)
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
    model = request.allowed.choose(body.model, "embedding")
    vectors, _ = await vectors_for(
        request, model, Inputs(input=[body.prompt] if body.prompt else [], truncate=body.truncate)
    )
    return json_reply({"embedding": vectors[0] if vectors else []})
