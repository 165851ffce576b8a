"""The models that are served now, and their supervisors. Requests choose among them."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hearthd.errors import HearthError, shutting_down, unavailable
from hearthd.hosting import cache
from hearthd.hosting.descriptions import Describer
from hearthd.hosting.model import Model
from hearthd.hosting.resources import SharedResources
from hearthd.hosting.supervisor import Supervisor
from hearthd.models.catalog import Entry, find_entry, normal
from hearthd.models.kinds import KINDS
from hearthd.models.processes import context_for, processes
from hearthd.protocol.messages import Forget, Loading
from hearthd.protocol.stats import Stats
from hearthd.threads import in_own_thread
from settings import Settings

log = logging.getLogger("hearthd.models")

_REPORT_SECONDS = 3.0
_LISTING_PATIENCE_SECONDS = 5.0
_NAMES_LOGGED = 256


class ModelHost:
    """Requests get 503 until `finish_loading`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.supervisors: list[Supervisor] = []  # Retired ones too, until their processes have ended.
        self.resources = SharedResources(settings, self.supervisors)
        self.memory = self.resources.memory
        self.defaults: dict[str, Model] = {}  # By kind.
        self.last_used: dict[str, float] = {}
        self.loading: Loading | None = Loading("starting")
        self.stopping = False
        self.load_seconds = 0.0
        self.loaded_at = time.time()  # Until the first load ends, this is when it began.
        self.on_progress: Callable[[], None] = lambda: None
        # Counters must never fall, so those of models that have been removed are kept.
        self.past_stats = Stats()
        self.past_failures: Counter[str] = Counter()
        self._models: dict[str, Model] = {}
        self._describer = Describer(settings.state_dir, self.resources, self.check_running)
        self._unknown_names: set[tuple[str, str]] = set()
        self._assistant_names: set[str] = set()
        self._reported_at = 0.0

    @property
    def entries(self) -> list[Entry]:
        return [model.entry for model in self._models.values()]

    @property
    def status(self) -> str:
        if not self.loading:
            return f"serving {', '.join(model.name for model in self.in_order())}"
        if self.loading.fraction is None:
            return self.loading.stage
        return f"{self.loading.stage}, {self.loading.fraction:.0%}"

    @property
    def is_answering(self) -> bool:
        return any(not holder.background for supervisor in self.supervisors for holder in supervisor.holders)

    @property
    def is_busy(self) -> bool:
        return self._describer.is_busy or any(supervisor.holders for supervisor in self.supervisors)

    def in_order(self) -> list[Model]:
        """The default chat model is first, because many clients take the first."""
        defaults = list(self.defaults.values())
        return sorted(self._models.values(), key=lambda model: (model.kind != "chat", model not in defaults))

    def named(self, name: str) -> Model | None:
        if normal(name) in self._models:
            return self._models[normal(name)]
        entry = find_entry(self.entries, name)
        return self._models.get(normal(entry.name)) if entry else None

    def find(self, name: str) -> Model | None:
        """Like `named`, for a request: the server must be ready, and a removed assistant matches nothing."""
        self._check_ready()
        model = self.named(name) if name else None
        if model and self._was_assistant(name) and not model.entry.is_assistant:
            return None  # This model only has a similar name or source.
        return model

    def choose(self, name: object, kind: str) -> Model:
        """The model that a request names. Many apps send a name of their own, which gets the default."""
        name = name if isinstance(name, str) else ""
        model = self.find(name)
        if model and model.kind == kind:
            return model
        if (kind == "chat" and self._is_reserved(name)) or (name and self.settings.strict_models):
            raise self.not_found(name, kind)
        default = self.defaults.get(kind)
        if not default:
            raise _no_model_of(kind)
        shown = name[:100]
        if name and (shown, kind) not in self._unknown_names and len(self._unknown_names) < _NAMES_LOGGED:
            self._unknown_names.add((shown, kind))
            log.info("There is no %s model named %r, so such requests go to %s", kind, shown, default.name)
        return default

    def reserve_names(self, assistants: list[str]) -> None:
        """Once an assistant has gone, the default must not answer in its name and without its prompt."""
        self._assistant_names = set(assistants)

    def not_found(self, name: str, kind: str | None = None) -> HearthError:
        names = [model.name for model in self.in_order() if kind in (None, model.kind)]
        what = f"{kind} model" if kind else "model"
        message = f"The {what} {name[:100]!r} was not found. This server has: {', '.join(names) or 'none'}."
        return HearthError(message, status=404, code="model_not_found", param="model")

    async def listing(self) -> list[Model]:
        """Waits a little for new models to be inspected, because clients keep what they are told."""
        self._check_ready()
        await self._describer.wait(_LISTING_PATIENCE_SECONDS)
        return [model for model in self.in_order() if not model.entry.problem]

    async def wait_for_quiet(self, patience: float) -> None:
        """For background work. Returns when nobody is being answered, or after `patience` seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self.is_answering:  # noqa: ASYNC110
                    await asyncio.sleep(0.25)

    def rows(self) -> list[dict[str, Any]]:
        return [
            model.row(
                default=self.defaults.get(model.kind) is model, last_used=self.last_used.get(model.name)
            )
            for model in self.in_order()
        ]

    async def serve(self, entries: list[Entry], defaults: list[Entry], first_default: Path | None) -> None:
        """Serve `entries` in place of the present models."""
        specs = await in_own_thread(processes, entries, self.settings, first_default, defaults)
        needed = {spec.key: spec for spec in specs.values()}
        self.check_running()
        planned_around = self.memory.planned_around()
        present = {supervisor.key: supervisor for supervisor in self.supervisors if not supervisor.retired}
        for key in present.keys() - needed.keys():
            removed = present[key]
            message = (
                f"{removed.spec.file.name} was removed or changed while this request waited. Send it again."
            )
            removed.retire(unavailable(message, "model_unavailable", 1))
        for key, spec in needed.items():
            if key in present:
                present[key].configure(spec)
            else:
                present[key] = Supervisor(spec, self.resources, self)
                self.supervisors.append(present[key])
        self._models = {}
        for entry in entries:
            supervisor = present[specs[entry.name].key]
            record_use = partial(self.last_used.__setitem__, entry.name)
            self._models[normal(entry.name)] = Model(
                entry, supervisor, context_for(entry, self.settings), record_use
            )
        self.defaults = {entry.kind: self._models[normal(entry.name)] for entry in defaults}
        if self.memory.planned_around() != planned_around:
            # The stopped models' contexts were planned around other models, so they no longer hold.
            for supervisor in self.supervisors:
                if supervisor.state == "stopped":
                    supervisor.reset()
        self.resources.changed()

    async def tend(self) -> None:
        """Periodic upkeep: start models that stay loaded, check files, and drop retired supervisors."""
        for model in self._models.values():
            if model.supervisor.spec.keep_loaded and not model.entry.problem:
                model.supervisor.start()
        # An idle model's file is checked when a request comes, since it may be half copied now.
        to_check = [
            supervisor for supervisor in self.supervisors if supervisor.holders or not supervisor.loaded
        ]
        await asyncio.gather(*(supervisor.check_file() for supervisor in to_check))
        ended = [
            supervisor
            for supervisor in self.supervisors
            if supervisor.retired and supervisor.state in ("stopped", "failed")
        ]
        for supervisor in ended:
            self.past_stats.add_counters(supervisor.stats)
            self.past_failures[supervisor.kind.name] += supervisor.total_failures
            self.supervisors.remove(supervisor)
            await self.resources.release(supervisor)
        await self.resources.divide_cache()
        self._describer.catch_up()

    async def forget(self, scope: str) -> None:
        """Returns when no model's cache holds anything of the scope, in memory or on disk."""
        with_cache = [supervisor for supervisor in self.supervisors if supervisor.kind.generates]
        for supervisor in with_cache:
            if supervisor.loaded and supervisor.client:
                with contextlib.suppress(HearthError):
                    await supervisor.client.call(Forget(scope))
            if supervisor.state == "stopping":  # The process is writing its cache out.
                await supervisor.wait_stopped()
        await asyncio.to_thread(cache.forget, self.settings.prompt_cache_dir, scope)

    def report_loading(self, loading: Loading) -> None:
        if not self.loading:  # A later load does not take the server out of service.
            return
        due = loading.stage != self.loading.stage or time.monotonic() - self._reported_at > _REPORT_SECONDS
        self.loading = loading
        if due:
            self._reported_at = time.monotonic()
            log.info("%s%s", self.status[0].upper(), self.status[1:])
            self.on_progress()

    def report_failure(self, message: str) -> None:
        if not self.loading:  # Failures of the first load are reported together, when it has ended.
            log.error("%s", message)

    def finish_loading(self) -> None:
        self.loading = None
        self.load_seconds = time.time() - self.loaded_at
        self.loaded_at = time.time()

    def check_running(self) -> None:
        if self.stopping:
            raise shutting_down()

    def stop(self) -> None:
        """End every job. Returns at once."""
        self.stopping = True
        for supervisor in self.supervisors:
            supervisor.stop()

    def abandon_jobs(self) -> None:
        """Fail every job from this side, for when a process is too slow to end its own jobs."""
        for supervisor in self.supervisors:
            if supervisor.client:
                supervisor.client.fail_all(shutting_down())

    async def wait_stopped(self) -> None:
        await asyncio.gather(*(supervisor.wait_stopped() for supervisor in self.supervisors))
        await self._describer.wait(_LISTING_PATIENCE_SECONDS)

    def _is_reserved(self, name: str) -> bool:
        """Whether the name is an assistant's. A request may leave a name's tag out."""
        for reserved in self._assistant_names:
            untagged = reserved.partition(":")[0]
            if normal(name) in (reserved, untagged):
                return True
        return False

    def _was_assistant(self, name: str) -> bool:
        return normal(name) in self._assistant_names and normal(name) not in self._models

    def _check_ready(self) -> None:
        self.check_running()
        if self.loading:
            raise unavailable(f"The model is not ready yet ({self.status}). Try again shortly.", "loading")


def _no_model_of(kind_name: str) -> HearthError:
    kind = KINDS[kind_name]
    _article, _, noun = kind.noun.partition(" ")
    flag = f", or start hearthd with {kind.flag}" if kind.flag else ""
    fix = f"Add one with `python app.py model add {kind.example}`{flag}."
    return HearthError(f"This server has no {noun}.", owner_fix=fix, code=f"no_{kind_name}_model")
