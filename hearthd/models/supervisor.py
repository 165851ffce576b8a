"""Keeps one model available: starts its process on demand, watches it, and replaces it when it fails."""

import asyncio
import contextlib
import logging
import math
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, Literal

from hearthd.child import describe_exit
from hearthd.errors import HearthError, busy, shutting_down, unavailable
from hearthd.models.client import ModelClient
from hearthd.models.find import check_again
from hearthd.models.watch import FileWatch
from hearthd.protocol.messages import Load, Loading, ModelInfo, Stop
from hearthd.protocol.stats import Stats

log = logging.getLogger("hearthd.models")

State = Literal["stopped", "starting", "ready", "stopping", "failed"]

_LONGEST_BACKOFF = 60.0
_WATCH_SECONDS = 1.0
_EXIT_PATIENCE_SECONDS = 30.0  # Without progress, when the server is stopping.


class Supervisor:
    """Callers take a lease and never test the state, which could change before they acted on it."""

    def __init__(self, load: Load, on_loading: Callable[[Loading], None]) -> None:
        self._now = asyncio.get_running_loop().time  # The same clock as time.monotonic().
        self._load = load
        self._on_loading = on_loading
        self._settings = load.settings
        self._leases = 0
        self._used_at = self._state_since = self._now()
        self._state_changed = asyncio.Event()
        self._life: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._retry_at = 0.0
        self._watch: FileWatch | None = None
        self._kill_cause = ""
        self._closing = False
        self.state: State = "stopped"
        self.stats = Stats.in_file(load.stats_descriptor)
        self.client: ModelClient | None = None
        self.info: ModelInfo | None = None  # Of the latest load. It outlives the process.
        self.failure = ""  # The cause of the latest failure.
        self.failures = 0  # Since the model last finished some work.
        self.total_failures = 0

    @property
    def failing(self) -> bool:
        """True during a back-off, and until the model has loaded again."""
        return self._retry is not None

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[ModelClient]:
        """The model, started if need be. It is not unloaded until the block ends."""
        if self.state != "ready" and self.info and self._leases >= self.info.parallel + self._settings.queue:
            raise busy()
        self._leases += 1
        try:
            yield await self._ready_client()
        finally:
            self._leases -= 1
            self._used_at = self._now()

    def stop(self) -> None:
        """For good. Returns at once, while the process ends its jobs and saves its cache."""
        self._closing = True
        if self._retry:
            self._retry.cancel()
        if self.state == "ready":
            self._unload()
        elif self.state == "starting":
            self._kill("was stopped while loading")
        self._state_changed.set()

    async def wait_stopped(self) -> None:
        if self._life:
            await self._life

    async def _ready_client(self) -> ModelClient:
        while not self._closing:
            if self.state == "ready":
                self._check_file(others=self._leases - 1)
            if self.state == "ready" and self.client:
                return self.client
            if self.state == "failed":
                message = (
                    f"{self._load.file.name} cannot be run now. The server's log says why. It will try again."
                )
                raise unavailable(
                    message, "model_unavailable", max(1, math.ceil(self._retry_at - self._now()))
                )
            if self.state == "stopped":
                self._start()
            await self._state_changed.wait()
        raise shutting_down()

    def _enter(self, state: State) -> None:
        self.state, self._state_since = state, self._now()
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _start(self) -> None:
        self._enter("starting")
        self._life = asyncio.create_task(self._live())

    def _unload(self) -> None:
        assert self.client
        self.client.send(Stop())
        self._enter("stopping")

    def _kill(self, cause: str) -> None:
        self._kill_cause = cause
        if self.client:
            self.client.process.kill()
        if self.state == "ready":
            self._enter("stopping")

    async def _live(self) -> None:
        """One process, from its start to its end."""
        name, was_ready = self._load.file.name, False
        try:
            cause = await self._run_process()
            was_ready = self.state != "starting"
            failure = cause and f"The process of {name} {cause}."
        except HearthError as error:
            failure = error.message
        except Exception as error:
            log.exception("Running %s failed", name)
            failure = f"{name} could not be run: {error!r}"
        client, self.client, stats = self.client, None, self.stats
        stats.waiting = stats.running = stats.pool_tokens = stats.ram_cache_bytes = 0
        if client:
            client.fail_all(shutting_down() if self._closing else _crashed())
            if client.finished_work:
                self.failures = 0
        if failure and not self._closing:
            self._fail(failure, was_ready=was_ready)
        else:
            self._enter("stopped")

    async def _run_process(self) -> str:
        """Returns how the process ended, or nothing if it left when asked to."""
        load = self._load
        embedding, self._kill_cause = load.kind == "embedding", ""
        watch = self._watch = await asyncio.to_thread(FileWatch, load.file, embedding=embedding)
        file = await asyncio.to_thread(check_again, load.file, embedding=embedding)
        load = self._load = replace(load, file=file)
        if self.info and self.info.file == file and load.kind == "chat":
            # Clients have been told this size, so it must not follow the free memory.
            load = replace(load, settings=load.settings.model_copy(update={"ctx": self.info.context}))
        if self._closing:
            return ""
        client = self.client = ModelClient(load, self._on_loading)
        try:
            await self._oversee(client)
        finally:
            asked = self.state == "stopping"
            if self.state == "ready":
                self._enter("stopping")
            status = await client.close()
        if self._kill_cause or (asked and status == 0):
            return self._kill_cause
        return _explain(status, client.abort_cause, overwritten=watch.change() == "overwritten")

    async def _oversee(self, client: ModelClient) -> None:
        """Returns when the process has hung up, or has been killed."""
        tick = min(
            _WATCH_SECONDS, self._settings.step_timeout / 4, (self._settings.idle_unload or math.inf) / 2
        )
        running = asyncio.create_task(client.run())
        try:
            while not running.done() and not self._kill_cause:
                awaited: list[asyncio.Future[Any]] = (
                    [running, client.loaded] if self.state == "starting" else [running]
                )
                await asyncio.wait(awaited, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                if self.state == "starting" and client.loaded.done():
                    self._become_ready(client.loaded.result())
                elif not running.done():
                    self._inspect(client)
            if running.done():
                running.result()
        finally:
            running.cancel()

    def _become_ready(self, info: ModelInfo | HearthError) -> None:
        if isinstance(info, HearthError):
            raise info
        log.info("Loaded %s in %.1f s: %s", info.file.name, self._now() - self._state_since, info.placement)
        self.info, self._used_at, self._retry = info, self._now(), None
        self._enter("ready")

    def _inspect(self, client: ModelClient) -> None:
        now, progress_at = self._now(), self.stats.progress_at
        since = (
            client.waiting_since(progress_at)
            if self.state == "ready"
            else max(self._state_since, progress_at)
        )
        if self._closing and since is not None and now - since > _EXIT_PATIENCE_SECONDS:
            log.warning("%s is not stopping, so it is killed before its cache is saved", self._load.file.name)
            self._kill("did not stop")
        elif since is not None and now - since > self._settings.step_timeout:
            hint = "A worker may be frozen" if self._settings.rpc else "Raise that if the machine is so slow"
            self._kill(f"made no progress within --step-timeout ({self._settings.step_timeout:g} s). {hint}")
        elif self.state == "ready" and (self._leases or client.busy):
            self._used_at = now
            self._check_file(others=self._leases)
        elif self.state == "ready" and now - self._used_at > (self._settings.idle_unload or math.inf):
            log.info("Idle: unloading %s", self._load.file.name)
            self._unload()

    def _check_file(self, *, others: int) -> None:
        change = self._watch and self._watch.change()
        if change == "overwritten":
            self.failures = 0  # It is no fault of the model's, so there is no back-off.
            self._kill("was stopped because the model's file was overwritten")
        elif change and not others:
            log.info("The file of %s has changed, so it is loaded again", self._load.file.name)
            self._unload()

    def _fail(self, failure: str, *, was_ready: bool) -> None:
        self.failure, self.failures, self.total_failures = failure, self.failures + 1, self.total_failures + 1
        if self.info is None:  # The first load. The server ends, and prints the cause as it does.
            self._enter("failed")
        elif was_ready and self.failures == 1:
            log.error("%s The next request starts it again.", failure)
            self._enter("stopped")
        else:
            # It retries unasked, because a proxy that trusts /health would send no request.
            delay = min(_LONGEST_BACKOFF, 2.0 ** min(self.failures - 1, 10))
            log.error("%s Trying again in %.0f s.", failure, delay)
            self._retry_at = self._now() + delay
            self._retry = asyncio.get_running_loop().call_later(delay, self._start)
            self._enter("failed")


def _crashed() -> HearthError:
    message = "The model's process ended during this request. The server's log says why. Send it again."
    return unavailable(message, "model_crashed", 1)


def _explain(status: int | None, abort_cause: str, *, overwritten: bool) -> str:
    if status is None:
        return "hung up and could not be killed"
    ending = describe_exit(status)
    if overwritten:
        return f"{ending} because the model's file was overwritten"
    if abort_cause:
        return f"{ending}: {abort_cause}"
    return f"{ending}, which usually means that memory ran out" if status == -signal.SIGKILL else ending
