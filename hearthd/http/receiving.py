"""Reads a request's body from its connection, once the gate has let it in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, cast

from hearthd import limits
from hearthd.errors import HearthError
from hearthd.http.request import Request


def body_size(request: Request) -> int:
    """The most bytes that the body can have. A chunked body declares no size, so it gets the limit."""
    if not (request.stream and request.stream.request_body):
        return 0
    length = request.headers.get("content-length", "")
    if length.isdecimal() and "transfer-encoding" not in request.headers:
        return int(length)
    return limits.BODY_BYTES


async def receive_body(request: Request) -> None:
    if request.stream and request.stream.request_body:
        async with _in_time(request):
            await request.receive_body()  # type: ignore[no-untyped-call]
        _watch_for_leaving(request)


async def chunks_of(request: Request, most: int) -> AsyncIterator[bytes]:
    """For a route that reads its own body. The timeout is for each chunk, so the whole may take long."""
    stream: Any = request.stream
    stream.request_max_size = most
    while True:
        async with _in_time(request):
            chunk = await stream.read()
        if not chunk:
            break
        yield chunk
    _watch_for_leaving(request)


@contextlib.asynccontextmanager
async def _in_time(request: Request) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            yield
    except TimeoutError:
        request.close_afterwards()
        message = f"The request's body took more than {limits.BODY_SECONDS} seconds to arrive."
        raise HearthError(message, status=408, code="timeout") from None


def _watch_for_leaving(request: Request) -> None:
    """Sanic stops reading when a large body fills its buffer, and would never see the client leave."""
    cast(asyncio.Transport, request.transport).resume_reading()


def vouch_for(request: Request) -> None:
    """Marks the request's connection as having shown a key. Strangers' connections are dropped first."""
    request.app.ctx.connections.strangers.pop(request.protocol, None)
