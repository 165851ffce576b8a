"""CORS for the listed origins: sanic-ext's, with its gaps filled."""

import re
from collections.abc import Sequence
from typing import Any

from sanic import Sanic
from sanic.response import BaseHTTPResponse
from sanic_ext import Extend
from sanic_ext.extensions.http.extension import HTTPExtension

from hearthd.http.request import Request

_METHODS = ("GET", "POST", "HEAD", "DELETE", "PATCH")


def origin_pattern(origin: str) -> re.Pattern[str]:
    """`*` is any origin, and a port of `*` is any port."""
    if origin == "*":
        return re.compile(".+")
    host = origin.removesuffix(":*")
    port = r"(:\d+)?" if origin.endswith(":*") else ""
    return re.compile(re.escape(host) + port + r"\Z")


def install_cors(app: Sanic[Any, Any], origins: Sequence[str]) -> None:
    app.config.update(
        CORS_ORIGINS=[origin_pattern(origin) for origin in origins],
        CORS_ALWAYS_SEND=False,
        CORS_EXPOSE_HEADERS=["retry-after", "x-request-id", "x-dropped-messages", "x-dropped-tokens"],
        HTTP_ALL_METHODS=False,
        # sanic-ext would add these routes one by one, and compile a router for each, which slows the start.
        HTTP_AUTO_HEAD=False,
        HTTP_AUTO_OPTIONS=False,
        CORS_AUTOMATIC_OPTIONS=False,
    )
    Extend(app, extensions=[HTTPExtension], built_in_extensions=False)
    app.register_middleware(_complete, "response", priority=1)  # After sanic-ext's own.


def _complete(request: Request, response: BaseHTTPResponse) -> None:
    headers = response.headers
    headers["vary"] = "origin, accept, accept-encoding"
    if request.method == "OPTIONS" and "access-control-allow-origin" in headers:
        # A wildcard would not cover Authorization, and a fixed list breaks with each new SDK header.
        asked = re.findall(r"[\w-]+", request.headers.get("access-control-request-headers", ""), re.ASCII)
        headers["access-control-allow-headers"] = ", ".join(asked)
        headers["access-control-allow-methods"] = ", ".join(_METHODS)
        headers["access-control-max-age"] = "7200"
        headers["access-control-allow-private-network"] = "true"
