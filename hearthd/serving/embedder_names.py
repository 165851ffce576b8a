"""A name that one embedding model has answered is never answered by another.

An app keeps vectors in its index, and another model's would match them only by chance, with no error.
"""

import asyncio
import logging
import shlex

from hearthd.errors import HearthError
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.models.catalog import changing, normal
from hearthd.serving.work import Work
from hearthd.store.catalog import read_catalog
from hearthd.store.database import Database
from hearthd.store.watcher import DatabaseWatcher

log = logging.getLogger("hearthd.models")

_MOST_NAMES = 1000
_NAME_CHARACTERS = 200


class EmbedderNames:
    def __init__(self, database: Database, watcher: DatabaseWatcher, host: ModelHost) -> None:
        self._database = database
        self._host = host
        self._saved: dict[str, str] = {}  # The id of the weights, by name.
        self._unsaved: dict[str, str] = {}  # The same, while they are written or the disk is full.
        self._follower = watcher.follow("names of embedding models", self._reread)

    async def choose(self, work: Work, name: str) -> Model:
        """The model that has answered under this name before, or else the one that any request would get."""
        await self._follower.catch_up()
        model = work.allowed_models.choose(name, "embedding")
        is_own_name = self._host.named(name) is model
        weights = self._weights_for(name)
        if not weights and len(self._saved) >= _MOST_NAMES and not is_own_name:
            raise self._host.not_found(name, "embedding")
        if not weights:
            return model
        for candidate in (model, *work.allowed_models.in_order()):
            if candidate.info.file.weights_id == weights:
                return candidate
        if is_own_name:
            return model  # The model's file may be missing or restored, which only loading will show.
        raise _changed(name)

    async def confirm(self, name: str, model: Model) -> None:
        """Ties the name to the model's weights. Call it after the vectors are made, before they are sent."""
        weights = model.info.file.weights_id
        if earlier := self._weights_for(name):
            if earlier != weights:
                raise _changed(name)
            return
        self._unsaved[_key(name)] = weights
        names = dict(self._unsaved)
        try:
            await asyncio.to_thread(self._save, names)
        except HearthError as error:
            log.warning("It is not saved yet which embedding model an app uses: %s", error)
            return
        await self._follower.reload()
        for saved in names:
            self._unsaved.pop(saved, None)

    def _weights_for(self, name: str) -> str | None:
        return self._saved.get(_key(name)) or self._unsaved.get(_key(name))

    def _save(self, names: dict[str, str]) -> None:
        with changing(self._database) as saved:
            saved.embedders = names | saved.embedders

    async def _reread(self) -> None:
        def read() -> dict[str, str]:
            with self._database.reading() as db:
                saved = read_catalog(db)
            return saved.embedders if saved else {}

        self._saved = await asyncio.to_thread(read)


def _key(name: str) -> str:
    return normal(name)[:_NAME_CHARACTERS]


def _changed(name: str) -> HearthError:
    cause = (
        f"The embedding model that answered as {_key(name)!r} is gone, and another's vectors would not match "
        "the ones that you have. Build the index again, under another model's own name."
    )
    command = f"python app.py model forget {shlex.quote(_key(name))}"
    fix = f"The owner can add it back, or free the name with `{command}`."
    return HearthError(cause, owner_fix=fix, status=404, code="model_not_found", param="model")
