"""The models that are served now, and their supervisors. It follows the catalog as that changes."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.hosting.model import Model
from hearthd.hosting.resources import SharedResources
from hearthd.hosting.status import Row
from hearthd.hosting.supervisor import Supervisor
from hearthd.models.shelf.catalog import Entry, find_entry, normal
from hearthd.models.shelf.processes import processes, settings_for
from hearthd.protocol.messages import Kind, Loading, ProcessSpec
from hearthd.protocol.stats import Stats
from settings import Settings

log = logging.getLogger("hearthd.models")


class Roster:
    def __init__(self, settings: Settings, on_loading: Callable[[Loading], None]) -> None:
        self._settings = settings
        self._on_loading = on_loading
        self._supervisors: dict[str, Supervisor] = {}
        self._retired: list[Supervisor] = []
        self.resources = SharedResources(settings)
        self.models: dict[str, Model] = {}
        self.defaults: dict[Kind, Model] = {}
        self.first_default: Path | None = None
        self.last_used: dict[str, float] = {}
        # Counters must never fall, so those of models that have been removed are kept.
        self.past_stats = Stats()
        self.past_failures: Counter[str] = Counter()

    @property
    def entries(self) -> list[Entry]:
        return [model.entry for model in self.models.values()]

    def find(self, name: str) -> Model | None:
        if model := self.models.get(normal(name)):
            return model
        entry = find_entry(self.entries, name)
        return self.models[normal(entry.name)] if entry else None

    def in_order(self) -> list[Model]:
        """The default chat model is first, because many clients take the first."""
        defaults = list(self.defaults.values())
        return sorted(self.models.values(), key=lambda model: (model.kind != "chat", model not in defaults))

    def rows(self) -> list[Row]:
        return [
            model.row(
                default=self.defaults.get(model.kind) is model, last_used=self.last_used.get(model.name)
            )
            for model in self.in_order()
        ]

    def serve(self, entries: list[Entry], defaults: dict[Kind, Entry]) -> None:
        memory = self.resources.memory
        planned_around = memory.planned_around()
        wanted = processes(entries, self._settings, self.first_default)
        for key in self._supervisors.keys() - wanted.keys():
            gone = self._supervisors.pop(key)
            message = (
                f"{gone.spec.file.name} was removed or changed while this request waited. Send it again."
            )
            gone.retire(HearthError(message, status=503, code="model_unavailable", retry_after=1))
            self._retired.append(gone)
        models = {}
        for key, process in wanted.items():
            supervisor = self._supervisor(key, process.spec)
            supervisor.pinned, supervisor.idle_seconds = process.pinned, process.idle_seconds
            supervisor.essential = process.pinned or defaults.get("chat") in process.entries
            for entry in process.entries:
                context = settings_for(entry, self._settings, self.first_default).ctx
                note_use = partial(self.last_used.__setitem__, entry.name)
                models[normal(entry.name)] = Model(entry, supervisor, context, note_use)
        self.models = {normal(entry.name): models[normal(entry.name)] for entry in entries}
        self.defaults = {kind: models[normal(entry.name)] for kind, entry in defaults.items()}
        embedder = self.defaults.get("embedding")
        memory.companion = embedder.supervisor if embedder else None
        if memory.planned_around() != planned_around:  # The contexts that were worked out no longer hold.
            for supervisor in self._supervisors.values():
                if supervisor.state == "stopped":
                    supervisor.reconfigure(supervisor.spec)
        self.resources.changed()

    async def tend(self) -> None:
        """Call it now and then."""
        for model in self.models.values():
            if model.supervisor.pinned and model.supervisor.state == "stopped" and not model.entry.problem:
                model.supervisor.start()
        for gone in [each for each in self._retired if each.state in ("stopped", "failed")]:
            self.past_stats.add_counters(gone.stats)
            self.past_failures[gone.spec.file.kind] += gone.total_failures
            self._retired.remove(gone)
            await self.resources.drop(gone, forget_cache=gone.key not in self._supervisors)
        await self.resources.divide_cache()

    def stop(self) -> None:
        for supervisor in self.resources.models:
            supervisor.stop()

    async def wait_stopped(self) -> None:
        await asyncio.gather(*(supervisor.wait_stopped() for supervisor in self.resources.models))

    def _supervisor(self, key: str, spec: ProcessSpec) -> Supervisor:
        supervisor = self._supervisors.get(key)
        if not supervisor:
            supervisor = self._supervisors[key] = Supervisor(key, spec, self.resources, self._on_loading)
            self.resources.models.append(supervisor)
        elif (
            replace(spec, file=supervisor.spec.file) != supervisor.spec
            or spec.projector != supervisor.spec.projector
        ):
            supervisor.reconfigure(spec)
        else:
            supervisor.spec = spec  # Its first name may be another now.
        return supervisor
