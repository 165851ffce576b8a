"""Keeps one model available: starts its process on demand, watches it, and replaces it when it fails."""

import asyncio
import contextlib
import logging
import math
import os
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from hearthd.child import describe_exit
from hearthd.errors import HearthError, shutting_down, unavailable
from hearthd.hosting.client import ModelClient
from hearthd.hosting.watch import FileWatch
from hearthd.models.files import plan_in_words
from hearthd.models.find import check_again
from hearthd.protocol.messages import Load, Loading, ModelInfo, Planned, Proceed, ProcessSpec, Stop
from hearthd.protocol.plans import Plan
from hearthd.protocol.stats import Stats, shared_file
from settings import duration_in_words

log = logging.getLogger("hearthd.models")

State = Literal["stopped", "starting", "waiting", "ready", "stopping", "failed"]

_LONGEST_BACKOFF = 60.0
_WATCH_SECONDS = 1.0
_EXIT_PATIENCE_SECONDS = 30.0  # Without progress, when the server is stopping.


@dataclass(frozen=True)
class Tenant:
    """Whoever holds a lease, or waits for one."""

    owner: str
    background: bool = False


class NotWantedError(Exception):
    """A model that waits for room need not load as planned: its requests have left or its plan is old."""


class Resources(Protocol):
    """What the models share. `resources/shared.py` is the real one."""

    def order_for(self, model: "Supervisor", spec: ProcessSpec) -> Load: ...

    async def reserve(self, model: "Supervisor", planned: Planned) -> Proceed:
        """Returns when the model may allocate, or raises NotWantedError."""

    def changed(self) -> None:
        """A state or a lease has changed."""


class Supervisor:
    """Callers take a lease and never test the state, which could change before they acted on it."""

    def __init__(
        self, key: str, spec: ProcessSpec, resources: Resources, on_loading: Callable[[Loading], None]
    ) -> None:
        self._now = asyncio.get_running_loop().time  # The same clock as time.monotonic().
        self._resources = resources
        self._on_loading = on_loading
        self._state_changed = asyncio.Event()
        self._life: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._retry_at = 0.0
        self._watch: FileWatch | None = None
        self._kill_cause = ""
        self._outdated = False  # The process was started with another spec.
        self._yielding = False
        self._closing: HearthError | None = None
        self.key = key
        self.spec = spec
        self.pinned = False
        self.idle_seconds = math.inf
        self.essential = False  # It is started again after a failure without being asked.
        self.logs_failures = True
        self.state: State = "stopped"
        self.state_since = self.used_at = self._now()
        self.load_seconds = 0.0  # Of the latest load, without its wait for room.
        self.holders: list[Tenant] = []
        self.waiters: list[Tenant] = []
        self.unasked = False  # Whether it is starting for no request.
        self.in_background = False  # Whether its latest lease was.
        self.stats_descriptor = shared_file()
        self.stats = Stats.in_file(self.stats_descriptor)
        self.client: ModelClient | None = None
        self.plan: Plan | None = None  # Of the latest load.
        self.has_memory = False  # From when there is room for it until its process has ended.
        self.info: ModelInfo | None = None  # It outlives the process.
        self.failure = ""  # The cause of the latest failure, until it has loaded again.
        self.failures = 0  # Since the model last finished some work.
        self.total_failures = self.total_loads = 0

    @property
    def failing(self) -> bool:
        """True during a back-off, and until an essential model has loaded again."""
        return self._retry is not None

    @property
    def retired(self) -> bool:
        return self._closing is not None

    @property
    def available(self) -> bool:
        """Whether a lease would be granted at once."""
        return self.state == "ready" and not (self._yielding or self._outdated)

    @contextlib.asynccontextmanager
    async def lease(self, tenant: Tenant) -> AsyncIterator[ModelClient]:
        """The model, started if need be. It is not unloaded until the block ends."""
        self.waiters.append(tenant)
        try:
            client = await self._ready_client()
            self.holders.append(tenant)
        finally:
            self.waiters.remove(tenant)
            self._resources.changed()
        try:
            yield client
        finally:
            self.holders.remove(tenant)
            self.used_at, self.in_background = self._now(), tenant.background
            self._leave_if_drained()
            self._resources.changed()

    def start(self) -> None:
        """Load it for no request."""
        if not self._closing:
            self._start(unasked=True)

    def reconfigure(self, spec: ProcessSpec) -> None:
        """Running answers finish first. Then the process makes way for one with the new spec."""
        self._outdated = self.state not in ("stopped", "failed")
        self.spec, self.info, self.plan = spec, None, self.plan if self._outdated else None
        self.failure, self.failures = "", 0
        if self._retry and self.state == "failed":
            self._retry.cancel()
            self._end_backoff()
        self._leave_if_drained()

    @property
    def outdated(self) -> bool:
        return self._outdated

    def give_way(self, wanted: bool) -> None:
        """While this is set, new leases wait, and the process leaves once the present ones have ended."""
        self._yielding, released = wanted, self._yielding and not wanted
        self._leave_if_drained()
        if released:
            self._wake()

    async def unload_if_idle(self) -> None:
        if self.state == "ready" and not self.holders:
            self._unload()
            await self.wait_stopped()

    def retire(self, error: HearthError) -> None:
        """For good. Running answers finish, and later leases get `error`."""
        self._closing, self._outdated = error, True
        if self._retry:
            self._retry.cancel()
        if self.state in ("starting", "waiting"):
            self._kill("was stopped while loading")
        self._leave_if_drained()
        self._wake()

    def stop(self) -> None:
        """For good. Returns at once, while the process ends its jobs and saves its cache."""
        self.retire(shutting_down())
        if self.state == "ready":
            self._unload()

    async def wait_stopped(self) -> None:
        if self._life:
            await asyncio.shield(self._life)

    def close(self) -> None:
        os.close(self.stats_descriptor)

    async def _ready_client(self) -> ModelClient:
        while not self._closing:
            if self.available:
                self._check_file()
            if self.available and self.client:
                return self.client
            if self.state == "failed":
                message = f"The model cannot be run now. {self.failure}"
                raise unavailable(
                    message, "model_unavailable", max(1, math.ceil(self._retry_at - self._now()))
                )
            if self.state == "stopped":
                self._start(unasked=False)
            self._resources.changed()
            await self._state_changed.wait()
        raise self._closing.copy()

    def _wake(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _enter(self, state: State) -> None:
        self.state, self.state_since = state, self._now()
        self._wake()
        self._resources.changed()

    def _start(self, *, unasked: bool) -> None:
        self.unasked, self._outdated, self._yielding = unasked, False, False
        self._enter("starting")
        self._life = asyncio.create_task(self._live(self.spec))

    def _leave_if_drained(self) -> None:
        if self.state == "ready" and (self._yielding or self._outdated) and not self.holders:
            self._unload()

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

    async def _live(self, spec: ProcessSpec) -> None:
        """One process, from its start to its end."""
        name, was_ready, failure = spec.file.name, False, ""
        try:
            cause = await self._run_process(spec)
            was_ready = self.state == "stopping"
            failure = cause and f"The process of {name} {cause}."
        except NotWantedError:
            pass
        except HearthError as error:
            failure = error.message
        except Exception as error:
            log.exception("Running %s failed", name)
            failure = f"{name} could not be run: {error!r}"
        client, self.client, self.has_memory, stats = self.client, None, False, self.stats
        stats.waiting = stats.running = stats.pool_tokens = stats.ram_cache_bytes = 0
        if client:
            client.fail_all(self._closing or _crashed())
            if client.finished_work:
                self.failures = 0
        if self._outdated:
            self.plan = None
        if failure and not self._outdated:
            self._fail(failure, was_ready=was_ready)
        else:
            self._enter("stopped")

    async def _run_process(self, spec: ProcessSpec) -> str:
        """Returns how the process ended, or nothing if it left when asked to."""
        self._kill_cause, started = "", self._now()
        watch = self._watch = await asyncio.to_thread(FileWatch, spec.file)
        file = await asyncio.to_thread(check_again, spec.file)
        if self._closing:
            return ""
        if not self.info or self.info.file != file:
            self.plan = None
        order = self._resources.order_for(self, replace(spec, file=file))
        client = self.client = ModelClient(order, self._on_loading)
        try:
            await self._oversee(client, started)
        finally:
            asked = self.state == "stopping"
            if self.state == "ready":
                self._enter("stopping")
            status = await client.close()
        if self._kill_cause or (asked and status == 0):
            return self._kill_cause
        return _explain(status, client.abort_cause, overwritten=watch.change() == "overwritten")

    async def _oversee(self, client: ModelClient, started: float) -> None:
        """Returns when the process has hung up, or has been killed."""
        running = asyncio.create_task(client.run())
        starting = asyncio.create_task(self._bring_up(client, started))
        try:
            while not running.done() and not self._kill_cause:
                tick = min(_WATCH_SECONDS, self.spec.settings.step_timeout / 4, self.idle_seconds / 2)
                awaited = [running] if starting.done() else [running, starting]
                await asyncio.wait(awaited, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
                if starting.done():
                    starting.result()
                if not running.done() and self.state != "waiting":
                    self._inspect(client)
            if running.done():
                running.result()
        finally:
            running.cancel()
            starting.cancel()

    async def _bring_up(self, client: ModelClient, started: float) -> None:
        planned = await client.next_stage(Planned)
        self.plan = planned.plan
        self._enter("waiting")
        client.send(await self._resources.reserve(self, planned))
        started += self._now() - self.state_since
        self._enter("starting")
        info = await client.next_stage(ModelInfo)
        self.load_seconds, self.used_at = self._now() - started, self._now()
        self.info = self.info if self._outdated else info
        self.failure, self._retry, self.total_loads = "", None, self.total_loads + 1
        words = f"{plan_in_words(info.plan)}, with {info.kernels} CPU kernels"
        log.info("Loaded %s in %.1f s: %s", info.file.name, self.load_seconds, words)
        self._enter("ready")
        self._leave_if_drained()

    def _inspect(self, client: ModelClient) -> None:
        now, progress_at, settings = self._now(), self.stats.progress_at, self.spec.settings
        since = (
            client.waiting_since(progress_at) if self.state == "ready" else max(self.state_since, progress_at)
        )
        if self._closing and self.state == "stopping" and now - (since or now) > _EXIT_PATIENCE_SECONDS:
            log.warning("%s is not stopping, so it is killed before its cache is saved", self.spec.file.name)
            self._kill("did not stop")
        elif since is not None and now - since > settings.step_timeout:
            hint = "A worker may be frozen" if settings.rpc else "Raise that if the machine is so slow"
            self._kill(
                f"made no progress within --step-timeout ({duration_in_words(settings.step_timeout)}). {hint}"
            )
        elif self.state == "ready" and (self.holders or self.waiters or client.busy):
            self.used_at = now
            if self.holders:
                self._check_file()
        elif self.state == "ready" and now - self.used_at > self.idle_seconds:
            log.info("Idle: unloading %s", self.spec.file.name)
            self._unload()

    def _check_file(self) -> None:
        change = self._watch and self._watch.change()
        if change == "overwritten":
            self.failures = 0  # It is no fault of the model's, so there is no back-off.
            self._kill("was stopped because the model's file was overwritten")
        elif change and not self.holders:
            log.info("The file of %s has changed, so it is loaded again", self.spec.file.name)
            self._unload()

    def _fail(self, failure: str, *, was_ready: bool) -> None:
        self.failure, self.failures, self.total_failures = failure, self.failures + 1, self.total_failures + 1
        if was_ready and self.failures == 1:
            log.error("%s The next request starts it again.", failure)
            self._enter("stopped")
            return
        delay = min(_LONGEST_BACKOFF, 2.0 ** min(self.failures - 1, 10))
        if self.logs_failures:
            log.error("%s%s", failure, f" Trying again in {delay:.0f} s." if self.essential else "")
        self._retry_at = self._now() + delay
        self._retry = asyncio.get_running_loop().call_later(delay, self._end_backoff)
        self._enter("failed")

    def _end_backoff(self) -> None:
        if self.essential:  # A proxy that trusts /health would send no request.
            self.start()
        else:
            self._retry = None
            self._enter("stopped")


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
