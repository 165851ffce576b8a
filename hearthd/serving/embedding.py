"""Texts to vectors, or to a reranker's scores."""

from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.protocol.messages import BatchTexts, Embed
from hearthd.protocol.updates import Usage
from hearthd.serving.admission import Work
from hearthd.serving.calls import call_leased

_BYTES_A_NUMBER = 12  # As JSON.


async def embed(
    work: Work, model: Model, inputs: BatchTexts, *, dimensions: int | None = None, base64: bool = False
) -> tuple[list[bytes], int]:
    """Each text's vector as JSON, and how many tokens they took. With a query, a vector is one score."""
    count, usage = len(inputs.texts), Usage()
    vectors: list[bytes] = []
    work.describe = lambda: {"model": model.name, "prompt_done": len(vectors), "prompt_total": count}
    await work.reserve_memory(
        _BYTES_A_NUMBER * count * (model.info.dimensions if inputs.query is None else 1)
    )
    await work.reserve_tokens(count * model.context)
    try:
        async with model.lease(work.requester) as client:
            if (dimensions or 0) > (most := model.info.dimensions):
                message = f"This model's vectors have {most} dimensions. Ask for that many or fewer."
                raise HearthError(message, param="dimensions")
            batches = await call_leased(work, model, client, inputs)
            work.keep_tokens(sum(len(tokens) for batch in batches for tokens in batch))
            for batch in batches:
                usage.prefill_tokens += sum(map(len, batch))
                operation = Embed(batch, dimensions, base64, work.requester.background)
                vectors += await call_leased(work, model, client, operation)
    finally:
        work.charge(usage)
    return vectors, usage.prefill_tokens


async def embed_for_search(work: Work, model: Model, inputs: BatchTexts) -> list[bytes]:
    """A step of other work, so it is not charged. Vectors come as base64, and a reranker's scores as JSON."""
    vectors: list[bytes] = []
    async with model.lease(work.requester) as client:
        for batch in await call_leased(work, model, client, inputs):
            operation = Embed(batch, None, inputs.query is None, work.requester.background)
            vectors += await call_leased(work, model, client, operation)
    return vectors
