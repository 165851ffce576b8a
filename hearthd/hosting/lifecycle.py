"""Loads the first models, keeps the host in step with the catalog, and stops it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hearthd.errors import HearthError
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.hosting.status import Status, StatusFile
from hearthd.hosting.supervisor import Requester
from hearthd.models import assistants, catalog
from hearthd.models.catalog import Entry
from hearthd.models.kinds import KINDS
from hearthd.models.processes import first_default_of
from hearthd.protocol.messages import Loading
from hearthd.store.catalog import SavedCatalog
from hearthd.store.database import Database
from hearthd.store.watcher import DatabaseWatcher
from hearthd.threads import in_own_thread

log = logging.getLogger("hearthd.models")

_TICK_SECONDS = 0.5
_TICKS_AFTER_ACTIVITY = 20  # A model goes on writing its cache after its last answer.
_IDLE_TICK_SECONDS = 30.0
_STOP_SECONDS = 5.0


class Lifecycle:
    """If no chat model can load, `failure` says why."""

    def __init__(self, host: ModelHost, database: Database, watcher: DatabaseWatcher) -> None:
        self.host = host
        self._settings = host.settings
        self.failure: str | None = None
        self.on_models_changed: Callable[[], None] = lambda: None
        self._started_at = time.time()
        self._database = database
        self._status_file = StatusFile(host.settings.state_dir)
        self._saved = SavedCatalog()
        self._follower = watcher.follow("models", self._follow_catalog)
        self._configured: list[Entry] = []
        self._first_default: Path | None = None
        self._passed_over: set[str] = set()  # Would-be defaults that did not load at the start.
        self._published = Status()
        self._tending = asyncio.Lock()
        self._running: asyncio.Task[None] | None = None

    def start(self, on_change: Callable[[], None], url: str) -> None:
        """`on_change` is called when the first load moves on, ends or fails."""
        self.host.on_progress = on_change
        self._published = Status(has_api_key=bool(self._settings.api_key), url=url)
        self._running = asyncio.create_task(self._run())

    async def refresh(self) -> None:
        """For a route that has changed the catalog. Returns when the change is being served."""
        await self._follower.reload()

    async def close(self) -> None:
        """Wait until every process has saved its prompt cache and left."""
        self.host.stop()
        if self._running:
            if not self.host.loading:
                self._running.cancel()
            # A load may be stuck on a stalled share.
            await asyncio.wait([self._running], timeout=_STOP_SECONDS)
        await self.host.wait_stopped()
        await self._publish()

    async def _run(self) -> None:
        host = self.host
        try:
            self._claim_folder()
            await self._load_first()
            host.finish_loading()
        except HearthError as error:
            self.failure = None if host.stopping else error.message
        except Exception as error:
            log.exception("Loading failed")
            self.failure = f"loading failed: {error!r}"
        host.on_progress()
        self.on_models_changed()
        await self.refresh()  # A command may have changed the catalog during the first load.
        await self._keep_tending()

    async def _keep_tending(self) -> None:
        activity = self.host.resources.activity
        quiet_ticks = 0
        while not (self.host.loading or self.host.stopping):
            quiet_ticks = 0 if activity.is_set() or self.host.is_busy else quiet_ticks + 1
            activity.clear()
            try:
                await self._tend()
            except Exception:
                log.exception("Looking after the models failed")
            if quiet_ticks < _TICKS_AFTER_ACTIVITY:
                await asyncio.sleep(_TICK_SECONDS)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_TICK_SECONDS):
                    await activity.wait()

    def _claim_folder(self) -> None:
        last = self._status_file.last()
        self.host.last_used |= {row["name"]: row["last_used"] for row in last.rows if row["last_used"]}
        if not self._status_file.claim():
            self.host.resources.leave_disk_alone()
            log.warning(
                "Another hearthd is serving from %s. This one shares its people and their tokens a day, "
                "counts the other limits by itself, and keeps no prompt cache on disk. "
                "Give it its own --state-dir.",
                self._settings.state_dir,
            )
        self._status_file.write(replace(self._published, rows=last.rows))

    async def _load_first(self) -> None:
        host = self.host
        loop = asyncio.get_running_loop()

        def progress(loading: Loading) -> None:
            host.check_running()
            loop.call_soon_threadsafe(host.report_loading, loading)

        saved = await in_own_thread(catalog.read, self._database)
        self._configured = await in_own_thread(catalog.from_settings, self._settings, saved, progress)
        await self._serve(saved)
        models = {model.name: model for model in host.in_order()}
        # The chat model loads last, so that it is planned around the others, and stays if memory is short.
        await self._load_named_auxiliaries(models)
        problems = [entry.problem.message for entry in host.entries if entry.problem]
        problems += await self._load_kept_models(models)
        for entry in catalog.by_preference(host.entries, saved, "chat", self._started_at):
            problem = await self._try_to_load(models[entry.name])
            if not problem:
                break
            problems.append(problem)
            self._passed_over.add(entry.name)
        else:  # No chat model loaded.
            raise HearthError(" ".join(dict.fromkeys(problems)))
        for problem in dict.fromkeys(problems):
            log.error("%s The other models are served.", problem)
        if self._passed_over:
            await self._serve(saved)

    async def _load_named_auxiliaries(self, models: dict[str, Model]) -> None:
        """An auxiliary model that a flag names must load, or the start fails."""
        for model in models.values():
            if model.supervisor.kind.auxiliary and model.entry.setting.startswith("--"):
                problem = await self._try_to_load(model)
                if problem:
                    raise HearthError(problem)

    async def _load_kept_models(self, models: dict[str, Model]) -> list[str]:
        """Loads the models that stay loaded, and returns the reasons for any failures."""
        kept = [model for model in models.values() if model.supervisor.spec.keep_loaded]
        problems = []
        for model in kept:
            if problem := await self._try_to_load(model):
                problems.append(problem)
        return problems

    async def _try_to_load(self, model: Model) -> str:
        """Returns why the model could not load, or an empty string if it loaded."""
        try:
            await model.load(Requester(""))
            return ""
        except HearthError as error:
            self.host.check_running()
            return str(model.entry.problem or model.supervisor.failure or error)

    async def _follow_catalog(self) -> None:
        if self.host.loading or self.host.stopping:
            return
        saved = await in_own_thread(catalog.read, self._database)
        if saved != self._saved:
            await self._serve(saved)
            self.on_models_changed()
            await self._tend()

    async def _tend(self) -> None:
        """Looks after the processes, and tells the commands how things stand."""
        async with self._tending:
            await self.host.tend()
            await self._publish()

    async def _serve(self, saved: SavedCatalog) -> None:
        entries = await in_own_thread(catalog.merge, self._configured, self._settings, saved)
        await asyncio.to_thread(assistants.record, self._database, entries, saved)
        entries = [catalog.with_assistant_records(entry, saved) for entry in entries]
        self.host.reserve_names(saved.assistants)
        if saved.defaults != self._saved.defaults and not self.host.loading:
            self._passed_over.clear()
        ranked = {kind: catalog.by_preference(entries, saved, kind, self._started_at) for kind in KINDS}
        defaults = []
        for candidates in ranked.values():
            usable = [entry for entry in candidates if entry.name not in self._passed_over]
            if usable:
                defaults.append(usable[0])
            elif candidates:
                defaults.append(candidates[0])
        if not self._first_default and ranked["chat"]:
            self._first_default = await in_own_thread(first_default_of, entries, ranked["chat"][0])
        await self.host.serve(entries, defaults, self._first_default)
        self._saved = saved

    async def _publish(self) -> None:
        status = replace(self._published, revision=self._saved.revision, rows=self.host.rows())
        if not self.host.loading and status != self._published:
            self._published = replace(
                status,
                spare_ram=self.host.memory.spare(),
                model_memory=self._settings.model_memory,
                draft_model=self._settings.draft_model,
                projector=str(self._settings.projector or ""),
            )
            await asyncio.to_thread(self._status_file.write, self._published)
