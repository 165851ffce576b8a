"""POST /v1/rerank, in the form that Cohere, Jina and llama-server share."""

from typing import Annotated, Any

import orjson
from pydantic import AliasChoices, BeforeValidator, Field
from sanic import HTTPResponse

from hearthd import limits
from hearthd.api.context import Request
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.protocol.messages import BatchTexts
from hearthd.serving.embedding import embed_for_app, from_0_to_1


def _text(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class _Rerank(Body):
    model: object = None
    query: Annotated[str, BeforeValidator(_text)]
    documents: list[Annotated[str, BeforeValidator(_text)]] = Field(
        max_length=limits.EMBEDDING_INPUTS, validation_alias=AliasChoices("documents", "texts")
    )
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = Field(False, validation_alias=AliasChoices("return_documents", "return_text"))
    truncate: bool = True
    raw_scores: bool | None = None


async def rerank(request: Request) -> HTTPResponse:
    data = read_object(request)
    body = validate(_Rerank, data)
    model = request.allowed_models.choose(body.model, "rerank")
    rows, tokens = await embed_for_app(
        request.work, model, BatchTexts(body.documents, body.truncate, body.query)
    )
    scores = [orjson.loads(row)[0] for row in rows]
    raw_scores = body.raw_scores
    if raw_scores is None:
        raw_scores = model.entry.options.scores == "raw"
    if not raw_scores:
        scores = [from_0_to_1(model, score) for score in scores]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])
    if body.top_n:
        best = best[: body.top_n]
    if "documents" not in data:  # Text Embeddings Inference has a shape of its own.
        texts = [{"text": text} if body.return_documents else {} for text in body.documents]
        return json_reply([{"index": index, "score": scores[index], **texts[index]} for index in best])
    documents = [{"document": {"text": text}} if body.return_documents else {} for text in body.documents]
    results = [{"index": index, "relevance_score": scores[index], **documents[index]} for index in best]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_reply({"model": model.name, "object": "list", "results": results, "usage": usage})
