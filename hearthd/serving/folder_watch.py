"""Notices that a library's folder may have changed, at far less cost than listing it.

The kernel tells of changes that this machine makes. It knows nothing of another machine's writes to a share,
so the folders that changed last are also looked at: a new file changes its folder's time.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable

from inotify_simple import INotify, flags  # type: ignore[import-untyped]

from hearthd import limits
from hearthd.threads import OwnThread

_POLLED_FOLDERS = 300
_EVENTS = (
    flags.CLOSE_WRITE | flags.ATTRIB | flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
) | flags.DONT_FOLLOW


class FolderWatch:
    """Every call that touches the folder runs in this object's own thread, since a share may stall."""

    def __init__(self, root: bytes, on_change: Callable[[], None]) -> None:
        self._root = root
        self._on_change = on_change
        self._thread = OwnThread()
        self._stamps: dict[bytes, object] = {}
        self._watched: set[bytes] = set()
        self._inotify: INotify | None = None
        self.sees_all = False  # The kernel watches every folder. It allows each user only so many.
        with contextlib.suppress(OSError, AttributeError):  # Other systems than Linux have no inotify.
            self._inotify = INotify(nonblocking=True)
            asyncio.get_running_loop().add_reader(self._inotify, self._notified)

    def close(self) -> None:
        if self._inotify:
            asyncio.get_running_loop().remove_reader(self._inotify)
            self._thread.run(self._inotify.close)

    async def follow(self, folders: list[bytes]) -> None:
        """`folders` are relative, and the last to have changed comes first."""
        paths = [os.path.join(self._root, folder) for folder in dict.fromkeys([b"", *folders])]
        has_new_folders = await self._thread.run(self._follow, paths)
        if has_new_folders:
            self._on_change()  # They may have changed between the listing and the watch.

    async def poll(self, on_stall: Callable[[], object]) -> None:
        """Returns when the folder has answered, however long that takes."""
        polling = self._thread.run(self._poll)
        _, stalled = await asyncio.wait([polling], timeout=limits.FOLDER_SECONDS)
        if stalled:
            on_stall()
        if await polling or stalled:
            self._on_change()

    def _notified(self) -> None:
        assert self._inotify
        events = self._inotify.read(timeout=0)
        if any(event.mask & flags.IGNORED for event in events):
            self._watched = set()  # A folder has gone, and another of its name would need a new watch.
        if any(not event.name.startswith((".", "~$")) for event in events):
            self._on_change()

    def _follow(self, paths: list[bytes]) -> bool:
        new = [path for path in paths if path not in self._watched]
        self.sees_all = self._inotify is not None
        for path in new:
            try:
                if self._inotify:
                    self._inotify.add_watch(path, _EVENTS)
            except OSError:
                self.sees_all = False
        self._watched = set(paths)
        # A folder that was polled before keeps its stamp, so that a change during the listing is not missed.
        self._stamps = {path: self._stamps.get(path) or _stamp(path) for path in paths[:_POLLED_FOLDERS]}
        return bool(new)

    def _poll(self) -> bool:
        before = self._stamps or {self._root: _stamp(self._root)}
        self._stamps = {path: _stamp(path) for path in before}
        return self._stamps != before


def _stamp(path: bytes) -> object:
    try:
        status = os.stat(path)
    except OSError as error:
        return error.errno
    return status.st_dev, status.st_ino, status.st_ctime_ns
