"""The server's models. The app's listeners start and stop them, and requests choose among them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from hearthd.errors import HearthError, shutting_down, unavailable
from hearthd.hosting import cache
from hearthd.hosting.descriptions import Describer
from hearthd.hosting.model import Model
from hearthd.hosting.roster import Roster
from hearthd.hosting.status import Status, StatusFile
from hearthd.hosting.supervisor import Tenant
from hearthd.models.shelf import catalog
from hearthd.models.shelf.catalog import Entry
from hearthd.models.shelf.store import Shelf, ShelfFile
from hearthd.protocol.messages import KINDS, Forget, Kind, Loading
from settings import Settings

log = logging.getLogger("hearthd.models")

_REPORT_SECONDS = 3.0
_TICK_SECONDS = 0.5
_LISTING_PATIENCE_SECONDS = 5.0
_NAMES_LOGGED = 256
_NO_MODEL = {
    "chat": "This server has no chat model. Its owner can add one with `python app.py model add`.",
    "embedding": "This server has no embedding model. Add one with `python app.py model add "
    "sentence-transformers/all-MiniLM-L6-v2`, or start hearthd with --embedding-model.",
    "rerank": "This server has no reranker. Add one with `python app.py model add "
    "cross-encoder/ms-marco-MiniLM-L6-v2`.",
}


class ModelHost:
    """Until the default model has loaded once, requests get 503. If none can, `failure` says why."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.roster = Roster(settings, self._report)
        self.loading: Loading | None = Loading("starting")
        self.failure: str | None = None
        self.stopping = False
        self.load_seconds = 0.0
        self.loaded_at = self._started_at = time.time()
        self._shelf_file, self._status_file = ShelfFile(settings.state_dir), StatusFile(settings.state_dir)
        self._shelf, self._shelf_stamp = Shelf(), self._shelf_file.stamp()
        self._configured: list[Entry] = []
        self._passed_over: set[str] = set()  # Would-be defaults that did not load at the start.
        self._describer = Describer(settings.state_dir, self.roster.resources, self.check_running)
        self._published = Status()
        self._refreshing = asyncio.Lock()
        self._unknown_names: set[tuple[str, Kind]] = set()
        self._reported_at = 0.0
        self._url = ""
        self._on_change: Callable[[], None] = lambda: None
        self._running: asyncio.Task[None] | None = None

    def start(self, on_change: Callable[[], None], url: str = "") -> None:
        """`on_change` is called when the first load moves on, ends or fails."""
        self._on_change, self._url = on_change, url
        self._running = asyncio.create_task(self._run())

    def choose(self, name: object, kind: Kind) -> Model:
        """The model that a request names. Many apps send a name of their own, which gets the default."""
        name = name if isinstance(name, str) else ""
        model = self.find(name)
        if model and model.kind == kind:
            return model
        if name and self.settings.strict_models:
            raise self.not_found(name, kind)
        if not (default := self.roster.defaults.get(kind)):
            raise HearthError(_NO_MODEL[kind], code=f"no_{kind}_model")
        shown = name[:100]
        if name and (shown, kind) not in self._unknown_names and len(self._unknown_names) < _NAMES_LOGGED:
            self._unknown_names.add((shown, kind))
            log.info("There is no %s model named %r, so such requests go to %s", kind, shown, default.name)
        return default

    def find(self, name: str) -> Model | None:
        self._check_ready()
        return self.roster.find(name) if name else None

    def not_found(self, name: str, kind: Kind | None = None) -> HearthError:
        names = [model.name for model in self.roster.in_order() if kind in (None, model.kind)]
        what = f"{kind} model" if kind else "model"
        message = f"The {what} {name[:100]!r} was not found. This server has: {', '.join(names) or 'none'}."
        return HearthError(message, status=404, code="model_not_found", param="model")

    async def listing(self) -> list[Model]:
        """It waits a little for new models to be inspected, because clients keep what they are told."""
        self._check_ready()
        await self._describer.wait(_LISTING_PATIENCE_SECONDS)
        return [model for model in self.roster.in_order() if not model.entry.problem]

    @property
    def status(self) -> str:
        if not self.loading:
            return f"serving {', '.join(model.name for model in self.roster.in_order())}"
        stage, fraction = self.loading.stage, self.loading.fraction
        return stage if fraction is None else f"{stage}, {fraction:.0%}"

    async def refresh(self) -> None:
        """Take up what commands have changed, and tell them how things stand."""
        async with self._refreshing:
            if (stamp := self._shelf_file.stamp()) != self._shelf_stamp:
                self._shelf_stamp = stamp
                try:
                    await self._serve(await asyncio.to_thread(self._shelf_file.read))
                except HearthError as error:
                    log.warning("Keeping the models as they were: %s", error)
            await self.roster.tend()
            self._describer.catch_up()
            await self._publish()

    async def forget(self, scope: str) -> None:
        """Returns when no model's cache holds anything of the scope, in memory or on disk."""
        for supervisor in list(self.roster.resources.models):
            if supervisor.state == "ready" and supervisor.client and supervisor.spec.file.kind == "chat":
                with contextlib.suppress(HearthError):
                    await supervisor.client.call(Forget(scope))
            if supervisor.state == "stopping":  # It is writing its cache out.
                await supervisor.wait_stopped()
        await asyncio.to_thread(cache.forget, self.settings.prompt_cache_dir, scope)

    def check_running(self) -> None:
        if self.stopping:
            raise shutting_down()

    def stop(self) -> None:
        """End every job. Returns at once."""
        self.stopping = True
        self.roster.stop()

    def abandon_jobs(self) -> None:
        """For a process that is too slow to end its own."""
        for supervisor in self.roster.resources.models:
            if supervisor.client:
                supervisor.client.fail_all(shutting_down())

    async def close(self) -> None:
        """Wait until every process has saved its prompt cache and left."""
        self.stop()
        if self._running:
            if not self.loading:
                self._running.cancel()
            await asyncio.wait([self._running])
        await self.roster.wait_stopped()
        await self._describer.wait(_LISTING_PATIENCE_SECONDS)
        await self._publish()

    def _check_ready(self) -> None:
        self.check_running()
        if self.loading:
            raise unavailable(f"The model is not ready yet ({self.status}). Try again shortly.", "loading")

    async def _run(self) -> None:
        started = time.monotonic()
        try:
            await self._load_first()
            self.loading, self.load_seconds, self.loaded_at = None, time.monotonic() - started, time.time()
        except HearthError as error:
            self.failure = None if self.stopping else error.message
        except Exception as error:
            log.exception("Loading failed")
            self.failure = f"loading failed: {error!r}"
        self._on_change()
        while not (self.loading or self.stopping):
            try:
                await self.refresh()
            except Exception:
                log.exception("Looking after the models failed")
            await asyncio.sleep(_TICK_SECONDS)

    async def _load_first(self) -> None:
        last = self._status_file.last()
        self.roster.last_used |= {row.name: row.last_used for row in last.rows if row.last_used}
        if not self._status_file.claim():
            self.roster.resources.leave_disk_alone()
            log.warning(
                "Another hearthd is serving from %s. This one shares its people and their tokens a day, "
                "counts the other limits by itself, and keeps no prompt cache on disk. "
                "Give it its own --state-dir.",
                self.settings.state_dir,
            )
        self._status_file.write(
            replace(last, revision=-1, has_api_key=bool(self.settings.api_key), url=self._url)
        )
        loop = asyncio.get_running_loop()

        def progress(loading: Loading) -> None:
            self.check_running()
            loop.call_soon_threadsafe(self._report, loading)

        shelf = await asyncio.to_thread(self._shelf_file.read)
        self._configured = await asyncio.to_thread(catalog.from_settings, self.settings, shelf, progress)
        await self._serve(shelf)
        # The chat model comes last, so that it is planned around these, and stays if room is short.
        for model in self.roster.in_order():
            if model.entry.setting == "--embedding-model" and (problem := await self._try_to_load(model)):
                raise HearthError(problem)
        problems = [entry.problem for entry in self.roster.entries if entry.problem]
        for model in [each for each in self.roster.in_order() if each.supervisor.pinned]:
            problems += filter(None, [await self._try_to_load(model)])
        for entry in catalog.by_preference(self.roster.entries, shelf, "chat", self._started_at):
            if not (problem := await self._try_to_load(self.roster.models[catalog.normal(entry.name)])):
                break
            problems.append(problem)
            self._passed_over.add(entry.name)
        else:
            raise HearthError(" ".join(dict.fromkeys(problems)))
        for problem in dict.fromkeys(problems):
            log.error("%s The other models are served.", problem)
        if self._passed_over:
            await self._serve(shelf)

    async def _try_to_load(self, model: Model) -> str:
        """Returns why it could not. If that ends the server, it is printed then, so it is not logged here."""
        model.supervisor.logs_failures = False
        try:
            async with model.lease(Tenant("")):
                return ""
        except HearthError:
            self.check_running()
            return model.entry.problem or model.supervisor.failure
        finally:
            model.supervisor.logs_failures = True

    async def _serve(self, shelf: Shelf) -> None:
        entries = await asyncio.to_thread(catalog.merge, self._configured, self.settings, shelf)
        self.check_running()
        if shelf.defaults != self._shelf.defaults and not self.loading:
            self._passed_over.clear()
        defaults = {}
        for kind in KINDS:
            ranked = catalog.by_preference(entries, shelf, kind, self._started_at)
            if ranked := sorted(ranked, key=lambda entry: entry.name in self._passed_over):
                defaults[kind] = ranked[0]
        if self.roster.first_default is None and "chat" in defaults:
            # As the owner meant it: a template or an adapter must not pass to a model that stands in.
            meant = next((entry for entry in entries if entry.setting == "--model"), defaults["chat"])
            self.roster.first_default = meant.file.path.resolve()
        self._shelf = shelf
        self.roster.serve(entries, defaults)

    async def _publish(self) -> None:
        rows = self.roster.rows()
        if not self.loading and (self._shelf.revision, rows) != (
            self._published.revision,
            self._published.rows,
        ):
            spare, settings = self.roster.resources.memory.spare(), self.settings
            self._published = Status(
                self._shelf.revision, rows, spare, settings.model_memory, bool(settings.api_key), self._url
            )
            await asyncio.to_thread(self._status_file.write, self._published)

    def _report(self, loading: Loading) -> None:
        if not self.loading:  # A later load does not take the server out of service.
            return
        due = loading.stage != self.loading.stage or time.monotonic() - self._reported_at > _REPORT_SECONDS
        self.loading = loading
        if due:
            self._reported_at = time.monotonic()
            log.info("%s%s", self.status[0].upper(), self.status[1:])
            self._on_change()
