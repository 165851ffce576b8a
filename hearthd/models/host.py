"""The server's models. The app's listeners start and stop them, and requests lease them."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from hearthd import machine
from hearthd.errors import HearthError, shutting_down, unavailable
from hearthd.models.client import ModelClient
from hearthd.models.find import find_model
from hearthd.models.supervisor import Supervisor
from hearthd.protocol.messages import Kind, Load, Loading, MakeWay, ModelFile, ModelInfo
from hearthd.protocol.stats import shared_file
from settings import Settings

log = logging.getLogger("hearthd.models")

_REPORT_SECONDS = 3.0


class ModelHost:
    """Until every model has loaded once, requests get 503. If one cannot, `failure` says why."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.supervisors: dict[Kind, Supervisor] = {}
        self.loading: Loading | None = Loading("starting", None)
        self.failure: str | None = None
        self.stopping = False
        self.load_seconds = 0.0
        self.loaded_at = 0.0  # Unix time
        self._reported_at = 0.0
        self._on_change: Callable[[], None] = lambda: None
        self._first_load: asyncio.Task[None] | None = None

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the first load moves on, ends or fails."""
        self._on_change = on_change
        self._first_load = asyncio.create_task(self._load_all())

    def lease(self, kind: Kind) -> AbstractAsyncContextManager[ModelClient]:
        return self._supervisor(kind).lease()

    def info(self, kind: Kind) -> ModelInfo:
        """What is known of a model, without loading it."""
        info = self._supervisor(kind).info
        assert info, "every model has loaded once"
        return info

    def infos(self) -> dict[Kind, ModelInfo]:
        self.info("chat")
        return {kind: self.info(kind) for kind in self.supervisors}

    def make_way(self) -> None:
        """Interrupt the chat model if it is in a long prefill step, because an embedding is waiting."""
        if client := self._supervisor("chat").client:
            client.send(MakeWay())

    @property
    def status(self) -> str:
        if not self.loading:
            return f"serving {self.info('chat').file.name}"
        stage, fraction = self.loading.stage, self.loading.fraction
        return stage if fraction is None else f"{stage}, {fraction:.0%}"

    def stop(self) -> None:
        """End every job. Returns at once."""
        self.stopping = True
        for supervisor in self.supervisors.values():
            supervisor.stop()

    def abandon_jobs(self) -> None:
        """For a process that is too slow to end its own."""
        for supervisor in self.supervisors.values():
            if supervisor.client:
                supervisor.client.fail_all(shutting_down())

    async def close(self) -> None:
        """Wait until every process has saved its prompt cache and left."""
        self.stop()
        if self._first_load:
            await self._first_load
        for supervisor in self.supervisors.values():
            await supervisor.wait_stopped()

    def _supervisor(self, kind: Kind) -> Supervisor:
        if self.stopping:
            raise shutting_down()
        if self.loading:
            raise unavailable(f"The model is not ready yet ({self.status}). Try again shortly.", "loading")
        if kind not in self.supervisors:
            raise HearthError(
                "This server has no embedding model. Start hearthd with "
                "--embedding-model sentence-transformers/all-MiniLM-L6-v2, or another.",
                code="no_embedding_model",
            )
        return self.supervisors[kind]

    async def _load_all(self) -> None:
        started, settings = time.monotonic(), self.settings
        try:
            template = self._custom_template()
            files: dict[Kind, ModelFile] = {"chat": await self._find(settings.model, "chat")}
            if settings.embedding_model:
                files["embedding"] = await self._find(settings.embedding_model, "embedding")
            cpu = shared_file() if len(files) > 1 else None
            for kind, file in files.items():
                await self._load_once(Load(kind, file, settings, template, shared_file(), cpu))
            self.loading, self.load_seconds, self.loaded_at = None, time.monotonic() - started, time.time()
        except HearthError as error:
            self.failure = None if self.stopping else error.message
        except Exception as error:
            log.exception("Loading failed")
            self.failure = f"loading failed: {error!r}"
        self._on_change()

    async def _load_once(self, load: Load) -> None:
        if self.stopping:
            raise shutting_down()
        supervisor = self.supervisors[load.kind] = Supervisor(load, self._report)
        try:
            async with supervisor.lease():
                pass
        except HearthError:
            raise HearthError(supervisor.failure) from None

    def _custom_template(self) -> str | None:
        path = self.settings.chat_template_file
        try:
            return path.read_text("utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise HearthError(f"--chat-template-file: cannot read {path}: {error}") from error

    async def _find(self, spec: str | None, kind: Kind) -> ModelFile:
        loop = asyncio.get_running_loop()

        def progress(stage: str, fraction: float | None) -> None:
            if self.stopping:
                raise shutting_down()
            loop.call_soon_threadsafe(self._report, Loading(stage, fraction))

        places = {"cache_dir": machine.cache_home(), "state_dir": self.settings.state_dir}
        return await asyncio.to_thread(
            find_model, spec, progress=progress, embedding=kind == "embedding", **places
        )

    def _report(self, loading: Loading) -> None:
        if not self.loading:  # A later load does not take the server out of service.
            return
        due = loading.stage != self.loading.stage or time.monotonic() - self._reported_at > _REPORT_SECONDS
        self.loading = loading
        if due:
            self._reported_at = time.monotonic()
            log.info("%s%s", self.status[0].upper(), self.status[1:])
            self._on_change()
