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
    users = {model: set(each) for model, each in requesters.items() if each}
    spread = Counter(requester for each in users.values() for requester in each)
    weights = {model: sum(_weight(one) / spread[one] for one in each) for model, each in users.items()}
    return {model: weight / sum(weights.values()) for model, weight in weights.items() if len(weights) > 1}


def _weight(requester: Requester) -> float:
    return _BACKGROUND_WEIGHT if requester.background else _URGENT_WEIGHT if requester.urgent else 1.0


class SharedResources:
    def __init__(self, settings: Settings, models: list[Supervisor]) -> None:
        self._settings = settings
        self.models = models
        self.memory = MemoryPlanner(settings, self.models)
        self._cpu_descriptor = shared_file()
        self._scheduled = False
        self._folders: CacheFolders | None = None
        self._dividing = asyncio.Lock()
        self._idle_sizes: dict[str, int] = {}  # Of the folders of models that are not loaded.
        self._budgets: dict[Supervisor, CacheBudget] = {}
        self._ram_cache = 0

    @property
    def disk_cache_bytes(self) -> int:
        return sum(self._idle_sizes.values()) + sum(model.stats.disk_cache_bytes for model in self._budgets)

    def leave_disk_alone(self) -> None:
        """For a second server on one state folder, whose budget the first already fills."""
        self._folders = CacheFolders(self._settings.prompt_cache_dir, 0)

    def load_message(self, model: Supervisor, spec: ProcessSpec) -> Load:
        earlier_plan = model.last_plan if model.info and model.info.file == spec.file else None
        folder, limits = self._settings.prompt_cache_dir / model.key, self.memory.limits_to_load(model)
        return Load(spec, limits, earlier_plan, folder, model.stats_descriptor, self._cpu_descriptor)

    async def reserve(self, model: Supervisor, planned: Planned) -> Proceed:
        await self.memory.reserve(model, planned)
        await self.divide_cache(afresh=True)
        return Proceed(self._budgets.get(model, CacheBudget(0, 0)))

    def changed(self) -> None:
        if not self._scheduled:  # Later, when whoever this change wakes has taken their lease.
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._react)

    async def divide_cache(self, *, afresh: bool = False) -> None:
        """Call it now and then. Unloaded models' folders shrink first, so that the budget always holds."""
        async with self._dividing:
            settings = self._settings
            if not self._folders:
                self._folders = await asyncio.to_thread(
                    CacheFolders, settings.prompt_cache_dir, settings.cache_disk
                )
            folders = self._folders
            loaded = {each.key: each for each in self.models if each.granted and each.kind.generates}
            if afresh or set(loaded.values()) != self._budgets.keys():
                self._ram_cache = self._ram_cache_size()
                writing = [model.key for model in self._budgets if model.loaded]
                self._idle_sizes = await asyncio.to_thread(folders.sizes, writing)
                for key, model in loaded.items():
                    if key not in writing:
                        model.found_cache(self._idle_sizes.pop(key, 0))
            sizes = self._idle_sizes | {key: model.stats.disk_cache_bytes for key, model in loaded.items()}
            shares = fair_shares(folders.budget, sizes, loaded)
            for key, size in self._idle_sizes.items():
                if folders.budget and size > shares[key]:
                    self._idle_sizes[key] = await asyncio.to_thread(folders.trim, key, shares[key])
            ram = self._ram_cache // max(1, len(loaded))
            self._announce({model: CacheBudget(ram, shares[key]) for key, model in loaded.items()})

    async def release(self, model: Supervisor) -> None:
        """For a retired model whose process has ended. Its cache goes too, unless it has been added again."""
        model.close()
        if self._folders and all(other.key != model.key for other in self.models):
            await asyncio.to_thread(self._folders.forget, model.key)
        await self.divide_cache(afresh=True)

    def _ram_cache_size(self) -> int:
        if self._settings.cache_ram is not None:
            return self._settings.cache_ram
        return max(0, min(_LARGEST_RAM_CACHE, (self.memory.spare() - self.memory.used.get(RAM, 0)) // 4))

    def _announce(self, budgets: dict[Supervisor, CacheBudget]) -> None:
        for model, budget in budgets.items():
            # One that is still waiting gets its first budget with Proceed.
            if model.client and model.state != "waiting" and budget != self._budgets.get(model):
                model.client.send(budget)
        self._budgets = budgets

    def _react(self) -> None:
        self._scheduled = False
        self.memory.reconsider()
        on_cpu = [model for model in self.models if model.granted and model.granted.uses_cpu]
        shares = cpu_shares(
            {
                model: model.holders if model.state == "ready" or model.holders else model.waiters
                for model in on_cpu
            }
        )
        for model in on_cpu:
            model.share_cpu(shares.get(model, 0.0))
