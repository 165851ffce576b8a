"""Keeps the loaded models within the memory limits, and admits waiting models in order."""

import asyncio
import logging
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hearthd import machine
from hearthd.hosting.eviction import Resident, protected_until, victims
from hearthd.hosting.supervisor import NotWantedError, Supervisor
from hearthd.protocol.messages import Planned, ProcessSpec
from hearthd.protocol.plans import RAM, Memory, MemoryLimits, Plan, total
from settings import ANY_DEVICE, Settings

log = logging.getLogger("hearthd.models")

_PROCESS_BYTES = 100 << 20  # Python, its libraries and a small vocabulary, which no plan counts.
_LARGEST_MARGIN = 512 << 20  # For the web process and the rest of the machine.
_PAGING_FACTOR = 1.25  # A mapped model may need this many times the spare RAM, and run from the disk.


def spare_ram(pids: Collection[int] = (), *, locked: bool = False) -> int:
    """The RAM for all models and their prompt caches. `pids` are the processes that already hold some."""
    free = machine.available_memory() + sum(machine.private_memory(pid, locked=locked) for pid in pids)
    margin = min(_LARGEST_MARGIN, free // 16)
    process_overhead = _PROCESS_BYTES * max(1, len(pids))
    return max(0, free - margin - process_overhead)


def ram_limits(settings: Settings, spare: int) -> MemoryLimits:
    prompt_cache = min(settings.cache_ram or 0, spare // 2)
    spare = max(0, spare - prompt_cache)
    cap = settings.model_memory.get(RAM, settings.model_memory.get(ANY_DEVICE, math.inf))
    return MemoryLimits({RAM: int(min(cap, spare))}, int(min(cap, _PAGING_FACTOR * spare)))


def leaving_room_for(others: Sequence[tuple[ProcessSpec, Plan]], limits: MemoryLimits) -> MemoryLimits:
    """The limits for one model, given the plans of the others."""
    kept = [plan.memory for spec, plan in others if spec.keep_loaded]
    auxiliary = [plan.memory for spec, plan in others if spec.auxiliary and not spec.keep_loaded]
    return replace(limits, pinned=total(kept), auxiliary=total(auxiliary))


class _Waiting(NamedTuple):
    plan: Plan
    done: asyncio.Future[None]


class MemoryPlanner:
    def __init__(self, settings: Settings, supervisors: Collection[Supervisor]) -> None:
        self._settings = settings
        self._supervisors = supervisors
        self._device_limits: Memory = {}
        self._waiting: dict[Supervisor, _Waiting] = {}
        # For each plan, the memory that it left to the models that are kept loaded.
        self._planned_beside: dict[Supervisor, Memory] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def used(self) -> Memory:
        return total(self._granted(self._supervisors))

    def spare(self) -> int:
        pids = [supervisor.client.process.pid for supervisor in self._supervisors if supervisor.client]
        return spare_ram(pids, locked=self._settings.mlock)

    def planned_around(self) -> list[str]:
        """The keys of the models whose memory every other model's plan leaves free."""
        return sorted(
            supervisor.key
            for supervisor in self._supervisors
            if (supervisor.spec.keep_loaded or supervisor.spec.auxiliary) and not supervisor.retired
        )

    def limits_for(self, supervisor: Supervisor | None) -> MemoryLimits:
        """A device that holds none of our models is measured afresh, because other programs use it too."""
        limits = ram_limits(self._settings, self.spare())
        used = self.used
        others = []
        for other in self._supervisors:
            plan = other.granted or (other.info and other.info.plan)
            if plan and other is not supervisor and not other.retired:
                others.append((other.spec, plan))
        in_use = {name: limit for name, limit in self._device_limits.items() if used.get(name)}
        return leaving_room_for(others, replace(limits, by_device=limits.by_device | in_use))

    def limits_to_load(self, supervisor: Supervisor) -> MemoryLimits:
        limits = self.limits_for(supervisor)
        self._planned_beside[supervisor] = limits.pinned
        return limits

    async def reserve(self, supervisor: Supervisor, planned: Planned) -> None:
        self._device_limits |= planned.device_limits
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[supervisor] = _Waiting(planned.plan, done)
        try:
            self.reconsider()
            await done
        finally:
            del self._waiting[supervisor]
            del self._planned_beside[supervisor]

    def reconsider(self) -> None:
        """Grants memory to the waiting models that fit. Only the first that does not fit may evict others."""
        if self._timer:
            self._timer.cancel()
        evicting: Sequence[Supervisor] = ()
        reserved: Memory | None = None  # What the first model that does not fit needs.
        for supervisor in self._queue():
            plan, done = self._waiting[supervisor]
            if self._should_not_load(supervisor, plan):
                done.set_exception(NotWantedError())
            elif in_the_way := self._in_the_way(plan.memory):
                if reserved is None:
                    reserved = plan.memory
                    evicting = self._evictions_due(supervisor, in_the_way)
            elif self._leaves_room(plan.memory, reserved, evicting):
                supervisor.grant(plan)
                done.set_result(None)
        for supervisor in self._supervisors:
            supervisor.give_way(supervisor in evicting)

    def _queue(self) -> list[Supervisor]:
        """The waiting models in order of arrival, with those that only background keys want last."""
        waiting = [supervisor for supervisor, wait in self._waiting.items() if not wait.done.done()]
        return sorted(waiting, key=_in_background)

    def _should_not_load(self, supervisor: Supervisor, plan: Plan) -> bool:
        if not supervisor.wanted or supervisor.state != "waiting":
            return True
        return self._plan_is_outdated(supervisor, plan.memory)

    def _leaves_room(self, needs: Memory, reserved: Memory | None, evicting: Sequence[Supervisor]) -> bool:
        """While memory is being freed for an earlier model, a later model may take only what will be left."""
        if reserved is None or not evicting:
            return True
        staying = self._granted(supervisor for supervisor in self._supervisors if supervisor not in evicting)
        return self._fit_together([needs, reserved, *staying])

    def _granted(self, supervisors: Iterable[Supervisor]) -> list[Memory]:
        return [supervisor.granted.memory for supervisor in supervisors if supervisor.granted]

    def _limits(self) -> Memory:
        return self._device_limits | ram_limits(self._settings, self.spare()).by_device

    def _fit_together(self, needs: Iterable[Memory]) -> bool:
        limits = self._limits()
        return all(size <= limits[name] for name, size in total(needs).items())

    def _plan_is_outdated(self, supervisor: Supervisor, needs: Memory) -> bool:
        """Whether the models that are kept loaded have grown since the plan was made, and crowd it out."""
        kept = self._granted(
            other for other in self._supervisors if other.spec.keep_loaded and not other.retired
        )
        allowed_for = self._planned_beside.get(supervisor, {})
        grown = any(size > allowed_for.get(name, 0) for name, size in total(kept).items())
        return grown and not self._fit_together([needs, *kept])

    def _in_the_way(self, needs: Memory) -> dict[Supervisor, Resident]:
        residents = {
            supervisor: _resident(supervisor, supervisor.granted)
            for supervisor in self._supervisors
            if supervisor.granted
        }
        chosen = victims(list(residents.values()), needs, self._limits())
        return {supervisor: resident for supervisor, resident in residents.items() if resident in chosen}

    def _evictions_due(self, waiting: Supervisor, in_the_way: dict[Supervisor, Resident]) -> list[Supervisor]:
        """All the models in the way, or none while any is protected. A timer marks the protection's end."""
        loop = asyncio.get_running_loop()
        background = _in_background(waiting)
        due_at = max(protected_until(resident, for_background=background) for resident in in_the_way.values())
        if due_at > loop.time():
            if due_at < math.inf:
                self._timer = loop.call_later(due_at - loop.time() + 0.001, self.reconsider)
            return []
        for victim in in_the_way:
            if victim.state == "ready":
                log.info("Unloading %s to make room for %s", victim.spec.file.name, waiting.spec.file.name)
        return list(in_the_way)


def _in_background(supervisor: Supervisor) -> bool:
    return not supervisor.spec.keep_loaded and all(waiter.background for waiter in supervisor.waiters)


def _resident(supervisor: Supervisor, plan: Plan) -> Resident:
    requesters = supervisor.holders + supervisor.waiters
    latest_requesters = requesters or [supervisor.last_holder]
    return Resident(
        plan.memory,
        supervisor.used_at,
        supervisor.ready_at,
        supervisor.load_seconds,
        busy=bool(requesters) or not supervisor.loaded,
        background=all(requester.background for requester in latest_requesters),
        leaving=supervisor.state == "stopping",
        keep_loaded=supervisor.spec.keep_loaded and not supervisor.retired,
    )
