"""Asks the owner's SearXNG. This is the only address that is fetched: no redirect or result is followed.

It runs in a helper process, so that the web process never holds an HTTP client.
"""

import asyncio
import ssl
from typing import Any

import orjson

from hearthd.child import Channel
from hearthd.errors import HearthError
from hearthd.helper import run_calls

SECONDS = 8.0
_REPLY_BYTES = 2 << 20
_QUESTION_CHARACTERS = 400
_REFUSALS = (
    (403, "it refuses JSON. Its owner adds json to `search.formats` in its settings.yml"),
    (429, "it limits requests. Its owner turns `server.limiter` off"),
)


def serve(channel: Channel) -> None:
    run_calls(channel)


def search_web(address: str, question: str, *, strict: bool) -> list[tuple[str, str, str]]:
    """Each result's title, address and text. An error's message is worded to follow "because".

    `strict` asks the engines to leave out all that is for adults. Otherwise they leave out only the worst.
    """
    # To SearXNG a word that begins with one of these picks an engine or a language, or asks for a redirect.
    words = " ".join(word.lstrip("!:?<") for word in question[:_QUESTION_CHARACTERS].split())
    status, body = asyncio.run(_fetch(address, {"q": words, "safesearch": "2" if strict else "1"}))
    if status != 200:
        raise HearthError(dict(_REFUSALS).get(status, f"the search engine gave status {status}"))
    try:
        reply = orjson.loads(body)
        results = _results_in(reply)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise HearthError("the search engine does not answer as SearXNG does") from None
    if not results and reply.get("unresponsive_engines"):
        raise HearthError("the sites that the search engine asks did not answer")
    return results


def _results_in(reply: dict[str, Any]) -> list[tuple[str, str, str]]:
    """A direct answer and an infobox come first. Wikipedia's summary comes only as an infobox."""
    results = []
    for given in reply.get("answers", ()):
        answer = given if isinstance(given, dict) else {"answer": given}  # Older versions give only the text.
        results.append(("The search engine's answer", _web_address(answer, "url"), _field(answer, "answer")))
    for box in reply.get("infoboxes", ()):
        facts = [f"{_field(fact, 'label')}: {_field(fact, 'value')}." for fact in box.get("attributes", ())]
        text = " ".join([_field(box, "content"), *facts]).strip()
        results.append((_field(box, "infobox"), _web_address(box, "id"), text))
    for result in reply["results"]:
        if link := _web_address(result, "url"):
            results.append((_field(result, "title"), link, _field(result, "content")))
    return results


def _web_address(result: dict[str, object], name: str) -> str:
    link = _field(result, name)
    return link if link.startswith(("http://", "https://")) else ""


def _field(result: dict[str, object], name: str) -> str:
    """A field of a search result, as one line of text."""
    return " ".join(str(result.get(name) or "").split())


async def _fetch(address: str, query: dict[str, str]) -> tuple[int, bytes]:
    """The status, and as much of the body as any true answer has."""
    import httpx2

    body = b""
    try:
        url = httpx2.URL(address)
        url = url.copy_with(path=url.path.rstrip("/").removesuffix("/search") + "/search")
        url = url.copy_merge_params(query | {"format": "json"})
        request = httpx2.Request("GET", url, headers={"Accept-Encoding": "identity"})
        # A bare transport follows no redirect, and uses no proxy that the environment names for downloads.
        transport = httpx2.AsyncHTTPTransport(verify=ssl.create_default_context())
        async with asyncio.timeout(SECONDS), transport:
            response = await transport.handle_async_request(request)
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _REPLY_BYTES:
                    break
    except TimeoutError:
        raise HearthError("the search engine took too long") from None
    except (httpx2.HTTPError, httpx2.InvalidURL):
        raise HearthError("the search engine cannot be reached") from None
    return response.status_code, body
