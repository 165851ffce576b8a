"""Shares a model's prompt threads, so that one person's large prompts cannot hold up another's."""

import asyncio
from typing import TypeVar

from hearthd.hosting.client import ModelClient
from hearthd.hosting.model import Model
from hearthd.http.context import Request
from hearthd.protocol.messages import Operation

T = TypeVar("T")


class _Threads(asyncio.Semaphore):
    """One person's."""

    def __init__(self) -> None:
        super().__init__(2)


async def call_model(request: Request, model: Model, operation: Operation[T]) -> T:
    """For a request that needs the model for this one call."""
    async with model.lease(request.caller.tenant) as client:
        return await call_in_turn(request, client, operation)


async def call_in_turn(
    request: Request, client: ModelClient, operation: Operation[T], call_id: int | None = None
) -> T:
    ticket, threads = request.ticket, request.app.ctx.state(_Threads, request.caller.owner)
    assert ticket.work != "other", "a route that uses a model must declare its work"
    await threads.acquire()

    def release(done: asyncio.Future[T]) -> None:
        threads.release()
        ticket.release()
        if not done.cancelled():
            done.exception()  # Or asyncio logs it when the client has gone.

    # The work cannot be cancelled, so it counts against the person even if the client leaves.
    ticket.hold()
    running = client.call(operation, call_id)
    running.add_done_callback(release)
    return await asyncio.shield(running)
