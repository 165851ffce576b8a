"""Compares a folder's listing with its index: what is new, what has moved, and what has gone."""

import os
from collections import Counter
from pathlib import PurePath

from hearthd.documents.folders import Listing, is_picture
from hearthd.documents.index import Index

_UNMOUNTED = "Its files are gone, and its disk seems not to be mounted"
_STRAY_FILES = 3  # A scanner or a backup may write into a mount point while its share is away.


def take_listing(index: Index, listing: Listing, *, has_ocr: bool) -> list[tuple[bytes, str]]:
    """Returns the files that are to be read, each with its stamp. The first to read comes last."""
    db = index.db
    known = dict(db.execute("SELECT path, stamp FROM files"))
    away = _take_folders(index, listing, known)
    # Files under a folder that is out of reach keep their passages.
    kept = tuple(os.path.join(folder, b"") for folder in away)
    gone = [path for path in known if path not in listing.files and not path.startswith(kept)]
    arrived = {path: stamp for path, stamp in listing.files.items() if path not in known}
    moves = _moves({path: known[path] for path in gone}, arrived)
    for path in gone:
        if path in moves:
            index.move(path, moves[path])
            known[moves[path]] = known[path]
        else:
            index.remove(path)
    if has_ocr:
        known |= {path: "" for (path,) in db.execute("SELECT path FROM files WHERE lacks_ocr")}
    waiting = [(path, stamp) for path, stamp in listing.files.items() if known.get(path) != stamp]
    files = len(listing.files.keys() | {path for path in known if path.startswith(kept)})
    update = "UPDATE state SET (files, waiting, closed) = (?1, ?2, ?3)"
    db.execute(
        f"{update} WHERE (files, waiting, closed) IS NOT (?1, ?2, ?3)",
        (files, len(waiting), listing.is_closed),
    )
    # Photos are slow, and few of them are of paper.
    return sorted(waiting, key=lambda file: (is_picture(file[0]), file[0]), reverse=True)


def _take_folders(index: Index, listing: Listing, known: dict[bytes, str]) -> dict[bytes, str]:
    """Records which disk each folder is on. Returns the folders that are out of reach, with the reasons."""
    rows = {path: (disk, problem) for path, disk, problem in index.db.execute("SELECT * FROM folders")}
    away = dict(listing.unreachable)
    for folder, disk in listing.folders.items():
        earlier_disk, _ = rows.get(folder, ("", ""))
        if disk and earlier_disk not in ("", disk) and _has_lost_its_files(folder, listing, known):
            away[folder] = _UNMOUNTED
    kept = tuple(os.path.join(folder, b"") for folder in away)
    wanted = {path: (disk, "") for path, (disk, _) in rows.items() if path.startswith(kept)}
    wanted |= {path: (disk, "") for path, disk in listing.folders.items()}
    for path, problem in (listing.forbidden | away).items():
        wanted[path] = (rows.get(path, ("", ""))[0], problem)
    index.db.executemany(
        "DELETE FROM folders WHERE path = ?", [(path,) for path in rows.keys() - wanted.keys()]
    )
    changed = [(path, *row) for path, row in wanted.items() if rows.get(path) != row]
    index.db.executemany("REPLACE INTO folders VALUES (?, ?, ?)", changed)
    return away


def _has_lost_its_files(folder: bytes, listing: Listing, known: dict[bytes, str]) -> bool:
    prefix = os.path.join(folder, b"")
    before = {path for path in known if path.startswith(prefix)}
    now = {path for path in listing.files if path.startswith(prefix)}
    return (
        bool(before - now)
        and len(now) <= max(_STRAY_FILES, len(before) // 10)
        and len(before & now) < len(before - now)
    )


def _moves(gone: dict[bytes, str], arrived: dict[bytes, str]) -> dict[bytes, bytes]:
    """New paths by old. A file is taken to have moved if it alone has that time, size and suffix."""

    def identity(path: bytes, stamp: str) -> tuple[str, str]:
        return stamp, PurePath(os.fsdecode(path)).suffix

    counts = Counter(identity(*file) for file in (gone | arrived).items())
    new_paths = {identity(path, stamp): path for path, stamp in arrived.items()}
    moves = {}
    for path, stamp in gone.items():
        if counts[identity(path, stamp)] == 2 and identity(path, stamp) in new_paths:
            moves[path] = new_paths[identity(path, stamp)]
    return moves
