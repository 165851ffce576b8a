"""Lists and reads a library's folder. It never follows a link, so nothing outside the folder is read."""

import errno
import os
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from hearthd import limits
from hearthd.errors import HearthError

_SKIPPED_STARTS = (b".", b"~$", b"@eaDir", b"#recycle", b"$RECYCLE", b"lost+found")  # Hidden, and lock files.
_SKIPPED_ENDS = (b"~", b".tmp", b".part", b".crdownload", b"Thumbs.db", b"desktop.ini")


@dataclass
class Listing:
    """Paths are relative, and are bytes because a name need not be valid text. The folder itself is b""."""

    files: dict[bytes, str] = field(default_factory=dict)  # A stamp that changes when the file does.
    folders: dict[bytes, str] = field(default_factory=dict)  # Which disk each folder is on.
    empty: list[bytes] = field(default_factory=list)
    unreadable: dict[bytes, str] = field(default_factory=dict)  # Folders, each with the reason.
    touched: int = 0  # The sum of the files' ctimes, which changes with any file's permissions.


def list_folder(root: bytes, private: Collection[bytes] = ()) -> Listing:
    """The `private` folders, given by their whole paths, are left out with all that is in them."""
    listing = Listing()
    waiting = [b""]
    while waiting:
        folder = waiting.pop()
        if os.path.normpath(os.path.join(root, folder)) in private:
            listing.folders[folder] = ""
            continue
        try:
            status = os.stat(os.path.join(_unmoved(root), folder))
            with os.scandir(os.path.join(root, folder)) as scan:
                entries = [entry for entry in scan if not _is_skipped(entry.name)]
        except OSError as error:
            listing.unreadable[folder] = str(error.strerror)
            continue
        listing.folders[folder] = f"{status.st_dev} {0 if folder else status.st_ino}"
        if not entries:
            listing.empty.append(folder)
        for entry in entries:
            path = os.path.join(folder, entry.name)
            with suppress(FileNotFoundError):
                _add(listing, waiting, root, path, entry)
    return listing


def read_file(root: bytes, path: bytes) -> bytes:
    """A HearthError is the file's own fault, worded to follow its name. An OSError may be temporary."""
    descriptor = os.open(_unmoved(root), os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in path.split(b"/"):
            inner = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise HearthError("is not an ordinary file")
        if status.st_size > limits.LIBRARY_FILE_BYTES:
            raise HearthError(f"is over {limits.LIBRARY_FILE_BYTES >> 20} MiB. Split it")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise HearthError("is a link that leads out of the folder, so it is not followed") from None
        raise
    finally:
        os.close(descriptor)


def _unmoved(root: bytes) -> bytes:
    """The root's path had no link when the library was added. A link put there since could lead anywhere."""
    if os.path.realpath(root) != root:
        raise OSError(errno.EACCES, "It has been replaced by a link")
    return root


def _is_skipped(name: bytes) -> bool:
    return name.startswith(_SKIPPED_STARTS) or name.endswith(_SKIPPED_ENDS)


def _add(listing: Listing, waiting: list[bytes], root: bytes, path: bytes, entry: os.DirEntry[bytes]) -> None:
    try:
        status = entry.stat(follow_symlinks=False)
    except PermissionError as error:  # Its folder can be listed, but not entered.
        listing.unreadable[os.path.dirname(path)] = str(error.strerror)
        return
    if stat.S_ISDIR(status.st_mode):
        waiting.append(path)
    elif stat.S_ISREG(status.st_mode):
        listing.files[path] = f"{status.st_mtime_ns} {status.st_size}"
        listing.touched += status.st_ctime_ns
    elif entry.is_symlink() and not os.path.realpath(entry.path).startswith(os.path.realpath(root) + b"/"):
        listing.files[path] = "0 0"  # So that the link is listed among the unread files.
