"""One log line for each request. It holds neither keys nor message text."""

import logging
import re
import time

from sanic.response import BaseHTTPResponse

from hearthd.http.request import Request
from hearthd.protocol.updates import Usage

log = logging.getLogger("hearthd.requests")

# Monitors and the page call these so often that they are logged only at debug level.
_POLLED = ("/health", "/metrics", "/web/", "/me", "/chats", "/admin/")
# Words that APIs use in paths. Any other part of an unknown path could be a pasted key, or a user's text.
_PLAIN_PART = re.compile(r"v\d|[a-z_]{1,24}(\.[a-z]{2,4})?|[a-z]{1,12}-[a-z]{1,12}")


def log_request(request: Request, outcome: object, usage: Usage | None = None) -> None:
    path = _path_of(request)
    method = ascii(request.method[:10])[1:-1]  # Escaped, without the quotes.
    line = f"{request.ctx.id} {request.ip} key={request.ctx.key_name!r} {method} {path} {outcome}"
    if usage:
        line += f" prompt={usage.prompt_tokens} cached={usage.cached_tokens} answer={usage.completion_tokens}"
    line += f" {time.monotonic() - request.ctx.started:.2f}s"
    if error := request.ctx.error:
        line += f" error={error.code}"
        if error.param:
            line += f" param={_plain(error.param, '.')}"
        if error.code == "missing_api_key" and request.headers.get("user-agent", "").startswith("ollama/"):
            line += " (the ollama command sends no key: let its address in with --trust-network)"
    polled = request.method == "GET" and path.startswith(_POLLED)
    routine = request.method == "OPTIONS" or ((polled or path == "/markdown") and outcome in (200, 304, 503))
    log.log(logging.DEBUG if routine else logging.INFO, "%s", line)


def _path_of(request: Request) -> str:
    if not request.route:
        return _plain(request.path, "/")
    return re.sub(r":\w+>", ">", f"/{request.route.path}")  # "<name:str>" becomes "<name>".


def _plain(text: str, separator: str) -> str:
    parts = text.split(separator)[:8]
    return separator.join(
        part if _PLAIN_PART.fullmatch(part) or re.fullmatch(r"[0-9]{0,4}", part) else "…" for part in parts
    )


def finish_reply(request: Request, response: BaseHTTPResponse) -> None:
    response.headers.update(request.ctx.headers)
    response.headers["x-request-id"] = request.ctx.id
    response.headers["x-content-type-options"] = "nosniff"
    if request.ctx.key_name:  # A shared browser must not keep one person's replies for the next.
        response.headers.setdefault("cache-control", "no-store")
    request.ctx.status = response.status
    if not request.ctx.has_work:
        log_request(request, response.status)
