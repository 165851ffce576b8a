"""Installs the programs that a job needs: `python3 -m scripts.programs JOB`. Standard library only.

It installs them on Debian and its relatives, as root or where sudo asks for no password. For anyone else it
stops with the command to run.
"""

from __future__ import annotations

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.compiler import install_command
from scripts.native import SetupError

# Each is a program or a file, with the Debian package that holds it.
COMPILER = {"c++": "g++"}
SPEECH = {"ffmpeg": "ffmpeg", "espeak-ng": "espeak-ng"}
_TESTS = {
    **COMPILER,
    **SPEECH,
    "chromium": "chromium",
    "curl": "curl",
    "git": "git",
    "nginx": "nginx-light",
    "npm": "npm",
    "openssl": "openssl",
    "strace": "strace",
    "systemd-analyze": "systemd",
    "/etc/ssl/certs/ca-certificates.crt": "ca-certificates",
    "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf": "fonts-dejavu-core",  # Letters for OCR to read.
    "/usr/share/zoneinfo/UTC": "tzdata",
}
# The kernels for Arm are cross-compiled, and run under emulation.
_TESTS_ON_X86 = {"aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu", "qemu-aarch64": "qemu-user"}
_TESTS_ON_DEBIAN_12 = {"searx-run": "searx"}  # Later releases have no such package.
_JOBS = {
    "vm": {
        "debootstrap": "debootstrap",
        "qemu-system-x86_64": "qemu-system-x86",
        "mke2fs": "e2fsprogs",
        "git": "git",
    },
    "container": {
        "debootstrap": "debootstrap",
        "buildah": "buildah",
        "podman": "podman",
        "runc": "runc",
        "qemu-x86_64": "qemu-user",
    },
    "bench": {**COMPILER, "cmake": "cmake"},
}


def require_current_python() -> None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        sys.exit(
            f"hearthd needs Python 3.11 or newer, and this is {platform.python_version()}. Install it with: "
            f"{install_command('python3.11')}\nThen run: make run PYTHON=python3.11"
        )


def has_apt() -> bool:
    return shutil.which("apt-get") is not None


def for_tests() -> dict[str, str]:
    needs = dict(_TESTS)
    if platform.machine() == "x86_64":
        needs |= _TESTS_ON_X86
    if has_apt() and platform.freedesktop_os_release().get("VERSION_CODENAME") == "bookworm":
        needs |= _TESTS_ON_DEBIAN_12
    return needs


def for_venv() -> list[str]:
    """Debian's Python cannot make a virtual environment by itself."""
    can = subprocess.run([sys.executable, "-c", "import ensurepip"], capture_output=True).returncode == 0
    return [] if can else [f"python3.{sys.version_info.minor}-venv"]


def missing(needs: dict[str, str]) -> list[str]:
    """The packages to install."""
    return [package for name, package in needs.items() if not _is_present(name)]


def _is_present(name: str) -> bool:
    if name.startswith("/"):
        return Path(name).exists()
    # Debian puts /usr/sbin on root's PATH alone.
    return bool(shutil.which(name) or shutil.which(name, path="/usr/sbin"))


def may_install() -> bool:
    if not has_apt():
        return False
    if os.geteuid() == 0:
        return True
    if not shutil.which("sudo"):
        return False
    return subprocess.run(["sudo", "--non-interactive", "true"], capture_output=True).returncode == 0


def install(packages: list[str]) -> None:
    if not packages:
        return
    if not has_apt():
        print(f"This machine lacks what Debian calls: {', '.join(packages)}", file=sys.stderr)
        return
    steps = [["apt-get", "update"], ["apt-get", "install", "--yes", "--no-install-recommends", *packages]]
    if "nginx-light" in packages and Path("/run/systemd/system").is_dir():
        # Debian starts it on port 80, and the tests want only the program.
        steps.append(["systemctl", "disable", "--now", "nginx"])
    command = " && ".join(f"sudo {shlex.join(step)}" for step in steps)
    if not may_install():
        raise SetupError(f"Some programs are missing. Run this, and then try again:\n  {command}")
    print(f"Installing {', '.join(packages)}.", file=sys.stderr)
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    for step in steps:
        unattended = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", *step]
        result = subprocess.run(unattended, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        # One unreachable source fails the update, and the others may still have all that is needed.
        if result.returncode and step[1] != "update":
            raise SetupError(f"That failed: see the message above. To try it yourself:\n  {command}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Install the programs that a job needs.")
    parser.add_argument("job", choices=["tests", *_JOBS])
    job = parser.parse_args().job
    require_current_python()
    needs = for_tests() if job == "tests" else _JOBS[job]
    try:
        install([*for_venv(), *missing(needs)])
    except SetupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
