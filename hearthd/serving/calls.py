"""Calls a model for a caller. Each person has only a few calls in it, so none can hold up the others."""

import asyncio
from typing import TypeVar

from hearthd.hosting.client import ModelClient
from hearthd.hosting.model import Model
from hearthd.protocol.messages import Operation
from hearthd.serving.admission import Work

T = TypeVar("T")


async def call_model(work: Work, model: Model, operation: Operation[T]) -> T:
    """For work that needs the model for this one call."""
    async with model.lease(work.requester) as client:
        return await call_leased(work, model, client, operation)


async def call_leased(
    work: Work, model: Model, client: ModelClient, operation: Operation[T], call_id: int | None = None
) -> T:
    assert work.purpose != "other", "a route that uses a model must declare its work"
    admission = work.admission

    def may_go() -> bool:
        work.raise_if_aborted()
        own = sum(kind == model.kind and work.waits_for(other) for other, kind in admission.calls.values())
        return own < (1 if work.purpose == "read-ahead" else model.supervisor.kind.calls_at_once)

    def done(result: asyncio.Future[T]) -> None:
        del admission.calls[result]
        admission.wake()
        if not result.cancelled():
            result.exception()  # Or asyncio logs it when the caller has left.

    await admission.until(may_go)
    result = client.call(operation, call_id)
    admission.calls[result] = work, model.kind
    result.add_done_callback(done)
    work.outlast(result)
    # A prompt thread cannot be stopped, so its call counts against the person even if the caller leaves.
    return await (result if operation.runs_model else asyncio.shield(result))
