"""Shares the worker threads between keys, so that one key's large prompts cannot hold up another's."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from hearthd.errors import HearthError, unavailable
from hearthd.http.context import Request
from hearthd.runtime.engine.engine import shutting_down

T = TypeVar("T")

_THREADS_A_KEY = 2
_SPARE_PLACES = 16  # Beyond the engine's queue, for tokenizing and counting.


@dataclass
class KeyLimiter:
    threads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_THREADS_A_KEY))
    waiting: int = 0


def busy() -> HearthError:
    return unavailable("The server is busy and its queue is full. Try again shortly.", "server_busy", 2)


async def off_loop(request: Request, work: Callable[[], T]) -> T:
    """For work that uses the vocabulary."""
    service = request.service
    limiter = request.app.ctx.key_limiters.setdefault(request.caller.owner, KeyLimiter())
    if limiter.waiting >= service.require_ready().parallel + service.options.queue + _SPARE_PLACES:
        raise busy()
    limiter.waiting += 1
    try:
        await limiter.threads.acquire()
    finally:
        limiter.waiting -= 1
    if service.stopping:
        limiter.threads.release()
        raise shutting_down()
    running = asyncio.get_running_loop().run_in_executor(service.workers, work)

    def release(done: asyncio.Future[T]) -> None:
        limiter.threads.release()
        if not done.cancelled():
            done.exception()  # Or asyncio logs it when the client has gone.

    # A thread cannot be cancelled, so it keeps its place in the lane even if the client leaves.
    running.add_done_callback(release)
    return await asyncio.escaper(running)
