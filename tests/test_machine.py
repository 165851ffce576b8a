import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from hearthd import machine

GB = 1 << 30
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /sys")


def fake_root(root, groups, files):
    """Sixteen hardware threads on eight cores, and 10 GB available."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    everything = {topology.format(n): f"{n % 8},{n % 8 + 8}" for n in range(16)}
    everything["proc/self/cgroup"] = groups
    everything["proc/meminfo"] = f"MemTotal:  99999999 kB\nMemAvailable:   {10 * GB // 1024} kB\nCached: 1 kB"
    for name, text in (
        everything | {os.path.normpath(f"sys/fs/cgroup/{n}"): t for n, t in files.items()}
    ).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@linux
@pytest.mark.parametrize(
    ("allowed", "groups", "files", "threads"),
    [
        (range(16), "0::/", {"cpu.max": "max 100000"}, 8),
        ([0, 1, 8], "0::/", {}, 2),
        (range(16), "0::/", {"cpu.max": "50000 100000"}, 1),
        (range(16), "0::/", {"cpu.max": "250000 100000"}, 2),
        (range(16), "0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "600000 100000"}, 3),
        (range(16), "0::/a", {"other/cpu.max": "100000 100000"}, 8),
        (
            range(16),
            "3:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100},
            4,
        ),
        (range(16), "3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
        ([20, 21, 22], "", {}, 3),
    ],
)
def test_threads_are_cores_within_every_limit(allowed, groups, files, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.thread_count(fake_root(tmp_path, groups, files)) == threads


@linux
@pytest.mark.parametrize(
    ("groups", "files", "gigabytes"),
    [
        ("0::/", {"memory.max": "max"}, 10),
        ("0::/a/b", {"a/memory.max": 4 * GB, "a/memory.current": GB, "a/b/memory.max": 8 * GB}, 3),
        ("0::/", {"memory.high": 2 * GB, "memory.max": "max"}, 2),
        ("0::/", {"memory.max": GB, "memory.current": 2 * GB}, 0),
        (
            "0::/",
            {
                "memory.max": 4 * GB,
                "memory.current": 4 * GB,
                "memory.stat": f"inactive_file {GB}\nactive_file {2 * GB}",
            },
            3,
        ),
        (
            "5:memory:/docker/x",
            {
                "memory/memory.limit_in_bytes": 6 * GB,
                "memory/memory.usage_in_bytes": 3 * GB,
                "memory/memory.stat": f"inactive_file 5\ntotal_inactive_file {2 * GB}",
            },
            5,
        ),
        ("5:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 10),
        (
            "0::/",
            {"../../../proc/spl/kstat/zfs/arcstats": f"c_min  4  {GB}\ndata_size  4  7\nsize  4  {6 * GB}"},
            15,
        ),
    ],
)
def test_memory_is_within_every_limit_and_caches_are_free(groups, files, gigabytes, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10 * GB))
    assert machine.available_memory(fake_root(tmp_path, groups, files)) == gigabytes * GB


def test_this_machine():
    assert 1 <= machine.thread_count() <= os.cpu_count()
    assert 0 < machine.available_memory() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_cache_home_prefers_systemd_then_xdg(monkeypatch):
    monkeypatch.setenv("HOME", "/home/x")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.delenv("CACHE_DIRECTORY", raising=False)
    assert machine.cache_home() == Path("/home/x/.cache/hearthd")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert machine.cache_home() == Path("/xdg/hearthd")
    monkeypatch.setenv("CACHE_DIRECTORY", "/var/cache/hearthd:/var/cache/other")
    assert machine.cache_home() == Path("/var/cache/hearthd")


@linux
@pytest.mark.parametrize(("allowed", "threads"), [(range(16), 3), ({4, 5}, 2)])
def test_efficiency_cores_count_only_where_there_are_no_others(tmp_path, monkeypatch, allowed, threads):
    root = fake_root(tmp_path, "0::/", {"../../devices/cpu_core/cpus": "0-2,8-10"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
    assert machine.thread_count(root) == threads
