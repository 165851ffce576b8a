"""The routes by which a browser signs in and out. store/sign_ins.py has the scheme."""

import time
from typing import Any

from pydantic import Field
from sanic import HTTPResponse

from hearthd.api.context import Request
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.store.keys import hash_key
from hearthd.store.sign_ins import SIGN_IN_PREFIX, SignInStore, used_invitation

_OWN_INVITATION_SECONDS = 600  # Enough to get past a browser's warning about the certificate.


class _SignIn(Body):
    invitation: str
    # The browser chooses it, so that it can ask again if the reply is lost.
    secret: str | None = Field(None, pattern=f"^{SIGN_IN_PREFIX}[0-9a-f]{{48}}$")


class _SignOut(Body):
    browser: str


class _Handover(Body):
    draft: dict[str, Any]


async def sign_in(request: Request) -> HTTPResponse:
    """Without `secret`, it only says whose invitation this is, and the invitation stays usable."""
    body = validate(_SignIn, read_object(request))
    key_cache = request.app.ctx.key_cache
    await key_cache.refresh()
    repeated = key_cache.find_sign_in(body.secret) if body.secret else None
    invitation = key_cache.sign_ins.get(hash_key(body.invitation))
    is_open = invitation and invitation.expires and invitation.expires > time.time()
    found = repeated or (invitation if is_open else None)
    key = key_cache.keys.get(found.key) if found else None
    if not found or not key or key.revoked or key.expired:
        raise used_invitation()
    person = key_cache.person_of(key)
    reply = {"id": person.id, "name": person.name}
    if body.secret:
        if not repeated:
            await key_cache.change(SignInStore(request.app.ctx.database).accept, found, body.secret)
        reply["browser"] = found.browser
    return json_reply(reply)


async def sign_out(request: Request) -> HTTPResponse:
    """It needs no key, so that a browser which is offline can forget its secret at once, and ask later."""
    browser = validate(_SignOut, read_object(request)).browser
    key_cache = request.app.ctx.key_cache
    await key_cache.refresh()
    if any(sign_in.browser == browser for sign_in in key_cache.sign_ins.values()):
        await key_cache.change(SignInStore(request.app.ctx.database).sign_out, browser)
    return json_reply({})


async def invite_own_browser(request: Request) -> HTTPResponse:
    """For a browser that trades a key for a sign-in, or goes to HTTPS. A PIN still guards what it gets."""
    caller = request.caller
    caller.require_key()
    invitation = await request.app.ctx.key_cache.change(
        SignInStore(request.app.ctx.database).invite,
        caller.key.hash,
        browser=caller.sign_in.browser if caller.sign_in else "",
        seconds=_OWN_INVITATION_SECONDS,
    )
    return json_reply({"invitation": invitation})


async def leave_draft(request: Request) -> HTTPResponse:
    """Holds a draft while its browser goes to HTTPS. In the address, it would stay in the history."""
    request.caller.require_key()
    request.session.handover = validate(_Handover, read_object(request)).draft
    return json_reply({})


async def take_draft(request: Request) -> HTTPResponse:
    draft = request.session.handover
    request.session.handover = None
    return json_reply({"draft": draft})
