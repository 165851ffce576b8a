"""Keys as the page shows them: a new one as a link and a QR code, and the others without their secrets."""

import itertools
from typing import Any
from urllib.parse import unquote

from pydantic import Field

from hearthd import installed
from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.http.body import Body
from hearthd.store.keys import Key, NewKey, made_by
from hearthd.store.people import Person
from hearthd.store.rules import KeyRules
from hearthd.store.sign_ins import INVITATION_DAYS, SignInStore, link_to


class Invitation(Body):
    name: str
    link_only: bool = False  # The key gets no secret, so whoever invites cannot use it.
    # What comes before the invitation in the link. Only the page knows its own address.
    link: str = Field("", max_length=500)


async def invitation(request: Request, body: Invitation, key: NewKey) -> dict[str, Any]:
    import segno

    ctx = request.app.ctx
    secret = await ctx.key_cache.change(SignInStore(ctx.database).invite, key.hash)
    link = body.link + secret if body.link else link_to(ctx.url, secret)
    rows = ["".join(map(str, row)) for row in segno.make(link, micro=False).matrix]
    return {
        "name": key.name,
        "person": key.person.name,
        "key": key.secret or None,
        "link": link,
        "days": INVITATION_DAYS,
        "qr": rows,
    }


def way_back(request: Request, person: Person, *, admin: bool = False) -> str:
    """The command that lets someone in again who has no key left."""
    taken = {key.name for key in request.app.ctx.key_cache.keys.values()}
    names = (f"device {number}" for number in itertools.count(1))
    name = next(name for name in names if name not in taken)
    flags = ["--admin"] if admin else []
    return installed.command(request.settings, "key", "add", name, "--person", person.name, *flags)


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
    return {
        "name": key.name,
        "created": key.created,
        "expired": key.expired,
        "link_only": not key.has_secret,
        "claimed": request.app.ctx.key_cache.is_claimed(key),
        "made": made,
        **rules,
    }
