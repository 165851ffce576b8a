"""Keeps the loaded models within the memory limits, and lets those that wait in, in their order."""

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
_PAGING = 1.25


def spare_ram(pids: Collection[int] = (), *, locked: bool = False) -> int:
    """For all models and their prompt caches. `pids` are the processes that hold some of it now."""
    free = machine.available_memory() + sum(machine.private_memory(pid, locked=locked) for pid in pids)
    return max(0, free - min(_LARGEST_MARGIN, free // 16) - _PROCESS_BYTES * max(1, len(pids)))


def ram_limits(settings: Settings, spare: int) -> MemoryLimits:
    spare = max(0, spare - min(settings.cache_ram or 0, spare // 2))
    cap = settings.model_memory.get(RAM, settings.model_memory.get(ANY_DEVICE, math.inf))
    return MemoryLimits({RAM: int(min(cap, spare))}, int(min(cap, _PAGING * spare)))


def leaving_room_for(others: Sequence[tuple[ProcessSpec, Plan]], limits: MemoryLimits) -> MemoryLimits:
    """The limits for one model, given the plans of the others."""
    kept = [plan.memory for spec, plan in others if spec.keep_loaded]
    auxiliary = [plan.memory for spec, plan in others if spec.auxiliary and not spec.keep_loaded]
    return replace(limits, pinned=total(kept), auxiliary=total(auxiliary))


class _Waiting(NamedTuple):
    plan: Plan
    done: asyncio.Future[None]


class MemoryPlanner:
    def __init__(self, settings: Settings, models: Collection[Supervisor]) -> None:
        self._settings = settings
        self._models = models
        self._device_limits: Memory = {}
        self._waiting: dict[Supervisor, _Waiting] = {}
        self._planned_beside: dict[Supervisor, Memory] = {}  # The pinned memory that each plan allowed for.
        self._timer: asyncio.TimerHandle | None = None

    @property
    def used(self) -> Memory:
        return total(self._granted(self._models))

    def spare(self) -> int:
        return spare_ram(
            [model.client.process.pid for model in self._models if model.client], locked=self._settings.mlock
        )

    def planned_around(self) -> list[str]:
        """The keys of the models whose memory every other model's plan leaves free."""
        return sorted(
            each.key
            for each in self._models
            if (each.spec.keep_loaded or each.spec.auxiliary) and not each.retired
        )

    def limits_for(self, model: Supervisor | None) -> MemoryLimits:
        """A device that holds none of our models is measured afresh, because other programs use it too."""
        limits, used = ram_limits(self._settings, self.spare()), self.used
        others = []
        for other in self._models:
            plan = other.granted or (other.info and other.info.plan)
            if plan and other is not model and not other.retired:
                others.append((other.spec, plan))
        in_use = {name: limit for name, limit in self._device_limits.items() if used.get(name)}
        return leaving_room_for(others, replace(limits, by_device=limits.by_device | in_use))

    def limits_to_load(self, model: Supervisor) -> MemoryLimits:
        limits = self.limits_for(model)
        self._planned_beside[model] = limits.pinned
        return limits

    async def reserve(self, model: Supervisor, planned: Planned) -> None:
        self._device_limits |= planned.device_limits
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting[model] = _Waiting(planned.plan, done)
        try:
            self.reconsider()
            await done
        finally:
            del self._waiting[model], self._planned_beside[model]

    def reconsider(self) -> None:
        """Grants what fits. The first model that does not fit has the others leave, when it is time."""
        if self._timer:
            self._timer.cancel()
        going: Sequence[Supervisor] = ()
        first: Memory | None = None
        for model in sorted(
            (each for each, wait in self._waiting.items() if not wait.done.done()), key=_in_background
        ):
            plan, done = self._waiting[model]
            staying = self._granted(each for each in self._models if each not in going)
            if not model.wanted or model.state != "waiting" or self._pins_have_grown(model, plan.memory):
                done.set_exception(NotWantedError())
            elif in_the_way := self._in_the_way(plan.memory):
                if first is None:
                    first, going = plan.memory, self._due(model, in_the_way)
            # While memory is being freed for the first, a later one may take only what that will leave.
            elif first is None or not going or self._fit_together([plan.memory, first, *staying]):
                model.grant(plan)
                done.set_result(None)
        for each in self._models:
            each.give_way(each in going)

    def _granted(self, models: Iterable[Supervisor]) -> list[Memory]:
        return [each.granted.memory for each in models if each.granted]

    def _limits(self) -> Memory:
        return self._device_limits | ram_limits(self._settings, self.spare()).by_device

    def _fit_together(self, needs: Iterable[Memory]) -> bool:
        limits = self._limits()
        return all(size <= limits[name] for name, size in total(needs).items())

    def _pins_have_grown(self, model: Supervisor, needs: Memory) -> bool:
        """Since its plan was made, so that it no longer fits beside them."""
        pinned = self._granted(each for each in self._models if each.spec.keep_loaded and not each.retired)
        known = self._planned_beside.get(model, {})
        grown = any(size > known.get(name, 0) for name, size in total(pinned).items())
        return grown and not self._fit_together([needs, *pinned])

    def _in_the_way(self, needs: Memory) -> dict[Supervisor, Resident]:
        residents = {each: _resident(each, each.granted) for each in self._models if each.granted}
        chosen = victims(list(residents.values()), needs, self._limits())
        return {each: resident for each, resident in residents.items() if resident in chosen}

    def _due(self, model: Supervisor, in_the_way: dict[Supervisor, Resident]) -> list[Supervisor]:
        loop, background = asyncio.get_running_loop(), _in_background(model)
        due_at = max(protected_until(each, for_background=background) for each in in_the_way.values())
        if due_at > loop.time():
            if due_at < math.inf:
                self._timer = loop.call_later(due_at - loop.time() + 0.001, self.reconsider)
            return []
        for each in in_the_way:
            if each.state == "ready":
                log.info("Unloading %s to make room for %s", each.spec.file.name, model.spec.file.name)
        return list(in_the_way)


def _in_background(model: Supervisor) -> bool:
    return not model.spec.keep_loaded and all(each.background for each in model.waiters)


def _resident(model: Supervisor, plan: Plan) -> Resident:
    requesters = model.holders + model.waiters
    return Resident(
        plan.memory,
        model.used_at,
        model.ready_at,
        model.load_seconds,
        busy=bool(requesters) or not model.loaded,
        background=all(each.background for each in requesters or [model.last_holder]),
        leaving=model.state == "stopping",
        pinned=model.spec.keep_loaded and not model.retired,
    )
