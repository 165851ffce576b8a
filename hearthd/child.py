"""The one way to run a child process: models, downloads and helpers all use it.

The two sides exchange pickled messages over a socket pair that nothing else can reach.
"""

import contextlib
import ctypes
import importlib
import logging
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from importlib.util import find_spec
from typing import Any, TypeVar

T = TypeVar("T")

HEADER = struct.Struct("<Q")  # The length of the pickle that follows.
_PR_SET_PDEATHSIG = 1
OTHER_VERSION = 78  # An exit status.


@dataclass(frozen=True)
class LogLine:
    logger: str
    level: int
    text: str

    def write(self) -> None:
        logging.getLogger(self.logger).log(self.level, "%s", self.text)


def encode(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


class Channel:
    """One end of the socket pair, for code that may block. Any thread may send, and one may receive."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """If the other side has gone, the next `receive` reports it."""
        data = encode(message)
        with self._sending, contextlib.suppress(ConnectionError):
            self.socket.sendall(data)

    def receive(self) -> Any:
        """Raises EOFError once the other side has gone."""
        (size,) = HEADER.unpack(self._read(HEADER.size))
        return pickle.loads(self._read(size))

    def has_message(self, seconds: float) -> bool:
        waiter = select.poll()
        waiter.register(self.socket, select.POLLIN)
        return bool(waiter.poll(1000 * seconds))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        with contextlib.suppress(ConnectionError):
            while len(data) < size:
                chunk = self.socket.recv(min(size - len(data), 1 << 20))
                if not chunk:
                    break
                data += chunk
        if len(data) < size:
            raise EOFError
        return data


class Child:
    """Runs `serve(channel)` of `module`. Linux kills it when the thread that started it ends."""

    def __init__(self, module: str, *, descriptors: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        code = f"import sys, {__name__}; {__name__}.main(*sys.argv[1:])"
        command = [
            sys.executable,
            "-P",
            "-c",
            code,
            module,
            str(theirs.fileno()),
            str(os.getpid()),
            code_version(),
        ]
        environment = os.environ | {
            # The same import path finds hearthd in a checkout, an installation or the one file.
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # numpy would start a thread for each core, and none is needed.
            "GGML_NO_BACKTRACE": "1",  # llama.cpp would start a debugger when it aborts.
        }
        with theirs:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                process_group=0,  # Ctrl-C then reaches only the server, which stops its children in order.
            )
        self.channel = Channel(ours)

    def result(self, kind: type[T], on_other: Callable[[object], None]) -> T:
        """Blocks until the child sends a `kind`. Raises an error that it sends, or EOFError if it has gone.

        `on_other` gets every other message, and None after each quiet fifth of a second. It may raise.
        """
        while True:
            message = self.channel.receive() if self.channel.has_message(0.2) else None
            if isinstance(message, LogLine):
                message.write()
            elif isinstance(message, Exception):
                raise message
            elif isinstance(message, kind):
                return message
            else:
                on_other(message)

    def close(self, patience: float = 0.0) -> None:
        """Hang up, and kill the child if it has not left after `patience` seconds."""
        self.channel.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.wait()


@cache
def code_version() -> str:
    """A checksum of hearthd's source, as it was when this process first asked."""

    def checksum(item: Traversable) -> int:
        if item.name.endswith(".py"):
            return zlib.crc32(item.read_bytes())
        if item.name != "__pycache__" and item.is_dir():
            return sum(map(checksum, item.iterdir()))
        return 0

    spec = find_spec("settings")
    settings = zlib.crc32(spec.loader.get_data(spec.origin)) if spec else 0  # type: ignore[union-attr]
    return str(checksum(resources.files("hearthd")) + settings)


def describe_exit(status: int) -> str:
    if status == OTHER_VERSION:
        return "did not start, because hearthd has been upgraded since the server started. Restart the server"
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was ended by {names.get(-status, f'signal {-status}')}"


def relay_log(channel: Channel, level: int) -> None:
    """In a child: send hearthd's log to the parent, which knows the format and where it goes."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            channel.send(LogLine(record.name, record.levelno, self.format(record)))

    logging.basicConfig(handlers=[Relay()], format="%(message)s")
    logging.getLogger("hearthd").setLevel(level)


def die_with_parent(wanted: bool) -> None:
    """Call in a child. PR_SET_PDEATHSIG ends the child even if it is stuck in C, blind to its channel."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL) if wanted else 0)


def main(module: str, descriptor: str, parent: str, version: str) -> None:
    if version != code_version():  # The two would misread each other's pickles.
        os._exit(OTHER_VERSION)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # If all are told to stop, the parent ends answers first.
    die_with_parent(True)
    if os.getppid() == int(parent):  # Otherwise the parent died before die_with_parent took effect.
        with contextlib.suppress(EOFError):
            importlib.import_module(module).serve(Channel(socket.socket(fileno=int(descriptor))))
    os._exit(0)  # Without waiting for threads that C or the network may be holding.
