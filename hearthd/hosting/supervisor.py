"""Keeps one model available: starts its process on demand, watches it, and replaces it when it fails."""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal, Protocol

from hearthd.errors import HearthError, shutting_down, unavailable
from hearthd.hosting.client import ModelClient
from hearthd.hosting.watch import FileWatch
from hearthd.models.files import plan_in_words
from hearthd.models.kinds import KINDS
from hearthd.protocol.messages import (
    Load,
    Loading,
    MakeWay,
    ModelFile,
    ModelInfo,
    Planned,
    Proceed,
    ProcessSpec,
    Stop,
)
from hearthd.protocol.plans import Plan
from hearthd.protocol.stats import Stats, shared_file
from settings import duration_in_words

log = logging.getLogger("hearthd.models")

State = Literal["stopped", "starting", "waiting", "ready", "yielding", "draining", "stopping", "failed"]

# What may follow each state. docs/architecture.md says what they mean.
_NEXT = MappingProxyType(
    {
        "stopped": ("starting",),
        "starting": ("waiting", "ready", "stopping"),
        "waiting": ("starting", "stopping"),
        "ready": ("yielding", "draining", "stopping"),
        "yielding": ("ready", "draining", "stopping"),
        "draining": ("stopping",),
        "stopping": ("stopped", "failed"),
        "failed": ("stopped",),
    }
)
_LONGEST_BACKOFF = 60.0
_WATCH_SECONDS = 1.0
_SHORTEST_WATCH_SECONDS = 0.05
_EXIT_PATIENCE_SECONDS = 30.0  # Without progress, when the server is stopping.


@dataclass(frozen=True)
class Requester:
    """Whoever holds a lease, or waits for one. The server itself has no `person_id`."""

    person_id: str
    background: bool = False
    urgent: bool = False  # Speech, which goes ahead of other models' work.


class NotWantedError(Exception):
    """A model that waits for memory need not load as planned: its requests have left or its plan is old."""


class Resources(Protocol):
    """What the models share. resources.py has the real one."""

    def load_message(self, supervisor: "Supervisor", spec: ProcessSpec) -> Load: ...

    async def reserve(self, supervisor: "Supervisor", planned: Planned) -> Proceed:
        """Returns when the model may allocate, or raises NotWantedError."""

    def changed(self) -> None:
        """A state or a lease has changed."""


class Observer(Protocol):
    def report_loading(self, loading: Loading) -> None: ...

    def report_failure(self, message: str) -> None: ...


class Supervisor:
    """Runs one model's processes, one after another. Only its own methods change its state.

    Callers take a lease rather than check the state, which could change before they acted.
    """

    def __init__(self, spec: ProcessSpec, resources: Resources, observer: Observer) -> None:
        self._now = asyncio.get_running_loop().time  # The same clock as time.monotonic().
        self._resources = resources
        self._observer = observer
        self._state_changed = asyncio.Event()
        self._state_since = self._now()
        self._life: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None
        self._refusal: HearthError | None = None  # The error for leases once the model is retired.
        self.state: State = "stopped"
        self.key = spec.key
        self.spec = spec
        self.kind = KINDS[spec.file.kind]
        self.watch = FileWatch(spec.file)
        self.holders: list[Requester] = []
        self.waiters: list[Requester] = []
        self.last_holder = Requester("")
        self.used_at = self._now()
        self.ready_at = math.inf
        self.load_seconds = 0.0
        self.stats_descriptor = shared_file()
        self.stats = Stats.in_file(self.stats_descriptor)
        self.client: ModelClient | None = None
        self.granted: Plan | None = None  # Set from the grant of memory until the process has ended.
        self.last_plan: Plan | None = None
        self.info: ModelInfo | None = None  # It outlives the process.
        self.failure: HearthError | None = None  # The latest failure, until the model has loaded again.
        self.failures = 0  # Since the model last finished some work.
        self.total_failures = 0
        self.total_loads = 0

    @property
    def loaded(self) -> bool:
        return self.state in ("ready", "yielding", "draining")

    @property
    def shown_state(self) -> str:
        """Users see a model that is finishing its answers as ready."""
        return "ready" if self.loaded else self.state

    @property
    def failing(self) -> bool:
        """True during a back-off, and until an essential model has loaded again."""
        return self._retry is not None

    @property
    def retired(self) -> bool:
        return self._refusal is not None

    @property
    def wanted(self) -> bool:
        return bool(self.waiters) or self.spec.keep_loaded or self.failing

    @contextlib.asynccontextmanager
    async def lease(self, requester: Requester) -> AsyncIterator[ModelClient]:
        """Starts the model if need be, and keeps it loaded until the block ends."""
        self.waiters.append(requester)
        try:
            client = await self._ready_client()
            self.holders.append(requester)
        finally:
            self.waiters.remove(requester)
            self._resources.changed()
        try:
            yield client
        finally:
            self.holders.remove(requester)
            self.used_at = self._now()
            self.last_holder = requester
            self._unload_if_drained()
            self._resources.changed()

    def start(self) -> None:
        if self.state == "stopped" and not self.retired:
            self.ready_at = math.inf
            self._enter("starting")
            self._life = asyncio.create_task(self._live(self.spec))

    def configure(self, spec: ProcessSpec) -> None:
        """If the spec needs another process, running answers finish on this one first."""
        changed = not spec.same_process(self.spec)
        self.spec = spec
        if changed:
            self.reset()
        self._wake()  # The time until it counts as idle may be shorter now.

    def reset(self) -> None:
        """Forget the model's plan and failures, which were for other settings."""
        self.info = None
        self.last_plan = None
        self.failure = None
        self.failures = 0
        if self.state == "failed":
            self._end_backoff()
        else:
            self._drain()

    def inspected(self, spec: ProcessSpec, result: ModelInfo | HearthError) -> None:
        """Takes what was learnt without a load, unless the spec has changed meanwhile."""
        if spec != self.spec or self.retired:
            return
        if isinstance(result, HearthError):
            self.failure = result.copy()
            log.error("%s", self.failure)
        else:
            self.info = self.info or result

    def grant(self, plan: Plan) -> None:
        self.granted = plan

    def share_cpu(self, share: float) -> None:
        """A share of 0 means that no other model wants the CPU."""
        was_alone = not self.stats.cpu_share
        self.stats.cpu_share = share
        if was_alone and share and self.client and self.loaded:
            self.client.send(MakeWay())  # The model may be in a long step.

    def found_cache(self, size: int) -> None:
        """Records the size of the prompt cache on disk, until the process counts it itself."""
        self.stats.disk_cache_bytes = size

    def give_way(self, wanted: bool) -> None:
        """While the model yields, new leases wait, and the process leaves once the held leases end."""
        if wanted and self.state == "ready":
            self._enter("yielding")
            self._unload_if_drained()
        elif not wanted and self.state == "yielding":
            self._enter("ready")

    async def check_file(self) -> None:
        await self.watch.check(loaded=self.loaded)
        if self.loaded and self.watch.change == "overwritten":
            self.failures = 0  # The model is not at fault, so there is no back-off.
            self._kill("was stopped because the model's file was overwritten")
        elif self.loaded and self.watch.change and not self.holders:
            log.info("The file of %s has changed, so it is loaded again", self.spec.file.name)
            self._unload()

    async def unload_if_idle(self) -> None:
        if self.loaded and not self.holders:
            self._unload()
            await self.wait_stopped()

    def retire(self, error: HearthError) -> None:
        """Takes the model out of service for good. Running answers finish, and later leases get `error`."""
        self._refusal = error
        if self._retry:
            self._retry.cancel()
        self._drain()
        self._wake()

    def stop(self) -> None:
        """Retires the model and returns at once, while the process ends its jobs and saves its cache."""
        self.retire(shutting_down())
        if self.loaded:
            self._unload()

    async def wait_stopped(self) -> None:
        if self._life:
            await asyncio.shield(self._life)

    def close(self) -> None:
        os.close(self.stats_descriptor)

    async def _ready_client(self) -> ModelClient:
        if self.state == "ready":
            await self.check_file()
        while not self._refusal:
            if self.state == "ready" and self.client:
                return self.client
            if self.state == "failed":
                wait = max(1, math.ceil(self._state_since + self._backoff() - self._now()))
                raise unavailable(f"The model cannot be run now. {self.failure}", "model_unavailable", wait)
            self.start()
            self._resources.changed()
            await self._state_changed.wait()
        raise self._refusal.copy()

    def _is_stopping(self) -> bool:
        return self.state == "stopping"

    def _wake(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()

    def _enter(self, state: State) -> None:
        if state != self.state:
            assert state in _NEXT[self.state], f"{self.state} to {state}"
            self.state = state
            self._state_since = self._now()
            self._wake()
            self._resources.changed()

    def _drain(self) -> None:
        if self.loaded:
            self._enter("draining")
            self._unload_if_drained()
        elif self.state in ("starting", "waiting"):
            self._kill("")

    def _unload_if_drained(self) -> None:
        if self.state in ("yielding", "draining") and not self.holders:
            self._unload()

    def _unload(self) -> None:
        assert self.client
        self.client.send(Stop())
        self._enter("stopping")

    def _kill(self, because: str) -> None:
        if self.client:
            self.client.kill(because)
        self._enter("stopping")

    async def _live(self, spec: ProcessSpec) -> None:
        """One process, from its start to its end."""
        name = spec.file.name
        failure = None
        try:
            if cause := await self._run_process(spec):
                failure = HearthError(f"The process of {name} {cause}.", code="model_crashed")
        except NotWantedError:
            pass
        except HearthError as error:
            failure = error.copy()
        except Exception as error:
            log.exception("Running %s failed", name)
            failure = HearthError(f"{name} could not be run: {error!r}", code="internal_error")
        self._enter("stopping")
        client = self.client
        self.client = None
        self.granted = None
        self._clear_gauges()
        if client:
            client.fail_all(self._refusal or _crashed())
            if client.finished_work:
                self.failures = 0
        if failure and spec.same_process(self.spec) and not self.retired:
            self._fail(failure)
        elif self.failing:  # This was a retry, and it was cut short.
            self._end_backoff()
        else:
            self._enter("stopped")

    def _clear_gauges(self) -> None:
        self.stats.waiting = 0
        self.stats.running = 0
        self.stats.pool_tokens = 0
        self.stats.ram_cache_bytes = 0

    async def _run_process(self, spec: ProcessSpec) -> str:
        """Returns how the process ended, or an empty string if it was asked to end."""
        started = self._now()
        file = await self._open_file(spec.file)
        if not file:
            return ""
        message = self._resources.load_message(self, replace(spec, file=file))
        client = ModelClient(message, self._observer.report_loading)
        self.client = client
        try:
            await self._oversee(client, started)
            asked_to_stop = self._is_stopping()
        finally:
            self._enter("stopping")
            await client.close()
        if client.killed_because is not None:
            return client.killed_because
        if asked_to_stop and client.process.returncode == 0:
            return ""
        await self.watch.check(loaded=True)
        return client.describe_end(overwritten=self.watch.change == "overwritten")

    async def _open_file(self, file: ModelFile) -> ModelFile | None:
        """Returns None if the model is told to stop first. On a stalled share, opening may never end."""
        opening = asyncio.create_task(self.watch.open(file))
        while not (opening.done() or self._is_stopping()):
            await asyncio.wait([opening], timeout=_WATCH_SECONDS)
        if self._is_stopping():
            opening.cancel()
            return None
        return opening.result()

    async def _oversee(self, client: ModelClient, started: float) -> None:
        """Returns when the process has hung up, or has been killed."""
        running = asyncio.create_task(client.run())
        starting = asyncio.create_task(self._bring_up(client, started))
        try:
            while not running.done() and client.killed_because is None:
                changed = asyncio.create_task(self._state_changed.wait())
                awaited = [running, changed] if starting.done() else [running, changed, starting]
                await asyncio.wait(
                    awaited, timeout=self._watch_seconds(client), return_when=asyncio.FIRST_COMPLETED
                )
                changed.cancel()
                if starting.done():
                    starting.result()  # Raises if the load failed.
                if not running.done() and self.state != "waiting":
                    self._check_progress(client)
            if running.done():
                running.result()
        finally:
            running.cancel()
            starting.cancel()

    def _watch_seconds(self, client: ModelClient) -> float:
        """How long until the process is next checked for a hang, or for being idle."""
        step_timeout = self.spec.settings.step_timeout
        if self.state != "ready":
            return min(_WATCH_SECONDS, step_timeout / 4)
        now = self._now()
        waiting_since = client.waiting_since(self.stats.progress_at)
        hung_at = (waiting_since or now) + step_timeout
        idle_at = self.used_at + self.spec.idle_seconds
        return max(min(hung_at, idle_at) - now, _SHORTEST_WATCH_SECONDS)

    async def _bring_up(self, client: ModelClient, started: float) -> None:
        def advance(state: State) -> None:
            if self._is_stopping():  # The process was killed during the wait.
                raise NotWantedError
            self._enter(state)

        planned = await client.next_stage(Planned)
        advance("waiting")
        client.send(await self._resources.reserve(self, planned))
        started += self._now() - self._state_since  # The wait for memory is not load time.
        advance("starting")
        info = await client.next_stage(ModelInfo)
        advance("ready")
        self.load_seconds = self._now() - started
        self.ready_at = self._now()
        self.used_at = self._now()
        self.info = info
        self.last_plan = info.plan
        self.failure = None
        self._retry = None
        self.total_loads += 1
        words = plan_in_words(info.plan)
        if info.kernels:
            words += f", with {info.kernels} CPU kernels"
        log.info("Loaded %s in %.1f s: %s", info.file.name, self.load_seconds, words)

    def _check_progress(self, client: ModelClient) -> None:
        now = self._now()
        progress_at = self.stats.progress_at
        settings = self.spec.settings
        # A hang is timed from `since`, which is None while a loaded model has no calls.
        since = client.waiting_since(progress_at) if self.loaded else max(self._state_since, progress_at)
        if self.retired and self._is_stopping() and now - (since or now) > _EXIT_PATIENCE_SECONDS:
            log.warning("%s is not stopping, so it is killed before its cache is saved", self.spec.file.name)
            self._kill("did not stop")
        elif since is not None and now - since > settings.step_timeout:
            hint = "A worker may be frozen" if settings.rpc else "Raise that if the machine is so slow"
            timeout = duration_in_words(settings.step_timeout)
            self._kill(f"made no progress within --step-timeout ({timeout}). {hint}")
        elif self.loaded and (self.holders or self.waiters or client.busy):
            self.used_at = now
        elif self.loaded and now - self.used_at > self.spec.idle_seconds:
            log.info("Idle: unloading %s", self.spec.file.name)
            self._unload()

    def _fail(self, failure: HearthError) -> None:
        self.failure = failure
        self.failures += 1
        self.total_failures += 1
        had_loaded = self.ready_at < math.inf
        if had_loaded and self.failures == 1:
            log.error("%s The next request starts it again.", failure)
            self._enter("stopped")
            return
        delay = self._backoff()
        retry_note = f" Trying again in {delay:.0f} s." if self.spec.essential else ""
        self._observer.report_failure(failure.message + retry_note)
        self._retry = asyncio.get_running_loop().call_later(delay, self._end_backoff)
        self._enter("failed")

    def _backoff(self) -> float:
        return min(_LONGEST_BACKOFF, 2.0 ** min(self.failures - 1, 10))

    def _end_backoff(self) -> None:
        assert self._retry
        self._retry.cancel()
        self._enter("stopped")
        if self.spec.essential:  # A proxy that trusts /health would send no request.
            self.start()
        else:
            self._retry = None


def _crashed() -> HearthError:
    message = "The model's process ended during this request. The server's log says why. Send it again."
    return unavailable(message, "model_crashed", 1)
