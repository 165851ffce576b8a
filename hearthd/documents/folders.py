"""Lists and reads a library's folder. It never follows a link, so nothing outside the folder is read."""

import errno
import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from hearthd import limits
from hearthd.errors import HearthError

FORBIDDEN = "forbidden"  # The stamp of a file that the server may not read.

_SKIPPED = re.compile(
    # What is hidden, lock files, and the bins, snapshots and thumbnails of Synology, QNAP and Windows.
    rb"^(\.|~\$|@eadir|@recycle|@recently-snapshot|@__thumb|#recycle|#snapshot|\$recycle|lost\+found$)"
    rb"|^(system volume information|thumbs\.db|desktop\.ini)$"
    # Unfinished files, and the second copies that Syncthing, Dropbox, Nextcloud and Synology Drive make.
    rb"|(~|\.tmp|\.part|\.crdownload)$|\.sync-conflict-|conflicted copy"
    rb"|-\d{6}-\d{4}_\w*conflict|_conflict-\d{8}"
    # Cameras' raw files, and the files that go beside photos.
    rb"|\.(cr[23w]|nef|nrw|arw|sr[2fw]|dng|raf|orf|rw2|pef|x3f|xmp|aae|pp3|dop|thm|lrv)$",
    re.IGNORECASE,
)
_PICTURE = re.compile(rb"\.(jpe?g|png|webp|gif|hei[cf]|avif|bmp)$", re.IGNORECASE)


@dataclass
class Listing:
    """Paths are relative, and are bytes because a name need not be valid text. The folder itself is b""."""

    files: dict[bytes, str] = field(default_factory=dict)  # A stamp that changes when the file does.
    folders: dict[bytes, str] = field(default_factory=dict)  # Which disk each folder is on.
    changed_at: dict[bytes, int] = field(default_factory=dict)  # For each folder.
    # Folders that could not be listed, each with the reason.
    unreachable: dict[bytes, str] = field(default_factory=dict)  # Their files may come back.
    forbidden: dict[bytes, str] = field(default_factory=dict)  # Their files are no longer the library's.
    is_closed: bool = False  # The library's own folder is forbidden.


def is_picture(path: bytes) -> bool:
    return bool(_PICTURE.search(path))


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
            waiting += _list_one(listing, root if folder else _unmoved(root), folder)
        except PermissionError as error:
            # A share whose password has lapsed looks the same, so the whole library is only closed.
            (listing.forbidden if folder else listing.unreachable)[folder] = str(error.strerror)
            listing.is_closed |= not folder
        except OSError as error:
            listing.unreachable[folder] = str(error.strerror)
    return listing


def _list_one(listing: Listing, root: bytes, folder: bytes) -> list[bytes]:
    """Adds the folder and its files, and returns the folders in it."""
    whole_path = os.path.join(root, folder)
    status = os.stat(whole_path)
    if not status.st_mode & 0o444:
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))  # Even to root.
    with os.scandir(whole_path) as scan:
        entries = [entry for entry in scan if not _SKIPPED.search(entry.name)]
    listing.folders[folder] = f"{status.st_dev} {0 if folder else status.st_ino}"
    listing.changed_at[folder] = status.st_mtime_ns
    inner = []
    for entry in entries:
        path = os.path.join(folder, entry.name)
        if entry.is_dir(follow_symlinks=False):
            inner.append(path)
        elif entry.is_file(follow_symlinks=False):
            with suppress(FileNotFoundError):
                listing.files[path] = _stamp(entry)
        elif entry.is_symlink() and not os.path.realpath(entry.path).startswith(root + b"/"):
            listing.files[path] = "link"  # So that the link is listed among the unread files.
    return inner


def _stamp(entry: os.DirEntry[bytes]) -> str:
    status = entry.stat(follow_symlinks=False)
    is_open_to_all = status.st_mode & stat.S_IROTH
    if not (is_open_to_all or (status.st_mode & 0o444 and os.access(entry.path, os.R_OK))):
        return FORBIDDEN
    return f"{status.st_mtime_ns} {status.st_size}"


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
