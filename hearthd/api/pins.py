"""The routes that set a PIN and take one. serving/pins.py has the scheme."""

import re
from dataclasses import replace

from sanic import HTTPResponse

from hearthd.api.context import Request
from hearthd.errors import HearthError
from hearthd.http.body import Body, read_object, validate
from hearthd.http.stream import json_reply
from hearthd.serving import pins
from hearthd.store.keys import KeyStore, hash_key
from hearthd.store.people import PeopleStore


class _Pin(Body):
    pin: str = ""
    new: str = ""  # Empty takes the PIN away.


async def unlock(request: Request) -> HTTPResponse:
    caller = request.caller
    request.session.pin_tries.check(caller.person, validate(_Pin, read_object(request)).pin)
    return json_reply({"unlock": pins.unlock_token(caller.person, caller.key)})


async def change(request: Request) -> HTTPResponse:
    caller = request.caller
    body = validate(_Pin, read_object(request))
    if not caller.key.created or caller.key.api_key:
        message = "A PIN needs a link of your own. Ask whoever runs this server for one."
        raise HearthError(message, status=403, code="needs_key")
    if body.new and not re.fullmatch(r"\d{4,12}", body.new):
        raise HearthError("A PIN is 4 to 12 digits.", param="new")
    request.session.pin_tries.check(caller.person, body.pin)
    pin_hash = pins.hash_pin(body.new) if body.new else ""
    person = replace(caller.person, pin=pin_hash)
    await request.app.ctx.key_cache.change(PeopleStore(request.app.ctx.database).set_pin, person, person.pin)
    return json_reply({"unlock": pins.unlock_token(person, caller.key)})


async def browser_key(request: Request) -> HTTPResponse:
    """This route needs no PIN, since the stand-in can do less than the key that asks for it."""
    key = request.caller.key
    secret = next((offered for offered in request.offered_keys if hash_key(offered) == key.hash), None)
    if not (secret and request.caller.person.pin):
        return json_reply({"key": None})
    stand_in = pins.browser_secret(secret)
    store = KeyStore(request.app.ctx.database)
    if not key.browser:
        await request.app.ctx.key_cache.change(store.change, key.name, {"browser": hash_key(stand_in)})
    return json_reply({"key": stand_in})
