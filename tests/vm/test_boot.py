"""One test for each step in guest.py. The guest does them all in one run, and these read its reports."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.ops.kit import running
from tests.vm import guest, image

SILENCE_SECONDS = 3 * guest.PATIENCE


class Machine:
    """A reboot ends qemu, and another starts: after a reset, emulation is several times slower."""

    def __init__(self, scratch, logs):
        self.scratch, self.logs, self.kernel = scratch, logs, image.make(scratch)
        self.processes, self.boots = contextlib.ExitStack(), 0
        self.boot()

    def boot(self):
        self.boots += 1
        command = qemu(self.scratch, self.logs, self.kernel, hour=3 * self.boots)
        self.process = self.processes.enter_context(
            running(*command, log=self.logs / "qemu", stdin=subprocess.DEVNULL)
        )

    def report(self, step):
        count, deadline = -1, 0
        while True:
            ended = self.process.poll() is not None
            reports = [json.loads(line) for line in (self.logs / "reports").read_text().split("\n")[:-1]]
            if found := [report for report in reports if report["step"] == step]:
                return found[0]
            if ended and self.boots == 1 and len(reports) == len(guest.FIRST_BOOT):
                self.boot()
                count = -1
            elif ended:
                last = "".join(
                    (self.logs / name).read_text(errors="replace")[-4000:] for name in ("console", "qemu")
                )
                pytest.fail(f"The guest stopped, or hung, before this step ended.\n{last}", pytrace=False)
            if len(reports) > count:
                count, deadline = len(reports), time.monotonic() + SILENCE_SECONDS
            elif time.monotonic() > deadline:
                self.process.kill()
            time.sleep(1)


def qemu(scratch, logs, kernel, hour):
    boot = "root=/dev/nvme0n1 rootwait rw console=ttyS0 loglevel=4 panic=-1"
    boot += " mitigations=off cryptomgr.notests init_on_alloc=0 norandmaps"  # Only for speed.
    return [
        *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-nic", "none"),
        # It is always emulated. Inside another virtual machine, /dev/kvm may open and still run no guest.
        # With ERMS, memory is copied by an instruction that qemu emulates a byte at a time.
        *("-accel", "tcg", "-cpu", "max,erms=off,la57=off", "-smp", 1, "-m", "3G"),
        *("-rtc", f"base=2030-01-01T{hour:02}:00:00"),  # A day's limit on a key must not meet midnight.
        *("-kernel", kernel, "-append", boot),
        # This kernel has NVMe built in, so it needs no initrd, which would be slow to unpack.
        *("-drive", f"file={scratch}/disk,format=raw,if=none,id=disk,cache=unsafe"),
        *("-device", "nvme,drive=disk,serial=disk"),
        *("-drive", f"file={scratch}/models,format=raw,if=virtio,cache=unsafe"),
        *("-chardev", f"file,id=console,path={logs}/console,append=on", "-serial", "chardev:console"),
        *("-chardev", f"file,id=reports,path={logs}/reports,append=on", "-serial", "chardev:reports"),
    ]


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    if missing := image.missing():
        pytest.exit("\n".join(["`make test-vm` cannot run here.", *missing]), 1)
    logs = tmp_path_factory.mktemp("vm")
    for name in ("console", "reports"):
        (logs / name).touch()
    # Beside the cache, because the guest's files are hard links to those there.
    scratch = Path(tempfile.mkdtemp(prefix="run-", dir=image.home()))
    try:
        started = Machine(scratch, logs)
        with started.processes:
            yield started
    finally:
        shutil.rmtree(scratch)


@pytest.mark.parametrize("step", [each.__name__ for each in guest.FIRST_BOOT + guest.SECOND_BOOT])
def test_step(machine, step, capsys):
    report = machine.report(step)
    with capsys.disabled():
        print(f"({report['seconds']:.0f} s{report['remark'] and ', '}{report['remark']})", end=" ")
    if report["error"]:
        pytest.fail(report["error"], pytrace=False)
