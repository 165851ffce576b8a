"""Plans a model's memory from llama.cpp's own figures. Each kind of model adds how it is started."""

import contextlib
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from hearthd.errors import HearthError
from hearthd.models.files import in_words
from hearthd.models.header import model_value
from hearthd.protocol.messages import (
    Aborting,
    CacheBudget,
    Inspect,
    Load,
    Loading,
    ModelInfo,
    Planned,
    Proceed,
)
from hearthd.protocol.plans import RAM, Layout, Memory, Plan, total
from hearthd.protocol.stats import Stats
from hearthd.runtime.engine.cpu_lock import CpuLock
from hearthd.runtime.llama import fit, footprint, native
from hearthd.runtime.llama.context import Context
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.placement import Placement

log = logging.getLogger(__name__)

M = TypeVar("M", covariant=True)

_UNKNOWN_CONTEXT = 2048


@dataclass(frozen=True)
class Link:
    """What a running model shares with the web process and with other models."""

    send: Callable[[object], None]
    stats: Stats
    cpu: CpuLock
    cache_folder: Path
    cache_budget: CacheBudget


class LlamaLoader(ABC, Generic[M]):
    """The base of the kinds that llama.cpp runs. main.py says what a loader must do."""

    longest_default: int
    can_stretch: bool  # Whether the context may be longer than the model was trained for.

    def __init__(self, message: Load | Inspect, send: Callable[[object], None] = lambda _: None) -> None:
        if message.spec.settings.kernels:
            # llama.cpp would fuse each RMS norm with the multiplication after it, and offer our kernels
            # neither. It reads this once, when it starts.
            os.environ["GGML_CPU_DISABLE_FUSION"] = "1"
        native.on_abort(lambda cause: send(Aborting(cause)))
        self._send = send
        self.file = message.spec.file
        self.settings = message.spec.settings
        self.spec = message.spec
        self._least_context = message.spec.least_context
        self._limits = message.limits
        self.placement = Placement(message.spec, message.limits)
        self._measured: dict[str, fit.Needs] = {}
        overall = message.limits.by_device | self.placement.device_limits
        free = _without(overall, message.limits.pinned)
        earlier = message.earlier_plan if isinstance(message, Load) else None
        if earlier and _within(earlier.memory, free) and not self._is_cramped(earlier):
            self.plan = earlier
        else:
            self.plan = self._make_plan(free)

    @abstractmethod
    def parallel(self, model: LlamaModel) -> int: ...

    @abstractmethod
    def context_params(self, model: LlamaModel, context: int) -> Any: ...

    @abstractmethod
    def describe(self, model: LlamaModel) -> ModelInfo: ...

    @abstractmethod
    def start(self, model: LlamaModel, link: Link) -> M: ...

    def extras(self) -> list[Layout]:
        """The combinations of extras, such as a drafter, that the model may have, from most to fewest."""
        return [Layout(0)]

    def other_memory(self, context: Context, layout: Layout) -> Memory:
        """The memory that the layout takes beside the model and its context."""
        return {}

    def inspect(self) -> ModelInfo:
        return self.describe(self.placement.dry_load(self.plan.layout))

    def planned(self) -> Planned:
        return Planned(self.plan, self.placement.device_limits)

    def get_ready(self) -> None:
        self.placement.install_kernels()

    def load(self, message: Load, proceed: Proceed) -> M:
        stats = Stats.in_file(message.stats_descriptor)

        def progress(loading: Loading) -> None:
            stats.record_progress()
            self._send(loading)

        model = self.placement.load(self.plan.layout, progress)
        cpu = CpuLock(message.cpu_descriptor if self.plan.uses_cpu else None, stats, native.end_idle_threads)
        return self.start(model, Link(self._send, stats, cpu, message.cache_folder, proceed.cache))

    def common_info(self) -> ModelInfo:
        placement = self.placement
        metadata = {
            key: value for key, value in placement.metadata.items() if not key.startswith("tokenizer.")
        }
        return ModelInfo(self.file, metadata, placement.quantization, self.plan, placement.kernels_name)

    def _is_cramped(self, plan: Plan) -> bool:
        """A cramped plan is made again at each load, since another program may have given memory back."""
        partly_offloaded = bool(self.placement.devices) and plan.uses_cpu
        fullest = self.extras()[0]
        lacks_an_extra = (fullest.drafter, fullest.shortlist) != (plan.layout.drafter, plan.layout.shortlist)
        return plan.layout.paged or lacks_an_extra or partly_offloaded or plan.context < self._usual_context()

    def _make_plan(self, free: Memory) -> Plan:
        beside = _without(free, self._limits.auxiliary)
        layout = self._fit(beside)
        if self._measure(layout).memory[RAM] > beside[RAM] or layout.context < self._usual_context():
            layout = self._fit(free)
        if self._measure(layout).memory[RAM] > free[RAM]:
            layout = self._paged(layout, free[RAM])
        elif layout.context < self._usual_context():
            log.warning("Memory is short, so %s holds only %d tokens", self.file.name, layout.context)
        needs = self._measure(layout).memory
        if short := [name for name in layout.shares if needs.get(name, 0) > free[name]]:
            log.warning(
                "%s may not fit on %s with these settings. Leave them out to let it fit.",
                self.file.name,
                short[0],
            )
        parallel = self.parallel(self.placement.dry_load(layout))
        return Plan(layout, self.placement.layers, parallel, self.placement.threads, needs)

    def _fit(self, free: Memory) -> Layout:
        """The best layout. No extra may cost the model a layer on the GPU, or its usual context."""
        choices = self._choices(free)
        usual = self._usual_context()

        def rank(layout: Layout) -> tuple[int, ...]:
            in_ram = self._measure(layout).memory[RAM] <= free[RAM]
            modest = not (in_ram or layout.drafter)
            return in_ram, modest, layout.gpu_layers, -layout.cpu_experts, min(layout.context, usual)

        best_rank = (True, False, choices.gpu_layers[-1], -choices.cpu_experts[-1], usual)
        layouts = []
        for extras in self.extras():
            layouts.append(fit.fit(replace(choices, extras=extras), free, self._measure))
            if rank(layouts[-1]) == best_rank:
                break
        return max(layouts, key=rank)

    def _choices(self, free: Memory) -> fit.Choices:
        settings = self.settings
        layers = self.placement.layers
        shares = {device.name: free[device.name] for device in self.placement.devices}
        if any(settings.tensor_split):
            shares = dict(zip(shares, (int(1000 * share) for share in settings.tensor_split), strict=False))
        elif settings.gpu_layers:
            shares = {name: max(1, share) for name, share in shares.items()}
        shares = {name: share for name, share in shares.items() if share}
        if not shares:
            return fit.Choices(self._contexts(), [0], [0], {})
        gpu_layers = range(layers + 1) if settings.gpu_layers is None else [min(layers, settings.gpu_layers)]
        cpu_experts = range(layers - 1, -1, -1) if settings.cpu_experts is None else [settings.cpu_experts]
        is_mixture = model_value(self.placement.metadata, "expert_count") > 1
        experts = cpu_experts if is_mixture else [0]
        return fit.Choices(self._contexts(), gpu_layers, experts, shares, any(settings.tensor_split))

    def _contexts(self) -> list[int]:
        trained = model_value(self.placement.metadata, "context_length") or _UNKNOWN_CONTEXT
        if self.settings.ctx:
            contexts = [self.settings.ctx]
        else:
            contexts = fit.contexts_between(self._least_context, min(trained, self.longest_default))
        return contexts if self.can_stretch else [min(context, trained) for context in contexts]

    def _usual_context(self) -> int:
        return min(fit.FLOOR, self._contexts()[-1])

    def _measure(self, layout: Layout) -> fit.Needs:
        if repr(layout) not in self._measured:
            model = self.placement.dry_load(layout)
            params = self.context_params(model, layout.context)
            with native.quietly(), contextlib.closing(Context(model, params)) as context:
                needs, weights = footprint.breakdown(context)
                others = self.other_memory(context, layout)
            adapter_device = next((name for name in layout.shares if name in needs), RAM)
            adapter = {adapter_device: self.adapter_size()}
            used_devices = [device for device in self.placement.devices if device.name in needs]
            drivers = {device.name: device.overhead for device in used_devices}
            on_disk = self.placement.left_on_disk(model)
            self._measured[repr(layout)] = fit.Needs(
                total([needs, adapter, drivers, others, {RAM: -on_disk}]), weights - on_disk
            )
        return self._measured[repr(layout)]

    def adapter_size(self) -> int:
        try:
            return self.settings.lora.stat().st_size if self.settings.lora else 0
        except OSError as error:
            raise HearthError(f"Cannot read the adapter {self.settings.lora}: {error.strerror}.") from error

    def _paged(self, layout: Layout, free: int) -> Layout:
        """A mapped model that is a little too large still runs, with its weights read as they are used."""
        if not self._measure(layout).memory.keys() - {RAM}:  # An integrated GPU would need its own copy.
            layout = Layout(layout.context)
        name = self.file.name
        usual = replace(layout, context=max(layout.context, self._usual_context()))
        needs = self._measure(usual)
        size = needs.memory[RAM]
        weights = needs.weights_in_ram
        stretched = self._limits.paged_limit - self._limits.pinned.get(RAM, 0)
        if self.settings.mmap and not self.settings.mlock and size <= stretched and size - weights < free / 2:
            log.warning(
                "%s needs %s of RAM and has %s, so it will be read from disk and slow",
                name,
                in_words(size),
                in_words(free),
            )
            return replace(usual, paged=True)
        fix = "Choose a smaller model or quantization"
        if weights < free and self.settings.ctx:
            fix = f"Its context is {layout.context} tokens. Lower it with --ctx, use --kv-type q8_0"
        if self._limits.pinned.get(RAM):
            fix += ", unpin another model"
        least = self._measure(layout).memory[RAM]
        more = "raise --model-memory" if self.settings.model_memory else "stop other programs"
        raise HearthError(
            f"{name} does not fit in memory: it needs {in_words(least)} of RAM, of "
            f"which its weights take {in_words(weights)}, and there is room for {in_words(free)}. "
            f"{fix}, or {more}.",
            code="model_too_big",
        )


def _without(overall: Memory, taken: Memory) -> Memory:
    return {name: max(0, limit - taken.get(name, 0)) for name, limit in overall.items()}


def _within(needs: Memory, free: Memory) -> bool:
    return all(size <= free.get(name, 0) for name, size in needs.items())
