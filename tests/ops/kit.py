"""What systemd would do around the server, and small things that several files need."""

import contextlib
import shutil
import socket
import subprocess
import sysconfig
import threading
from pathlib import Path

import pytest

from scripts import programs
from tests.harness import wait_until

PACKAGES = Path(sysconfig.get_path("purelib"))
# Runs its arguments with standard input as descriptor 3, the way systemd passes a socket.
ACTIVATE = ("/bin/sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=${LISTEN_FDS:-1} exec "$@" 3<&0 </dev/null', "sh")
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


def need(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        lacking(", ".join(missing))


def lacking(what):
    """On Debian make installs every program, so no test is skipped for want of one."""
    if programs.has_apt():
        pytest.fail(f"{what} is not installed. Run the tests with make, which installs it.")
    pytest.skip(f"{what} is not installed")


def run(*command, check=True, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=180, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def borrowing_venv(python, folder):
    """A virtual environment that sees the tests' packages, so that nothing is compiled or downloaded."""
    run(python, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(f"{PACKAGES}\n")
    return packages


@contextlib.contextmanager
def running(*command, log, **options):
    with log.open("a") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        process.kill()
        process.wait()


class Notifications:
    """The receiving end of NOTIFY_SOCKET."""

    def __init__(self, address):
        self.address = str(address)
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(self.address.replace("@", "\0"))
        self.socket.settimeout(0.1)
        self._lines = []
        self._reader = threading.Thread(target=self._read)
        self._closing = False
        self._reader.start()

    def _read(self):
        while not self._closing:
            with contextlib.suppress(TimeoutError):
                self._lines += self.socket.recv(4096).decode().splitlines()

    def starting(self, prefix):
        return [line for line in list(self._lines) if line.startswith(prefix)]

    def wait_for(self, prefix, count=1):
        wait_until(lambda: len(self.starting(prefix)) >= count)

    def close(self):
        self._closing = True
        self._reader.join()
        self.socket.close()
