"""The devices that llama.cpp can put layers on: GPUs, and other machines through its RPC backend."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from hearthd.errors import HearthError
from hearthd.runtime.llama import native
from hearthd.runtime.llama.native import ggml

# ggml_backend_dev_type
CPU = 0
GPU = 1
INTEGRATED_GPU = 2

_DRIVER_CONTEXT = 400 << 20  # An estimate: it varies with the card and the driver.


def is_cuda(name: str) -> bool:
    """ROCm runs llama.cpp's CUDA backend too."""
    return name.startswith(("CUDA", "ROCm"))


@dataclass(frozen=True)
class Device:
    pointer: int
    kind: int
    name: str
    description: str

    @property
    def free_memory(self) -> int:
        """Asking starts CUDA on that GPU, which takes memory. So ask only a device that will be used."""
        handle = ctypes.c_void_p
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        memory = ggml("ggml_backend_dev_memory", None, handle, handle, handle)
        memory(self.pointer, ctypes.byref(free), ctypes.byref(total))
        return free.value

    @property
    def overhead(self) -> int:
        """The memory that the driver takes for each process on this device. llama.cpp does not count it."""
        return _DRIVER_CONTEXT if is_cuda(self.name) else 0

    @property
    def is_worker(self) -> bool:
        return self.name.startswith("RPC")


def describe(pointer: int) -> Device:
    handle = ctypes.c_void_p
    name = ggml("ggml_backend_dev_name", ctypes.c_char_p, handle)(pointer)
    description = ggml("ggml_backend_dev_description", ctypes.c_char_p, handle)(pointer)
    kind = ggml("ggml_backend_dev_type", ctypes.c_int, handle)(pointer)
    return Device(pointer, kind, name.decode(errors="replace"), description.decode(errors="replace"))


def all_devices() -> list[Device]:
    """This machine's devices. `rpc.py` finds the workers' devices."""
    native.start()
    device = ggml("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    count = ggml("ggml_backend_dev_count", ctypes.c_size_t)()
    return [describe(device(number)) for number in range(count)]


def choose_devices(names: Sequence[str], present: Sequence[Device]) -> list[Device]:
    """The devices to offload to: those named, or else every GPU and worker."""
    usable = [device for device in present if device.kind in (GPU, INTEGRATED_GPU)]
    if not names:
        # An integrated GPU would only slow a graphics card down.
        has_card = any(device.kind == GPU and not device.is_worker for device in usable)
        return [device for device in usable if device.kind == GPU or not has_card]
    by_name = {device.name.lower(): device for device in usable}
    chosen = [name for name in names if name.lower() not in ("none", "cpu")]
    for name in chosen:
        if name.lower() not in by_name:
            choices = ", ".join([*(device.name for device in usable), "none"])
            hint = "" if usable else " A GPU needs a build for it: see docs/deploy.md."
            raise HearthError(f"--device: there is no device {name!r}. Choose from: {choices}.{hint}")
    return [by_name[name.lower()] for name in chosen]
