"""Keys as the page shows them: a new one as a link and a QR code, and the others without their secrets."""

from typing import Any
from urllib.parse import unquote

from pydantic import Field

from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.http.body import Body
from hearthd.store.keys import Key, NewKey, made_by
from hearthd.store.rules import KeyRules


class Invitation(Body):
    name: str
    link: str = Field("", max_length=500)  # What comes before the key. Only the page knows its own address.


def invitation(request: Request, body: Invitation, key: NewKey) -> dict[str, Any]:
    import segno

    link = (body.link or f"{request.app.ctx.url}/#key=") + key.secret
    rows = ["".join(map(str, row)) for row in segno.make(link, micro=False).matrix]
    return {"name": key.name, "person": key.person.name, "key": key.secret, "link": link, "qr": rows}


def keys_of(request: Request, person: str) -> list[Key]:
    """The person's stored keys that are not revoked."""
    keys = request.app.ctx.key_cache.keys.values()
    return [key for key in keys if key.person == person and key.created and not key.revoked]


def key_named(keys: list[Key], name: str) -> Key:
    for key in keys:
        if key.name == unquote(name):
            return key
    raise HearthError("There is no such key. It may have been revoked.", status=404, code="not_found")


def describe_key(request: Request, key: Key) -> dict[str, Any]:
    made = made_by(key, request.app.ctx.key_cache.keys.values())
    rules = {name: getattr(key, name) for name in KeyRules.model_fields}
    return {"name": key.name, "created": key.created, "expired": key.expired, "made": made, **rules}
