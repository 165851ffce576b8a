"""Who is making a request, and which models they may use."""

from dataclasses import dataclass

from hearthd.errors import HearthError
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.store.key_cache import KeyCache
from hearthd.store.keys import Key
from hearthd.store.people import Person
from hearthd.store.rules import NOTHING
from hearthd.store.sign_ins import SignIn


@dataclass(frozen=True)
class Caller:
    key: Key
    person: Person
    # Trusted without a key. An address is not an identity, so such a caller gets no stored chats.
    by_address: bool = False
    locked: bool = False  # Their PIN is needed for this request, and has not been given.
    sign_in: SignIn | None = None  # If a browser sent that in place of the key.

    def require_key(self) -> None:
        if self.by_address:
            message = "This needs a key. Open your link, or ask the server's owner for one."
            raise HearthError(message, status=403, code="needs_key")

    def require_admin(self) -> None:
        if not self.key.admin:
            message = (
                "Only an admin may add or remove models. The owner makes such a key with `key add NAME "
                "--admin`, or uses the `model` commands. The ollama command sends no key: it needs "
                "--trust-admin."
            )
            raise HearthError(message, status=403, code="admin_only")


def trusted_caller(key_cache: KeyCache, address: str, *, admin: bool = False) -> Caller:
    key = Key(f"({address})", "", admin=admin, person=f"({address})")
    return Caller(key, key_cache.person_of(key), by_address=True)


class AllowedModels:
    """The catalog as one person sees it."""

    def __init__(self, host: ModelHost, person: Person) -> None:
        self._host = host
        self._names = person.rules.models

    def allows(self, model: Model) -> bool:
        """Whoever may chat can also speak and search, unless the rule names models for that too."""
        named = [self._host.named(name) for name in self._names]
        if not named or model in named:
            return True
        named_kinds = {other.kind for other in named if other}
        return "chat" in named_kinds and model.kind not in named_kinds

    def in_order(self) -> list[Model]:
        return list(filter(self.allows, self._host.in_order()))

    async def listing(self) -> list[Model]:
        return list(filter(self.allows, await self._host.listing()))

    def find(self, name: str) -> Model | None:
        model = self._host.find(name)
        if model and not self.allows(model):
            raise self._refusal(model.name)
        return model

    def choose(self, name: object, kind: str) -> Model:
        """If the name leads to the default and that is not allowed, the first allowed model stands in."""
        model = self._host.choose(name, kind)
        if self.allows(model):
            return model
        stand_in = next((other for other in self.in_order() if other.kind == kind), None)
        if not stand_in or (isinstance(name, str) and self._host.find(name) is model):
            raise self._refusal(model.name)
        return stand_in

    def _refusal(self, name: str) -> HearthError:
        allowed = "no model" if NOTHING in self._names else f"only: {', '.join(self._names)}"
        message = f"You may not use {name}. The server's owner has allowed you {allowed}."
        return HearthError(message, status=403, code="model_not_allowed", param="model")
