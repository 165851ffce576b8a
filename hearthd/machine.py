"""What this process may use of the machine. `root` lets tests supply another /proc and /sys."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

_GPU_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_LEAST_GPU_MEMORY = 3 << 30  # An AMD GPU with less has only a slice of the RAM.


def thread_count(root: Path = Path("/")) -> int:
    """Physical performance cores within the affinity mask and cgroup limits.

    llama.cpp's threads spin while they wait for each other, so one too many slows them all.
    """
    if sys.platform == "darwin":
        performance_cores = _output("/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu")
        return int(performance_cores or _output("/usr/sbin/sysctl", "-n", "hw.physicalcpu") or 1)
    cpus = root / "sys/devices/system/cpu"
    allowed = os.sched_getaffinity(0)
    # Threads on fast cores would wait for Intel's efficiency cores at every operation.
    fast_cpus = allowed & _cpu_list(_read(root / "sys/devices/cpu_core/cpus"))
    allowed = fast_cpus or allowed
    cores = {_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed}
    limits = [len(cores)]
    for group in _cgroups(root, "cpu"):
        version_1 = _read(group / "cpu.cfs_quota_us") + " " + _read(group / "cpu.cfs_period_us")
        quota_and_period = _read(group / "cpu.max") or version_1
        if match := re.fullmatch(r"(\d+) (\d+)", quota_and_period):
            quota, period = match.groups()
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping, within cgroup limits. Caches count as free."""
    import psutil  # Set-up imports this module before any package is installed.

    free = psutil.virtual_memory().available
    # ZFS gives its cache back on demand, but the kernel reports it as used.
    zfs = root / "proc/spl/kstat/zfs/arcstats"
    free += max(0, _field(zfs, "size") - _field(zfs, "c_min"))
    limits = [free]
    for group in _cgroups(root, "memory"):
        used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
        stat = group / "memory.stat"
        for cache in ("active_file", "inactive_file"):
            used -= _field(stat, f"total_{cache}") or _field(stat, cache)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = _read(group / name)
            if limit.isdigit():
                limits.append(int(limit) - max(0, used))
    return max(0, min(limits))


def private_memory(pid: int, *, locked: bool) -> int:
    """The bytes that would become available if this process ended.

    Its mapped files count as free already, unless it has locked them in memory.
    """
    import psutil

    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return memory.rss if locked else memory.rss - getattr(memory, "shared", 0)


def trim_heap() -> None:
    """glibc keeps freed memory that lies below any that is still in use, until it is asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_features() -> list[str]:
    """Code that is compiled for one CPU can die of an illegal instruction on another with other features."""
    lines = _read(Path("/proc/cpuinfo")).splitlines() or [platform.processor()]
    features = {line for line in lines if line.startswith(("flags", "Features", "isa"))}
    return sorted(features) or lines[:1]


def gpu_makers(root: Path = Path("/")) -> set[str]:
    """The makers of the GPUs that have memory of their own. An integrated GPU rarely beats the CPU."""
    makers = {"NVIDIA"} if any(root.glob("dev/nvidia[0-9]")) else set()
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError, ValueError):
            maker = _GPU_VENDORS.get((device / "vendor").read_text().strip())
            memory = device / "mem_info_vram_total"
            built_in = (maker == "Intel" and device.name.endswith(":00:02.0")) or (
                memory.exists() and int(memory.read_text()) < _LEAST_GPU_MEMORY
            )
            if maker and (device / "class").read_text().startswith("0x03") and not built_in:
                makers.add(maker)
    return makers


def cache_home() -> Path:
    if service := os.environ.get("CACHE_DIRECTORY"):
        return Path(service.split(":")[0])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hearthd"


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroup folders and all their parents, as a limit on any of them applies.

    A container may see its own group at the top of the mount, so some of these need not exist.
    """
    groups = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            groups += [mount / folder for folder in (group, *group.parents)]
    return groups


def _cpu_list(text: str) -> set[int]:
    """Parses a list of CPUs as Linux writes it, such as 0-3,8."""
    cpus: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _field(path: Path, name: str) -> int:
    """The last number on the line that starts with `name`, or 0."""
    match = re.search(rf"^{name}\s.*?(\d+)$", _read(path), re.MULTILINE)
    return int(match[1]) if match else 0


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
