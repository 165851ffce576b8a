"""Finds the devices that may hold a model's layers, and loads it onto them, or makes a dry load."""

import ctypes
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.files import ProgressCallback
from hearthd.models.header import model_value, read_metadata
from hearthd.protocol.messages import Loading, ProcessSpec
from hearthd.protocol.plans import Layout, Memory, MemoryLimits
from hearthd.runtime.llama import native, rpc, shortlist
from hearthd.runtime.llama.devices import INTEGRATED_GPU, Device, all_devices, choose_devices
from hearthd.runtime.llama.kernels import plugin
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.tensors import PER_LAYER_EMBEDDINGS
from settings import ANY_DEVICE

log = logging.getLogger(__name__)

_DEVICE_MARGIN = 1 << 30  # For the driver, and for other programs.
_EXPERTS = r"blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps"
# llama.cpp can leave these models' per-layer embeddings on the disk, and read each token's row when it comes.
_LAZY = ("gemma4", "qwen4exp", "deepseek41")


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Placement:
    def __init__(self, spec: ProcessSpec, limits: MemoryLimits) -> None:
        settings = self._settings = spec.settings
        self._file = spec.file
        self.metadata = read_metadata(spec.file.path)
        self.layers: int = model_value(self.metadata, "block_count") + 1
        self.threads = settings.threads or machine.thread_count()
        self.own_kernels: plugin.Kernels | None = None
        self.devices = []
        self._lazy = (
            settings.mmap and not settings.mlock and self.metadata.get("general.architecture") in _LAZY
        )
        if spec.may_offload:
            # Workers come first, so that the last layers, and the logits, stay on this machine's GPU.
            self.devices = choose_devices(settings.device, rpc.worker_devices(settings.rpc) + all_devices())
        self._check_settings(spec.may_offload)
        self.device_limits: Memory = {
            device.name: limits.by_device.get(device.name) or self._limit(device) for device in self.devices
        }
        self._dry_loaded: tuple[object, LlamaModel] | None = None

    @property
    def quantization(self) -> str:
        prefixes = ("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_")
        names = {
            number: name.split("_", 3)[3]
            for name, number in vars(llama_cpp).items()
            if name.startswith(prefixes)
        }
        return names.get(self.metadata.get("general.file_type"), "unknown")

    def install_kernels(self) -> None:
        if self._settings.kernels:
            self.own_kernels = plugin.install()

    @property
    def kernels_name(self) -> str:
        return self.own_kernels.name if self.own_kernels else plugin.STOCK

    def dry_load(self, layout: Layout) -> LlamaModel:
        """The model with its vocabulary and tensor shapes, but no weights. Valid until the next dry load."""
        placed = layout.gpu_layers, layout.cpu_experts, layout.shares, layout.paged, layout.drafter
        if not self._dry_loaded or self._dry_loaded[0] != placed:
            self._close_dry_load()
            with native.quietly():
                self._dry_loaded = placed, self._open(self._file.path, layout, dry=True)
        return self._dry_loaded[1]

    def left_on_disk(self, model: LlamaModel) -> int:
        """Bytes of weights that llama.cpp counts as RAM, though they never all come in."""
        return model.tensor_bytes(PER_LAYER_EMBEDDINGS) if self._lazy else 0

    def shortlist_bytes(self, model: LlamaModel, layout: Layout) -> int:
        """A dry load comes before the kernels are installed, so this trusts that they will be."""
        return shortlist.planned_bytes(model) if self._may_shortlist(layout) else 0

    def give_shortlist(self, model: LlamaModel, layout: Layout) -> None:
        if self.own_kernels and self._may_shortlist(layout):
            shortlist.give_shortlist(model, self.own_kernels)

    def _may_shortlist(self, layout: Layout) -> bool:
        """An adapter may add to the output matrix's product."""
        settings = self._settings
        has_products = settings.kernels and plugin.repacking_is_needless()
        return layout.shortlist and has_products and not (layout.paged or settings.lora)

    def load(self, layout: Layout, progress: ProgressCallback) -> LlamaModel:
        settings = self._settings
        stage = f"loading {self._file.name}"
        self._close_dry_load()
        progress(Loading(stage, 0.0))
        model = self._open(self._file.path, layout, lambda fraction: progress(Loading(stage, fraction)))
        if settings.lora:
            model.load_adapter(settings.lora, settings.lora_scale)
        return model

    def beside(self, layout: Layout) -> Device | None:
        """The device for a drafter or a projector: a local GPU, if the whole model is on GPUs.

        Otherwise None, since the GPUs' room is better spent on the model's layers.
        """
        local = [device for device in self.devices if device.name in layout.shares and not device.is_worker]
        return local[-1] if local and layout.gpu_layers >= self.layers and not layout.cpu_experts else None

    def load_beside(self, path: Path, layout: Layout, *, dry: bool = False) -> LlamaModel:
        """Load a draft model or a head, wholly on a GPU or wholly in RAM."""
        device = self.beside(layout)
        shares = {device.name: 1} if device else {}
        gpu_layers = -1 if device else 0  # To llama.cpp, -1 means every layer.
        return self._open(path, replace(layout, gpu_layers=gpu_layers, cpu_experts=0, shares=shares), dry=dry)

    def _open(
        self,
        path: Path,
        layout: Layout,
        progress: Callable[[float], None] = lambda _: None,
        *,
        dry: bool = False,
    ) -> LlamaModel:
        params = llama_cpp.llama_model_default_params()
        params.no_alloc = dry
        params.load_mtp = layout.drafter
        mmap = self._settings.mmap and not dry
        mlock = self._settings.mlock and not dry
        params.load_mode = {
            (True, False): llama_cpp.LLAMA_LOAD_MODE_AUTO,
            (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
            (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
            (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
        }[mmap, mlock]
        pointers = [device.pointer for device in self.devices if device.name in layout.shares]
        devices = (ctypes.c_void_p * (len(pointers) + 1))(*pointers)
        split = (ctypes.c_float * llama_cpp.llama_max_devices())(*layout.shares.values())
        overrides = (_Override * 2)()  # An empty entry ends the list.
        if layout.cpu_experts:
            in_ram = native.ggml("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
            overrides[0] = _Override(self._experts_pattern(layout).encode(), in_ram)
            params.tensor_buft_overrides = ctypes.addressof(overrides)
        corrections = (llama_cpp.llama_model_kv_override * 2)()  # An empty entry ends this list too.
        if self._is_old_llama_3():
            first: Any = corrections[0]
            first.key = b"tokenizer.ggml.pre"
            first.tag = llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR
            first.value.val_str = b"llama-bpe"
            params.kv_overrides = corrections
        params.devices = ctypes.addressof(devices)
        params.tensor_split = split
        params.n_gpu_layers = layout.gpu_layers
        # A dry load comes before the kernels are installed, so it trusts that they will be.
        own_kernels = self._settings.kernels if params.no_alloc else bool(self.own_kernels)
        # Repacked weights are copies, which cannot be paged out.
        params.use_extra_bufts = not (layout.paged or (own_kernels and plugin.repacking_is_needless()))
        if self._lazy:
            params.lazy_mode = llama_cpp.LLAMA_LAZY_MODE_ON
        try:
            return LlamaModel(path, params, progress)
        except HearthError as error:
            if not self._settings.rpc:
                raise
            hint = "Check that every worker is running and has room."
            raise HearthError(f"{error.message}. {hint}", status=500) from error

    def _is_old_llama_3(self) -> bool:
        """Llama 3's first files, which Ollama still serves, do not say how to split words."""
        value = self.metadata.get
        is_llama_3 = (
            value("general.architecture") == "llama" and value("tokenizer.ggml.bos_token_id") == 128000
        )
        return is_llama_3 and value("tokenizer.ggml.pre", "default") == "default"

    def _experts_pattern(self, layout: Layout) -> str:
        """The layers are evenly spaced, so that every device is relieved alike."""
        offloaded = range(self.layers - layout.gpu_layers, self.layers - 1)
        count = min(layout.cpu_experts, len(offloaded))
        chosen = [offloaded[number * len(offloaded) // count] for number in range(count)]
        return _EXPERTS.format(layers="|".join(map(str, chosen)))

    def _close_dry_load(self) -> None:
        if self._dry_loaded:
            self._dry_loaded[1].close()
            self._dry_loaded = None

    def _limit(self, device: Device) -> int:
        if device.kind == INTEGRATED_GPU:
            return 1  # Its memory is planned as RAM, so this only says that it may be used.
        spare = max(0, device.free_memory - _DEVICE_MARGIN)
        caps = self._settings.model_memory
        return min(spare, caps.get(device.name.upper(), caps.get(ANY_DEVICE, spare)))

    def _check_settings(self, may_offload: bool) -> None:
        settings = self._settings
        if len(settings.tensor_split) > len(self.devices):
            raise HearthError(
                f"--tensor-split has {len(settings.tensor_split)} shares for {len(self.devices)} devices. "
                "`python app.py doctor` lists the devices."
            )
        if settings.rpc and not self.devices:
            log.warning("--rpc has no effect: --gpu-layers or --device keeps every layer on this machine")
        if settings.gpu_layers and not self.devices:
            log.warning("--gpu-layers has no effect: there is no GPU, or this build has no support for it")
        if not may_offload:  # The devices are hidden then.
            return
        known = {ANY_DEVICE, "RAM", *(device.name.upper() for device in all_devices())}
        unknown = [name for name in settings.model_memory if name not in known and not name.startswith("RPC")]
        if unknown:
            raise HearthError(
                f"--model-memory: there is no device {unknown[0]}. `python app.py doctor` lists them."
            )
