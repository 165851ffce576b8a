"""Serves the chat page's files, and renders its Markdown."""

import hashlib
import re
import zlib
from functools import cache
from importlib import resources

from sanic import HTTPResponse, NotFound

from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate

MARKDOWN_CHARACTERS = 100_000
_GZIP = 31  # zlib's number for that format.

_TYPES = {
    "css": "text/css; charset=utf-8",
    "js": "text/javascript; charset=utf-8",
    "json": "application/manifest+json",
    "png": "image/png",
    "svg": "image/svg+xml; charset=utf-8",
}


class _Markdown(Body):
    text: str


async def markdown(request: Request) -> HTTPResponse:
    text = validate(_Markdown, read_object(request)).text
    if len(text) > MARKDOWN_CHARACTERS:
        message = f"text: it may have {MARKDOWN_CHARACTERS:,} characters. Send it in parts."
        raise HearthError(message, status=413, code="too_large", param="text")
    return HTTPResponse(await request.app.ctx.renderer.render(text), content_type="application/json")


def is_wanted(request: Request) -> bool:
    """Browsers ask for HTML by name. Programs send */*, and Java's default adds a bare `*` to its list."""
    accepted = [part.partition(";")[0].strip() for part in request.headers.get("accept", "").split(",")]
    return "text/html" in accepted and "*" not in accepted


def index(request: Request) -> HTTPResponse:
    # The file expects its neighbours beside it, as they are on a static host.
    html = _files()["index.html"].replace(b'="./', b'="./web/')
    # The file carries its own policy, for static hosts too. Only a header can forbid framing.
    policy = re.findall(r'"Content-Security-Policy" content="([^"]+)"', html.decode())[0]
    response = _reply(request, html, "text/html; charset=utf-8")
    response.headers["content-security-policy"] = " ".join(policy.split()) + "; frame-ancestors 'none'"
    return response


async def web_file(request: Request, name: str) -> HTTPResponse:
    kind = _TYPES.get(name.rpartition(".")[2])
    if kind is None or name not in _files():
        raise NotFound
    return _reply(request, _files()[name], kind)


@cache
def _files() -> dict[str, bytes]:
    """Read together, so that an upgrade on disk cannot give a browser half of each version."""
    folder = resources.files("hearthd") / "web"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def _reply(request: Request, content: bytes, kind: str) -> HTTPResponse:
    tag = f'"{hashlib.sha256(content).hexdigest()[:20]}"'
    headers = {"etag": f"W/{tag}", "cache-control": "no-cache"}  # Weak, since it is the same when compressed.
    if tag in request.headers.get("if-none-match", ""):
        return HTTPResponse(status=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        content = zlib.compress(content, wbits=_GZIP)
        headers["content-encoding"] = "gzip"
    return HTTPResponse(content, headers=headers, content_type=kind)
