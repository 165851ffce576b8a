"""Notices changes to the database, which commands in other processes may make at any time."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from inotify_simple import INotify, flags  # type: ignore[import-untyped]

from hearthd.errors import HearthError
from hearthd.store.database import Database

log = logging.getLogger("hearthd")

_POLL_SECONDS = 0.5
_IDLE_POLL_SECONDS = 30.0  # The kernel does not report another machine's writes to a share.
_NOTIFIED_SECONDS = 0.1  # Lets the transaction end, and gathers those that follow it.


class DatabaseWatcher:
    """Polls while the file is changing, and otherwise sleeps until the kernel reports a write."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._followers: list[Follower] = []
        self._next_poll: asyncio.TimerHandle | None = None
        self._inotify: INotify | None = None

    def follow(self, what: str, read: Callable[[], Awaitable[None]]) -> "Follower":
        """`read` is called after each change. `what` names its subject in the log."""
        follower = Follower(self._database, what, read)
        self._followers.append(follower)
        return follower

    def start(self) -> None:
        with contextlib.suppress(OSError, AttributeError):  # Other systems than Linux have no inotify.
            inotify = INotify(nonblocking=True)
            # The folder is watched, because `restore` and `repair` put another file in the database's place.
            inotify.add_watch(self._database.path.parent, flags.MODIFY | flags.MOVED_TO | flags.DELETE)
            self._inotify = inotify
        self._poll()

    def stop(self) -> None:
        if self._next_poll:
            self._next_poll.cancel()
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify)
            self._inotify.close()
            self._inotify = None

    def _poll(self) -> None:
        is_changing = [follower.poll() for follower in self._followers]
        if any(is_changing) or not self._inotify:
            self._poll_after(_POLL_SECONDS)
        else:
            asyncio.get_running_loop().add_reader(self._inotify, self._notified)
            self._poll_after(_IDLE_POLL_SECONDS)

    def _notified(self) -> None:
        assert self._inotify
        if any(event.name == self._database.path.name for event in self._inotify.read(timeout=0)):
            asyncio.get_running_loop().remove_reader(self._inotify)
            self._poll_after(_NOTIFIED_SECONDS)

    def _poll_after(self, seconds: float) -> None:
        if self._next_poll:
            self._next_poll.cancel()
        self._next_poll = asyncio.get_running_loop().call_later(seconds, self._poll)


class Follower:
    """Keeps one copy of stored data current. It reads in a task of its own, so it never delays another."""

    def __init__(self, database: Database, what: str, read: Callable[[], Awaitable[None]]) -> None:
        self._database = database
        self._what = what
        self._read = read
        self._reading: asyncio.Task[None] | None = None
        self._stamp: object = None  # The file's stamp when the last finished read began.
        self._reads_at_stamp = 0  # A read that raised a HearthError is not counted.
        self._logged_error = ""

    def poll(self) -> bool:
        """Returns whether the copy may be out of date."""
        # A second change within one tick of the file system's clock leaves the stamp as it was.
        # So the data is read once more, a poll later. A read that failed is tried again too.
        is_stale = self._stamp != self._database.stamp() or self._reads_at_stamp < 2
        if is_stale:
            self._start_reading()
        return is_stale

    async def catch_up(self) -> None:
        """Returns at once if the file has not changed, and otherwise when the change has been read."""
        if self._stamp != self._database.stamp():
            await self.reload()

    async def reload(self) -> None:
        """Returns when all that was stored before this call has been read."""
        if self._reading:
            await asyncio.wait([self._reading])  # That read may have begun before the change.
        await asyncio.wait([self._start_reading()])

    def _start_reading(self) -> asyncio.Task[None]:
        if not self._reading:
            self._reading = asyncio.create_task(self._read_once())
        return self._reading

    async def _read_once(self) -> None:
        stamp = self._database.stamp()
        reads = self._reads_at_stamp if stamp == self._stamp else 0
        try:
            await self._read()
            reads += 1
            self._logged_error = ""
        except HearthError as error:
            if error.message != self._logged_error and error.code != "shutting_down":
                log.error("Keeping the %s as they were: %s", self._what, error)
            self._logged_error = error.message
        except Exception:
            log.exception("Reading the %s failed", self._what)
            reads += 1  # A bug would only fail again.
        finally:
            self._reads_at_stamp = reads
            self._stamp = stamp
            self._reading = None
