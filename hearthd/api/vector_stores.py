"""Libraries as OpenAI's vector stores, which apps can list and search."""

from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints
from sanic import HTTPResponse

from hearthd.api.context import Request
from hearthd.api.libraries import progress_of
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.protocol.attachments import Source
from hearthd.protocol.updates import Usage
from hearthd.store.libraries import Library

_Question = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Page(Body):
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"
    after: str = ""
    before: str = ""


class _Ranking(Body):
    ranker: str = "auto"
    score_threshold: float = Field(0, ge=0, le=1)


class _Search(Body):
    query: Annotated[
        list[_Question], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = Field(min_length=1, max_length=8)
    max_num_results: int = Field(10, ge=1, le=50)
    ranking_options: _Ranking = Field(default_factory=_Ranking)
    filters: object = None
    rewrite_query: bool = False


async def listing(request: Request) -> HTTPResponse:
    page = validate(_Page, {name: request.args.get(name) for name in request.args})
    libraries = request.app.ctx.libraries.open_to(request.caller)
    libraries.sort(key=lambda library: library.created, reverse=page.order == "desc")
    ids = [library.id for library in libraries]
    if page.after in ids:
        libraries = libraries[ids.index(page.after) + 1 :]
    if page.before in ids:
        libraries = [library for library in libraries if ids.index(library.id) < ids.index(page.before)]
    shown = libraries[-page.limit :] if page.before in ids else libraries[: page.limit]
    data = [await _describe(request, library) for library in shown]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_reply({"object": "list", "data": data, **ends, "has_more": len(libraries) > page.limit})


async def read(request: Request, library: str) -> HTTPResponse:
    return json_reply(await _describe(request, request.app.ctx.libraries.find(request.caller, library)))


async def search(request: Request, library: str) -> HTTPResponse:
    found = request.app.ctx.libraries.find(request.caller, library)
    body = validate(_Search, read_object(request))
    for option in ("filters", "rewrite_query"):
        if getattr(body, option):
            raise HearthError(
                f"hearthd has no {option}. Leave it out.", code="unsupported_parameter", param=option
            )

    ranking = body.ranking_options
    count = body.max_num_results
    rankings = await request.app.ctx.sources.search_libraries(
        request.work, [found], body.query, count, rerank=ranking.ranker != "none"
    )
    request.work.charge(Usage())
    # When several queries find a passage, its best score comes last and overwrites the others.
    worst_first = sorted(chain.from_iterable(rankings), key=lambda passage: passage.score)
    best = {
        (passage.file, passage.page, passage.text): passage
        for passage in worst_first
        if passage.score >= ranking.score_threshold
    }
    data = [
        {
            "file_id": passage.file,
            "filename": passage.name,
            "score": passage.score,
            "attributes": _attributes_of(passage),
            "content": [{"type": "text", "text": passage.text}],
        }
        for passage in sorted(best.values(), key=lambda passage: -passage.score)[:count]
    ]
    page = {"search_query": body.query, "data": data, "has_more": False, "next_page": None}
    return json_reply({"object": "vector_store.search_results.page", **page})


def _attributes_of(passage: Source) -> dict[str, Any]:
    attributes = {"page": passage.page, "heading": passage.heading}
    return {name: value for name, value in attributes.items() if value}


async def _describe(request: Request, library: Library) -> dict[str, Any]:
    progress = await progress_of(request, library)
    counts = {"in_progress": progress.waiting, "failed": progress.failed, "cancelled": 0}
    counts |= {"completed": progress.files - progress.waiting - progress.failed, "total": progress.files}
    return {
        "id": library.id,
        "object": "vector_store",
        "name": library.name,
        "created_at": int(library.created),
        "last_active_at": None,
        "status": "completed" if progress.listed and not progress.waiting else "in_progress",
        "file_counts": counts,
        "usage_bytes": progress.size,
        "metadata": {},
    }
