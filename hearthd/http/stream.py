"""Writes replies: whole, or as a stream of SSE events or JSON lines."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import orjson
from sanic import HTTPResponse

from hearthd.errors import HearthError
from hearthd.http.errors import explain
from hearthd.http.request import Request

SSE = "text/event-stream"
NDJSON = "application/x-ndjson"

Frames = AsyncGenerator[bytes, None]


def json_reply(data: Any, status: int = 200) -> HTTPResponse:
    return HTTPResponse(orjson.dumps(data), status, content_type="application/json")


def event(data: Any, name: str | None = None) -> bytes:
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + orjson.dumps(data) + b"\n\n"


def comment(data: Any) -> bytes:
    return b": " + orjson.dumps(data) + b"\n\n"


def line(data: Any) -> bytes:
    return orjson.dumps(data, option=orjson.OPT_APPEND_NEWLINE)


async def write_stream(
    request: Request, frames: Frames, on_error: Callable[[HearthError], bytes], content_type: str = SSE
) -> None:
    """Each frame goes out whole: some pages parse every read on its own."""
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    response = await request.respond(headers=headers, content_type=content_type)
    assert response is not None
    if request.method == "HEAD":
        await frames.aclose()
        return  # Sanic sends the headers. It would fail on any further send.
    try:
        async with aclosing(frames):
            async for frame in frames:
                await response.send(frame)
    except Exception as error:
        # The status line has gone, so without this a failure would look like a finished answer.
        await response.send(on_error(explain(error)))
    if request.app.ctx.connections.closing:
        request.close_afterwards()  # An open connection would hold up the exit.
    await response.send(b"", end_stream=True)
