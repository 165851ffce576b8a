"""Puts models on their devices and builds the scheduler around them."""

import ctypes
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.find import ModelFile, check_fits
from hearthd.models.header import read_metadata
from hearthd.options import Options
from hearthd.runtime.engine.cache.disk import Disk
from hearthd.runtime.engine.cache.tiers import PromptCache
from hearthd.runtime.engine.scheduler import Scheduler
from hearthd.runtime.llama import native, rpc, sizing
from hearthd.runtime.llama.devices import all_devices, choose_devices
from hearthd.runtime.llama.embedder import Embedder
from hearthd.runtime.llama.kernels import plugin
from hearthd.runtime.llama.runner import ContextConfig, Runner
from hearthd.stats import Stats

log = logging.getLogger(__name__)

_HEADROOM = 1.25  # Beside the weights, a worker holds their part of the context, and its own system.


class Loader:
    """Sizes are settled once, so that a reload after an idle spell gives the same engine."""

    def __init__(self, options: Options, file: ModelFile) -> None:
        self._options = options
        self._file = file
        self.metadata = read_metadata(file.path)
        self.devices = []
        if options.gpu_layers != 0:
            # Workers come first, so that the last layers, and the logits, stay on this machine's GPU.
            self.devices = choose_devices(options.device, rpc.worker_devices(options.rpc) + all_devices())
        self.threads = options.threads or machine.thread_count()
        self._check_placement()
        device_memory = sum(device.free_memory for device in self.devices)
        check_fits(file, gpu_memory=device_memory)
        memory = machine.available_memory()
        spare = (device_memory or memory) - file.size
        self._layers = -1 if options.gpu_layers is None else options.gpu_layers
        if options.rpc and options.gpu_layers is None and 0 < device_memory < _HEADROOM * file.size:
            # The workers cannot hold it all, so this machine keeps a share in step with its memory.
            blocks = sizing.model_value(self.metadata, "block_count")
            self._layers = blocks * device_memory // (device_memory + memory)
            spare = memory + device_memory - file.size
        self.context = options.ctx or sizing.default_context(self.metadata, options.kv_type, spare)
        pool = self.context * sizing.kv_bytes_per_token(self.metadata, options.kv_type)
        self._ram_cache = options.cache_ram
        if self._ram_cache is None:
            self._ram_cache = sizing.default_ram_cache(memory if self.devices else spare - pool)
        self._check_context(pool, memory + device_memory - file.size)

    @cached_property
    def kernels(self) -> str:
        """The name of the CPU kernels in use. The first call installs hearthd's."""
        return plugin.install() if self._options.kernels else plugin.STOCK

    def model(self, path: Path, progress: Callable[[float], bool] = lambda _: True) -> native.Model:
        options = self._options
        params = llama_cpp.llama_model_default_params()
        devices = (ctypes.c_void_p * (len(self.devices) + 1))(*(device.pointer for device in self.devices))
        split = (ctypes.c_float * llama_cpp.llama_max_devices())(*options.tensor_split)
        params.devices = ctypes.addressof(devices)
        params.tensor_split = split
        params.n_gpu_layers = self._layers
        params.load_mode = {
            (True, False): llama_cpp.LLAMA_LOAD_MODE_AUTO,
            (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
            (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
            (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
        }[options.mmap, options.mlock]
        try:
            return native.Model(path, params, progress)
        except HearthError as error:
            if not options.rpc:
                raise
            hint = "Check that every worker is running and has room."
            raise HearthError(f"{error.message}. {hint}", status=500) from error

    def runner(self, model: native.Model, *, owns_model: bool) -> Runner:
        options = self._options
        parallel = options.parallel or (4 if _has_state_per_sequence(model.pointer) else 8)
        # Every running answer needs a row of each batch, and a batch cannot exceed the context.
        if 2 * parallel > self.context:
            raise HearthError(f"--parallel {parallel} needs a --ctx of at least {2 * parallel}.")
        shape = ContextConfig(
            self.context,
            parallel,
            max(options.batch, 2 * parallel),
            self.threads,
            options.kv_type,
            self._has_own_attention(),
        )
        return Runner(model, shape, on_cpu=not self.devices, owns_model=owns_model)

    def scheduler(self, runner: Runner, stats: Stats, wake: Callable[[], None]) -> Scheduler:
        options = self._options
        folder = options.prompt_cache_dir
        disk, disk_budget = None, options.cache_disk
        try:
            if disk_budget is None:
                disk_budget = sizing.default_disk_cache(folder)
            disk = Disk(folder) if disk_budget else None
        except OSError as error:
            log.warning("No prompt cache on disk: cannot use %s: %s", folder, error.strerror)
        library = f"{llama_cpp.__version__} {llama_cpp.llama_version().decode()}"
        # Some models switch their position encoding with the context's size.
        identity = f"{self._file.fingerprint} {options.kv_type} {self._is_stretched()} {library}"
        cache = PromptCache(identity, self._ram_cache or 0, disk, disk_budget or 0)
        return Scheduler(runner, cache, stats, wake, drafts=options.drafts)

    def embedder(self, file: ModelFile) -> Embedder:
        return Embedder(self.model(file.path), self.threads)

    def _has_own_attention(self) -> bool:
        """As Op::supported in kernels/attention.h decides. F32 is converted to F16 before it gets there."""
        alibi = sizing.model_value(self.metadata, "attention.max_alibi_bias")
        odd_heads = sizing.model_value(self.metadata, "attention.key_length") % 16
        return self.kernels != plugin.STOCK and self._options.kv_type != "q4_0" and not (alibi or odd_heads)

    def _is_stretched(self) -> bool:
        original = sizing.model_value(self.metadata, "rope.scaling.original_context_length")
        return bool(original and self.context > original)

    def _check_placement(self) -> None:
        options = self._options
        if len(options.tensor_split) > len(self.devices):
            raise HearthError(
                f"--tensor-split has {len(options.tensor_split)} shares for {len(self.devices)} devices. "
                "`python app.py doctor` lists the devices."
            )
        if options.rpc and not self.devices:
            log.warning("--rpc has no effect: --gpu-layers or --device keeps every layer on this machine")
        if options.gpu_layers and not self.devices:
            log.warning("--gpu-layers has no effect: there is no GPU, or this build has no support for it")

    def _check_context(self, pool: int, spare: int) -> None:
        trained = sizing.model_value(self.metadata, "context_length")
        if trained and self.context > trained:
            log.warning("The model was trained for %d tokens: longer chats will get poor answers", trained)
        # The estimate is exact only where every layer attends to every token.
        partial = any("sliding_window" in key or ".ssm." in key for key in self.metadata)
        if self._options.ctx and not partial and pool > max(spare, sizing.GIB):
            raise HearthError(
                f"--ctx {self.context} needs {pool / sizing.GIB:.1f} GiB, but only "
                f"{max(0, spare) / sizing.GIB:.1f} GiB are free. Lower it, or use --kv-type q8_0."
            )


def _has_state_per_sequence(model: Any) -> bool:
    """Such a model pays memory for each sequence, used or not."""
    return bool(
        llama_cpp.llama_model_n_swa(model)
        or llama_cpp.llama_model_is_recurrent(model)
        or llama_cpp.llama_model_is_hybrid(model)
    )
