"""Decides which devices hold a model's layers, and loads it there."""

import ctypes
import logging

import llama_cpp

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models.files import ProgressCallback
from hearthd.models.find import check_fits
from hearthd.models.header import read_metadata
from hearthd.protocol.messages import ModelFile, ModelInfo
from hearthd.runtime.llama import native, rpc, sizing
from hearthd.runtime.llama.devices import all_devices, choose_devices
from hearthd.runtime.llama.kernels import plugin
from settings import Settings

log = logging.getLogger(__name__)

_HEADROOM = 1.25  # Beside the weights, a worker holds their part of the context, and its own system.


class Placement:
    def __init__(self, settings: Settings, file: ModelFile) -> None:
        self._settings = settings
        self._file = file
        self.metadata = read_metadata(file.path)
        self.kernels = plugin.STOCK
        self.devices = []
        if settings.gpu_layers != 0:
            # Workers come first, so that the last layers, and the logits, stay on this machine's GPU.
            self.devices = choose_devices(settings.device, rpc.worker_devices(settings.rpc) + all_devices())
        self.threads = settings.threads or machine.thread_count()
        self._check_settings()
        self.device_memory = sum(device.free_memory for device in self.devices)
        check_fits(file, gpu_memory=self.device_memory)
        self.memory = machine.available_memory()
        self.spare = (self.device_memory or self.memory) - file.size  # Where the context will be.
        self._layers = -1 if settings.gpu_layers is None else settings.gpu_layers
        if settings.rpc and settings.gpu_layers is None and 0 < self.device_memory < _HEADROOM * file.size:
            # The workers cannot hold it all, so this machine keeps layers in proportion to its memory.
            blocks = sizing.model_value(self.metadata, "block_count")
            self._layers = blocks * self.device_memory // (self.device_memory + self.memory)
            self.spare = self.memory + self.device_memory - file.size

    def load(self, progress: ProgressCallback) -> native.Model:
        settings, stage = self._settings, f"loading {self._file.name}"
        progress(stage, 0.0)
        if settings.kernels:
            self.kernels = plugin.install()
        params = llama_cpp.llama_model_default_params()
        devices = (ctypes.c_void_p * (len(self.devices) + 1))(*(device.pointer for device in self.devices))
        split = (ctypes.c_float * llama_cpp.llama_max_devices())(*settings.tensor_split)
        params.devices = ctypes.addressof(devices)
        params.tensor_split = split
        params.n_gpu_layers = self._layers
        params.load_mode = {
            (True, False): llama_cpp.LLAMA_LOAD_MODE_AUTO,
            (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
            (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
            (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
        }[settings.mmap, settings.mlock]
        try:
            return native.Model(self._file.path, params, lambda fraction: progress(stage, fraction))
        except HearthError as error:
            if not settings.rpc:
                raise
            hint = "Check that every worker is running and has room."
            raise HearthError(f"{error.message}. {hint}", status=500) from error

    def describe(self, context: int, parallel: int) -> ModelInfo:
        devices = ", ".join(device.name for device in self.devices) or "the CPU"
        words = f"context {context}, parallel {parallel}, threads {self.threads}, on {devices}"
        metadata = {key: value for key, value in self.metadata.items() if not key.startswith("tokenizer.")}
        names = {
            number: name.split("_", 3)[3]
            for name, number in vars(llama_cpp).items()
            if name.startswith(("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_"))
        }
        quantization = names.get(metadata.get("general.file_type"), "unknown")
        return ModelInfo(
            self._file, metadata, quantization, f"{words}, with {self.kernels} CPU kernels", context, parallel
        )

    def _check_settings(self) -> None:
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
