"""Shares a model's prompt threads between keys, so that one key's large prompts cannot hold up another's."""

import asyncio
from dataclasses import dataclass, field
from typing import TypeVar

from hearthd.errors import busy
from hearthd.http.context import Request
from hearthd.models.client import ModelClient
from hearthd.models.model import Model
from hearthd.protocol.messages import Operation

T = TypeVar("T")

_THREADS_A_KEY = 2
# A key may have as many calls waiting as the engine's queue holds, and this many more for tokenizing.
_SPARE_PLACES = 16


@dataclass
class KeyLimiter:
    threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_THREADS_A_KEY))
    waiting: int = 0


async def call_model(request: Request, model: Model, operation: Operation[T]) -> T:
    """For a request that needs the model for this one call."""
    async with model.lease(request.caller.tenant) as client:
        return await call_in_turn(request, model, client, operation)


async def call_in_turn(
    request: Request, model: Model, client: ModelClient, operation: Operation[T], call_id: int | None = None
) -> T:
    limiter = request.app.ctx.state(KeyLimiter, request.caller.owner)
    if limiter.waiting >= model.places + _SPARE_PLACES:
        raise busy()
    limiter.waiting += 1
    try:
        await limiter.threads.acquire()
    finally:
        limiter.waiting -= 1

    def release(done: asyncio.Future[T]) -> None:
        limiter.threads.release()
        if not done.cancelled():
            done.exception()  # Or asyncio logs it when the client has gone.

    # The work cannot be cancelled, so it counts against the key even if the client leaves.
    running = client.call(operation, call_id)
    running.add_done_callback(release)
    return await asyncio.shield(running)
