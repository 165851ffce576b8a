"""Texts to vectors, or to a reranker's scores."""

import math
import re
from collections.abc import AsyncIterator

from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.messages import BatchTexts, Embed
from hearthd.protocol.updates import Usage
from hearthd.serving.work import Work

_BYTES_A_NUMBER = 12  # As JSON.
_INSTRUCTED = "Instruct: Given a question, retrieve passages that answer it\nQuery: "
# What some models were trained to see before a question and before a passage, by their names.
_PREFIXES = (
    (r"qwen3|e5.*instruct", _INSTRUCTED, ""),
    (r"\be5\b", "query: ", "passage: "),
    (r"nomic", "search_query: ", "search_document: "),
    (r"gemma", "task: search result | query: ", "title: none | text: "),
    (r"arctic.*(2|v2)", "query: ", ""),
    (r"bge.*\ben\b|mxbai|arctic", "Represent this sentence for searching relevant passages: ", ""),
)


async def embed(
    work: Work, model: Model, inputs: BatchTexts, *, dimensions: int | None = None, base64: bool = False
) -> AsyncIterator[tuple[list[bytes], int]]:
    """Yields each batch's vectors as JSON, with its number of tokens. With a query, a vector is one score."""
    async with model.lease(work.requester) as client:
        if dimensions and dimensions > model.info.dimensions:
            message = (
                f"This model's vectors have {model.info.dimensions} dimensions. Ask for that many or fewer."
            )
            raise HearthError(message, param="dimensions")
        for batch in await work.call_leased(model, client, inputs):
            operation = Embed(batch, dimensions, base64, work.requester.background)
            vectors = await work.call_leased(model, client, operation)
            yield vectors, sum(len(tokens) for tokens in batch)


async def embed_for_app(
    work: Work, model: Model, inputs: BatchTexts, *, dimensions: int | None = None, base64: bool = False
) -> tuple[list[bytes], int]:
    """The vectors, and the tokens that the caller is charged for them."""
    count = len(inputs.texts)
    numbers = model.info.dimensions if inputs.query is None else 1
    usage = Usage()
    vectors: list[bytes] = []
    work.show_progress(lambda: {"model": model.name, "prompt_done": len(vectors), "prompt_total": count})
    await work.reserve_memory(count * numbers * _BYTES_A_NUMBER)
    await work.reserve_tokens(count * model.context)
    try:
        async for batch, tokens in embed(work, model, inputs, dimensions=dimensions, base64=base64):
            vectors += batch
            usage.prefill_tokens += tokens
    finally:
        work.charge(usage)
    return vectors, usage.prefill_tokens


async def embed_for_search(work: Work, model: Model, inputs: BatchTexts) -> list[bytes]:
    """A step of other work, so it is not charged. Vectors come as base64, and a reranker's scores as JSON."""
    batches = embed(work, model, inputs, base64=inputs.query is None)
    return [vector async for batch, _ in batches for vector in batch]


def prefixes_of(model: Model) -> tuple[str, str]:
    """The prefixes that the model expects before a question and before a passage."""
    name = f"{model.entry.source} {model.entry.file.path.name}".lower().replace("_", "-")
    for pattern, query_prefix, passage_prefix in _PREFIXES:
        if re.search(pattern, name):
            return query_prefix, passage_prefix
    return "", ""


def from_0_to_1(model: Model, score: float) -> float:
    """A reranker's score. Qwen's is a probability already, and the others' are logits."""
    if str(model.info.metadata.get("general.architecture")).startswith("qwen"):
        return score
    return (1 + math.tanh(score / 2)) / 2  # The sigmoid, in a form that cannot overflow.
