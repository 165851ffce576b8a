"""Sizes a chat model's context and caches, and builds the scheduler around it."""

import logging
from collections.abc import Callable

from hearthd.errors import HearthError
from hearthd.protocol.messages import ModelFile
from hearthd.protocol.stats import Stats
from hearthd.runtime.engine.cache.disk import Disk
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.scheduler import Scheduler
from hearthd.runtime.llama import native, sizing
from hearthd.runtime.llama.kernels import plugin
from hearthd.runtime.llama.placement import Placement
from hearthd.runtime.llama.runner import ContextConfig, Runner
from settings import Settings

log = logging.getLogger(__name__)


class ChatLoader:
    def __init__(self, settings: Settings, file: ModelFile) -> None:
        self._settings = settings
        self._file = file
        place = self.placement = Placement(settings, file)
        self.metadata = place.metadata
        self.context = settings.ctx or sizing.default_context(self.metadata, settings.kv_type, place.spare)
        self.pool_bytes = self.context * sizing.kv_bytes_per_token(self.metadata, settings.kv_type)
        self._ram_cache = settings.cache_ram
        if self._ram_cache is None:
            self._ram_cache = sizing.default_ram_cache(
                place.memory if place.devices else place.spare - self.pool_bytes
            )
        self._check_context(self.pool_bytes, place.memory + place.device_memory - file.size)

    def runner(self, model: native.Model) -> Runner:
        settings = self._settings
        parallel = settings.parallel or (4 if model.has_state_per_sequence else 8)
        # Every running answer needs a row of each batch, and a batch cannot exceed the context.
        if 2 * parallel > self.context:
            raise HearthError(f"--parallel {parallel} needs a --ctx of at least {2 * parallel}.")
        shape = ContextConfig(
            self.context,
            parallel,
            max(settings.batch, 2 * parallel),
            self.placement.threads,
            settings.kv_type,
            self._has_own_attention(),
        )
        return Runner(model, shape, on_cpu=not self.placement.devices)

    def scheduler(
        self, runner: Runner, stats: Stats, wake: Callable[[], None], flush: Callable[[], None]
    ) -> Scheduler:
        settings = self._settings
        folder = settings.prompt_cache_dir
        disk, disk_budget = None, settings.cache_disk
        try:
            if disk_budget is None:
                disk_budget = sizing.default_disk_cache(folder)
            disk = Disk(folder) if disk_budget else None
        except OSError as error:
            log.warning("No prompt cache on disk: cannot use %s: %s", folder, error.strerror)
        # Some models switch their position encoding with the context's size.
        identity = (
            f"{self._file.fingerprint} {settings.kv_type} {self._is_stretched()} {native.library_version()}"
        )
        cache = PromptCache(identity, self._ram_cache or 0, disk, disk_budget or 0)
        return Scheduler(runner, cache, stats, wake, flush, drafts=settings.drafts)

    def _has_own_attention(self) -> bool:
        """As Op::supported in kernels/attention.h decides. F32 is converted to F16 before it gets there."""
        alibi = sizing.model_value(self.metadata, "attention.max_alibi_bias")
        odd_heads = any(size % 16 for size in sizing.head_sizes(self.metadata))
        return (
            self.placement.kernels != plugin.STOCK
            and self._settings.kv_type != "q4_0"
            and not (alibi or odd_heads)
        )

    def _is_stretched(self) -> bool:
        original = sizing.model_value(self.metadata, "rope.scaling.original_context_length")
        return bool(original and self.context > original)

    def _check_context(self, pool: int, spare: int) -> None:
        trained = sizing.model_value(self.metadata, "context_length")
        if trained and self.context > trained:
            log.warning("The model was trained for %d tokens: longer chats will get poor answers", trained)
        # The estimate is exact only where every layer attends to every token.
        partial = any("sliding_window" in key or ".ssm." in key for key in self.metadata)
        if self._settings.ctx and not partial and pool > max(spare, sizing.GIB):
            raise HearthError(
                f"--ctx {self.context} needs {pool / sizing.GIB:.1f} GiB, but only "
                f"{max(0, spare) / sizing.GIB:.1f} GiB are free. Lower it, or use --kv-type q8_0."
            )
