"""Hands memory, the prompt cache and the CPU out to the supervisors."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

from hearthd.hosting.cache import CacheFolders, fair_shares
from hearthd.hosting.memory import MemoryPlanner
from hearthd.hosting.supervisor import Requester, Supervisor
from hearthd.protocol.messages import CacheBudget, Load, Planned, Proceed, ProcessSpec
from hearthd.protocol.plans import RAM
from hearthd.protocol.stats import shared_file
from settings import Settings

_LARGEST_RAM_CACHE = 8 << 30


K = TypeVar("K")

_BACKGROUND_WEIGHT = 0.05
_URGENT_WEIGHT = 20.0  # The other model's slice then ends with its step.


def cpu_shares(requesters: Mapping[K, Collection[Requester]]) -> dict[K, float]:
    """Each requester counts once, divided between their models. With one busy model there are no shares."""
    busy = {model: set(users) for model, users in requesters.items() if users}
    if len(busy) < 2:
        return {}
    models_in_use = Counter(requester for users in busy.values() for requester in users)
    weights = {}
    for model, users in busy.items():
        weights[model] = sum(_weight(requester) / models_in_use[requester] for requester in users)
    total_weight = sum(weights.values())
    return {model: weight / total_weight for model, weight in weights.items()}


def _weight(requester: Requester) -> float:
    if requester.background:
        return _BACKGROUND_WEIGHT
    if requester.urgent:
        return _URGENT_WEIGHT
    return 1.0


class SharedResources:
    def __init__(self, settings: Settings, supervisors: list[Supervisor]) -> None:
        self._settings = settings
        self.supervisors = supervisors
        self.memory = MemoryPlanner(settings, self.supervisors)
        self._cpu_descriptor = shared_file()
        self._scheduled = False
        self.activity = asyncio.Event()  # Set whenever a model's state or leases change.
        self._folders: CacheFolders | None = None
        self._dividing = asyncio.Lock()
        self._idle_sizes: dict[str, int] = {}  # Of the folders of models that are not loaded.
        self._budgets: dict[Supervisor, CacheBudget] = {}
        self._ram_cache = 0

    @property
    def disk_cache_bytes(self) -> int:
        loaded_bytes = sum(supervisor.stats.disk_cache_bytes for supervisor in self._budgets)
        return sum(self._idle_sizes.values()) + loaded_bytes

    def leave_disk_alone(self) -> None:
        """For a second server on one state folder, whose budget the first already fills."""
        self._folders = CacheFolders(self._settings.prompt_cache_dir, 0)

    def load_message(self, supervisor: Supervisor, spec: ProcessSpec) -> Load:
        same_file = supervisor.info and supervisor.info.file == spec.file
        earlier_plan = supervisor.last_plan if same_file else None
        folder = self._settings.prompt_cache_dir / supervisor.key
        limits = self.memory.limits_to_load(supervisor)
        return Load(spec, limits, earlier_plan, folder, supervisor.stats_descriptor, self._cpu_descriptor)

    async def reserve(self, supervisor: Supervisor, planned: Planned) -> Proceed:
        await self.memory.reserve(supervisor, planned)
        await self.divide_cache(afresh=True)
        return Proceed(self._budgets.get(supervisor, CacheBudget(0, 0)))

    def changed(self) -> None:
        self.activity.set()
        # The reaction is deferred, so that the requests that this change wakes take their leases first.
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._react)

    async def divide_cache(self, *, afresh: bool = False) -> None:
        """Runs periodically. Unloaded models' folders shrink first, so that the budget always holds."""
        async with self._dividing:
            settings = self._settings
            if not self._folders:
                self._folders = await asyncio.to_thread(
                    CacheFolders, settings.prompt_cache_dir, settings.cache_disk
                )
            folders = self._folders
            loaded = {
                supervisor.key: supervisor
                for supervisor in self.supervisors
                if supervisor.granted and supervisor.kind.generates
            }
            if afresh or set(loaded.values()) != self._budgets.keys():
                self._ram_cache = self._ram_cache_size()
                await self._measure_folders(folders, loaded)
            loaded_sizes = {key: supervisor.stats.disk_cache_bytes for key, supervisor in loaded.items()}
            shares = fair_shares(folders.budget, self._idle_sizes | loaded_sizes, loaded)
            await self._trim_idle_folders(folders, shares)
            ram = self._ram_cache // max(1, len(loaded))
            self._announce({supervisor: CacheBudget(ram, shares[key]) for key, supervisor in loaded.items()})

    async def _measure_folders(self, folders: CacheFolders, loaded: Mapping[str, Supervisor]) -> None:
        """A process that is already writing to its folder counts those bytes itself."""
        writing = [supervisor.key for supervisor in self._budgets if supervisor.loaded]
        self._idle_sizes = await asyncio.to_thread(folders.sizes, writing)
        for key, supervisor in loaded.items():
            if key not in writing:
                supervisor.found_cache(self._idle_sizes.pop(key, 0))

    async def _trim_idle_folders(self, folders: CacheFolders, shares: Mapping[str, int]) -> None:
        for key, size in self._idle_sizes.items():
            if folders.budget and size > shares[key]:
                self._idle_sizes[key] = await asyncio.to_thread(folders.trim, key, shares[key])

    async def release(self, supervisor: Supervisor) -> None:
        """Call when a retired model's process has ended. Its cache goes, unless the model was added again."""
        supervisor.close()
        if self._folders and all(other.key != supervisor.key for other in self.supervisors):
            await asyncio.to_thread(self._folders.forget, supervisor.key)
        await self.divide_cache(afresh=True)

    def _ram_cache_size(self) -> int:
        if self._settings.cache_ram is not None:
            return self._settings.cache_ram
        unused = self.memory.spare() - self.memory.used.get(RAM, 0)
        return max(0, min(_LARGEST_RAM_CACHE, unused // 4))

    def _announce(self, budgets: dict[Supervisor, CacheBudget]) -> None:
        for supervisor, budget in budgets.items():
            # A model that is still waiting gets its first budget with Proceed.
            if (
                supervisor.client
                and supervisor.state != "waiting"
                and budget != self._budgets.get(supervisor)
            ):
                supervisor.client.send(budget)
        self._budgets = budgets

    def _react(self) -> None:
        self._scheduled = False
        self.memory.reconsider()
        on_cpu = [
            supervisor
            for supervisor in self.supervisors
            if supervisor.granted and supervisor.granted.uses_cpu
        ]
        requesters = {}
        for supervisor in on_cpu:
            if supervisor.state == "ready" or supervisor.holders:
                requesters[supervisor] = supervisor.holders
            else:
                requesters[supervisor] = supervisor.waiters
        shares = cpu_shares(requesters)
        for supervisor in on_cpu:
            supervisor.share_cpu(shares.get(supervisor, 0.0))
