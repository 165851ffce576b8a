"""Asks the owner's SearXNG. This is the only address that is fetched: no redirect or result is followed."""

import http.client
import socket
import threading
from contextlib import closing, suppress
from urllib.parse import urlencode, urlsplit

import orjson

from hearthd.errors import HearthError

SECONDS = 8.0
_REPLY_BYTES = 2 << 20
_QUESTION_CHARACTERS = 400
_REFUSALS = (
    (403, "it refuses JSON. Its owner adds json to `search.formats` in its settings.yml"),
    (429, "it limits requests. Its owner turns `server.limiter` off"),
)


def search_web(address: str, question: str) -> list[tuple[str, str, str]]:
    """Each result's title, address and text. It blocks. An error's words follow "because"."""
    url = urlsplit(address)
    # To SearXNG a word that begins with one of these picks an engine or a language, or asks for a redirect.
    words = " ".join(word.lstrip("!:?<") for word in question[:_QUESTION_CHARACTERS].split())
    target = f"{url.path.rstrip('/').removesuffix('/search')}/search?{url.query}{'&' * bool(url.query)}"
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(kind(url.netloc, timeout=SECONDS)) as connection:
            connection.request("GET", target + urlencode({"q": words, "format": "json"}))
            status, body = _reply(connection)
    except TimeoutError:
        raise HearthError("the search engine took too long") from None
    except (OSError, http.client.HTTPException):
        raise HearthError("the search engine cannot be reached") from None
    if status != 200:
        raise HearthError(dict(_REFUSALS).get(status, f"the search engine gave status {status}"))
    try:
        found = [
            tuple(" ".join(str(each.get(name) or "").split()) for name in ("title", "url", "content"))
            for each in orjson.loads(body)["results"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise HearthError("--search-url does not answer as SearXNG does") from None
    return [(title, link, text) for title, link, text in found if link.startswith(("http://", "https://"))]


def _reply(connection: http.client.HTTPConnection) -> tuple[int, bytes]:
    """A socket's timeout is for each read, so a timer ends a reply that trickles."""
    late, sock = threading.Event(), connection.sock

    def give_up() -> None:
        late.set()
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    (timer := threading.Timer(SECONDS, give_up)).start()
    try:
        with connection.getresponse() as response:
            return response.status, response.read(_REPLY_BYTES)
    finally:
        timer.cancel()
        if late.is_set():
            raise TimeoutError
