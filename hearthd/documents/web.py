"""Asks the owner's SearXNG. This is the only address that is fetched: no redirect or result is followed."""

import asyncio
import ssl

import httpx2
import orjson

from hearthd.errors import HearthError

SECONDS = 8.0
_REPLY_BYTES = 2 << 20
_QUESTION_CHARACTERS = 400
_REFUSALS = (
    (403, "it refuses JSON. Its owner adds json to `search.formats` in its settings.yml"),
    (429, "it limits requests. Its owner turns `server.limiter` off"),
)


async def search_web(address: str, question: str) -> list[tuple[str, str, str]]:
    """Each result's title, address and text. An error's message is worded to follow "because"."""
    # To SearXNG a word that begins with one of these picks an engine or a language, or asks for a redirect.
    words = " ".join(word.lstrip("!:?<") for word in question[:_QUESTION_CHARACTERS].split())
    try:
        url = httpx2.URL(address)
        path = url.path.rstrip("/").removesuffix("/search") + "/search"
        async with asyncio.timeout(SECONDS):
            status, body = await _fetch(
                url.copy_with(path=path).copy_merge_params({"q": words, "format": "json"})
            )
    except TimeoutError:
        raise HearthError("the search engine took too long") from None
    except (httpx2.HTTPError, httpx2.InvalidURL):
        raise HearthError("the search engine cannot be reached") from None
    if status != 200:
        raise HearthError(dict(_REFUSALS).get(status, f"the search engine gave status {status}"))
    try:
        results = [
            (_field(result, "title"), _field(result, "url"), _field(result, "content"))
            for result in orjson.loads(body)["results"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise HearthError("the search engine does not answer as SearXNG does") from None
    return [(title, link, text) for title, link, text in results if link.startswith(("http://", "https://"))]


def _field(result: dict[str, object], name: str) -> str:
    """A field of a search result, as one line of text."""
    return " ".join(str(result.get(name) or "").split())


async def _fetch(url: httpx2.URL) -> tuple[int, bytes]:
    """The status, and as much of the body as a real SearXNG reply can have."""
    request = httpx2.Request("GET", url, headers={"Accept-Encoding": "identity"})
    body = b""
    # A bare transport follows no redirect, and uses no proxy that the environment names for downloads.
    async with httpx2.AsyncHTTPTransport(verify=ssl.create_default_context()) as transport:
        response = await transport.handle_async_request(request)
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > _REPLY_BYTES:
                break
    return response.status_code, body
