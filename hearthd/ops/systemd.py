"""Talks to systemd: state, deadlines, the watchdog and the journal. Without systemd it does nothing."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import TextIO

from hearthd.hosting.host import ModelHost

log = logging.getLogger(__name__)

_MORE_TIME = "EXTEND_TIMEOUT_USEC=300000000"  # Five minutes from now.
_FLUSH_CHECK_SECONDS = 1.0
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}  # As in syslog, where 3 is an error.


def notify(*lines: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    # A line break in a model's name would start a message of its own.
    message = "\n".join(line.replace("\n", " ") for line in lines).encode(errors="replace")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            # A leading @ stands for the null byte of an abstract socket's name.
            destination = "\0" + address[1:] if address.startswith("@") else address
            sock.sendto(message, destination)
    except OSError as error:
        log.warning("Cannot notify systemd at %s: %s", address, error)


def report(models: ModelHost, failure: str | None) -> None:
    """Each report of progress moves the start's deadline, so a download may take as long as it needs."""
    if failure:
        notify(f"STATUS=failed: {failure}")
    elif not models.stopping:
        notify(f"STATUS={models.status}", _MORE_TIME if models.loading else "READY=1")


async def feed_watchdog() -> None:
    """This vouches for the event loop. The supervisors run there, and replace a model that is stuck."""
    period = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6
    if not period or os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(period / 4)


async def wait_for_cache(work: Coroutine[None, None, None], cache_folder: Path) -> None:
    """Await `work`. The stop's deadline moves only while the prompt cache is reaching the disk."""

    def last_write() -> int:
        with contextlib.suppress(OSError):
            return max(folder.stat().st_mtime_ns for folder in (cache_folder, *cache_folder.iterdir()))
        return 0

    seen = last_write()
    closing = asyncio.create_task(work)
    while not closing.done():
        await asyncio.wait([closing], timeout=_FLUSH_CHECK_SECONDS)
        written = last_write()
        if written != seen:
            seen = written
            notify("STATUS=saving the prompt cache", _MORE_TIME)
    closing.result()


def output_is_kept() -> bool:
    """Whether what is printed goes into a service's log, where a key must never be."""
    if sys.stdout.isatty():
        return False
    is_service = "NOTIFY_SOCKET" in os.environ or os.environ.get("INVOKED_AS", "").startswith("docker")
    return is_service or _is_journal(sys.stdout) or _is_journal(sys.stderr)


def log_formatter() -> logging.Formatter:
    if _is_journal(sys.stderr):
        return _JournalFormatter()
    return logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")


class _JournalFormatter(logging.Formatter):
    """The journal adds the time itself, and reads each line's priority from a prefix."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 3)}>"
        return "\n".join(prefix + line for line in super().format(record).splitlines())


def _is_journal(stream: TextIO) -> bool:
    # The variable alone proves nothing: every program of a desktop session inherits it.
    journal = os.environ.get("JOURNAL_STREAM")
    if not journal:
        return False
    status = os.fstat(stream.fileno())
    return journal == f"{status.st_dev}:{status.st_ino}"
