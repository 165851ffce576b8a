"""The helper process that keeps one library's index in step with its files. It runs when a core is free."""

import mimetypes
import sqlite3
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from hearthd import extras, limits
from hearthd.child import Channel
from hearthd.documents import decoder, index
from hearthd.documents.changes import take_listing
from hearthd.documents.folders import FORBIDDEN, Listing, list_folder, read_file
from hearthd.errors import HearthError
from hearthd.helper import run_calls
from hearthd.protocol.attachments import Document, Scan

_BATCH_SECONDS = 3.0
_BATCH_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class File:
    folder: bytes  # The library's. Empty for an upload.
    path: bytes
    stamp: str
    upload: bytes = b""


@dataclass(frozen=True)
class Scanned:
    waiting: list[tuple[bytes, str]]  # Paths and stamps. The first to read comes last.
    folders: list[bytes]  # The last to have changed comes first.


def serve(channel: Channel) -> None:
    decoder.set_limits(address_space=limits.DECODER_BYTES, niceness=19)
    run_calls(channel)


def scan(path: Path, files: bytes | Listing, private: Collection[bytes]) -> Scanned:
    """`files` is a folder, or uploads."""
    listing = list_folder(files, private) if isinstance(files, bytes) else files
    with index.writing(path) as library:
        waiting = take_listing(library, listing, has_ocr=extras.is_installed("ocr"))
    return Scanned(waiting, sorted(listing.changed_at, key=listing.changed_at.__getitem__, reverse=True))


def add(path: Path, files: Sequence[File]) -> tuple[int, list[tuple[bytes, str]]]:
    """Indexes the first files in one transaction.

    Returns how many it took, and the paths and stamps of those of them that it left for OCR.
    """
    began = time.monotonic()
    has_ocr = extras.is_installed("ocr")
    results: list[tuple[File, Document | OSError]] = []
    with_scans = []
    characters = 0
    for file in files:
        try:
            document = read(file)
        except OSError as error:
            results.append((file, error))
            continue
        if document.unrecognized and has_ocr:
            with_scans.append((file.path, file.stamp))
        else:
            results.append((file, document))
        characters += document.characters
        if characters > _BATCH_CHARACTERS or time.monotonic() - began > _BATCH_SECONDS:
            break
    if results:
        store(path, results)
    return len(results) + len(with_scans), with_scans


def store(path: Path, results: Sequence[tuple[File, Document | OSError]]) -> None:
    """An OSError may pass, so its file is read again later."""
    with index.writing(path) as library:
        for file, result in results:
            if isinstance(result, OSError):
                library.postpone(file.path, f"cannot be read just now: {result.strerror}")
            else:
                library.put(file.path, file.stamp, _as_indexed(result))
        library.count_as_read(len(results))


def draw(file: File, page: int, pixels: int) -> bytes:
    data, document = _decoded(file)
    scanned = document.pages[page]
    return decoder.draw_for_ocr(scanned.inner or Scan(data, scanned.number), pixels)


def purge_if_due(path: Path) -> float | None:
    with index.writing(path) as library:
        return library.purge_if_due()


def check(path: Path) -> None:
    with index.writing(path) as library:
        if library.db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("it is damaged")
        library.db.execute("INSERT INTO words (words) VALUES ('integrity-check')")


def note_stall(path: Path) -> None:
    """The next scan takes the note away."""
    with index.writing(path) as library:
        insert = "INSERT INTO folders VALUES (x'', '', ?1) ON CONFLICT DO UPDATE SET problem = ?1"
        library.db.execute(insert, ("It does not answer",))


def swap_vectors(
    path: Path, embedder: str, numbers: Sequence[int], vectors: Sequence[bytes], count: int
) -> dict[int, str]:
    """Stores these vectors, and returns the next passages that have none."""
    with index.writing(path) as library:
        if numbers:
            library.put_vectors(numbers, vectors)
        return library.to_embed(embedder, count)


def read(file: File) -> Document:
    kind = mimetypes.guess_type(f"file{Path(index.name_of(file.path)).suffix}")[0] or ""
    if file.stamp == FORBIDDEN:
        return Document(problem="may not be read by the server's user")
    if kind.startswith(("audio/", "video/")):
        return Document(problem="is a recording, which a library does not read")
    try:
        return _without_pictures(_decoded(file)[1])
    except HearthError as error:
        return Document(problem=error.message)


@lru_cache(maxsize=1)  # OCR comes back for each page.
def _decoded(file: File) -> tuple[bytes, Document]:
    data = read_file(file.folder, file.path) if file.folder else file.upload
    return data, decoder.read_document(data, index.name_of(file.path))


def _without_pictures(document: Document) -> Document:
    """They stay in this process, and `draw` finds them again."""
    pages = [replace(page, inner=page.inner and replace(page.inner, data=b"")) for page in document.pages]
    return replace(document, pages=tuple(pages))


def _as_indexed(document: Document) -> Document:
    """A file that gave no text at all is listed as not read. A photo of no text is simply passed over."""
    if document.problem or document.characters:
        return document
    if document.unrecognized:
        fix = f"Reading it needs the ocr extra: {extras.install_command('ocr')}"
        return replace(document, problem=f"is a scan or a picture. {fix}")
    if reasons := [page.unread for page in document.pages if page.unread]:
        return Document(problem=f"holds only {reasons[0]}")
    is_photo = any(page.scan and not (page.number or page.inner) for page in document.pages)
    return Document() if is_photo else Document(problem="holds no text")
