"""One log line for each request. It holds neither keys nor message text."""

import logging
import time

from sanic.response import BaseHTTPResponse

from hearthd.http.context import Request
from hearthd.protocol.updates import Usage

log = logging.getLogger("hearthd.requests")

# Monitors and the page call these so often that they are logged only at debug level.
_ROUTINE = ("/health", "/metrics", "/markdown", "/web/")


def log_request(request: Request, outcome: object, usage: Usage | None = None) -> None:
    # A path that no route knows could hold anything, a pasted key too.
    path = request.path if request.route and not request.match_info else _route_of(request)
    name = request.ctx.caller.name if request.ctx.caller else None
    line = f"{request.ctx.id} {request.ip} key={name!r} {ascii(request.method[:10])[1:-1]} {path} {outcome}"
    if usage:
        line += f" prompt={usage.prompt_tokens} cached={usage.cached_tokens} answer={usage.completion_tokens}"
    routine = request.method == "OPTIONS" or (path.startswith(_ROUTINE) and outcome in (200, 304, 503))
    log.log(
        logging.DEBUG if routine else logging.INFO, "%s %.2fs", line, time.monotonic() - request.ctx.started
    )


def _route_of(request: Request) -> str:
    if request.route:
        return f"/{request.route.path}"
    return (
        request.path
        if tuple(request.path[1:].split("/")) in request.app.router.routes_static
        else "(no route)"
    )


def finish_reply(request: Request, response: BaseHTTPResponse) -> None:
    response.headers.update(request.ctx.headers)
    response.headers["x-request-id"] = request.ctx.id
    response.headers["x-content-type-options"] = "nosniff"
    if not request.ctx.logged:
        request.ctx.logged = True
        log_request(request, response.status)
