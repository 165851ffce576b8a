"""The helper processes that keep an index in step with its files. They run only when a core is free."""

import hashlib
import mimetypes
import os
import pickle
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from hearthd.child import Channel
from hearthd.documents import decoder, index
from hearthd.documents.folders import Listing, list_folder, read_file
from hearthd.errors import HearthError
from hearthd.protocol.attachments import Document

_NO_TEXT = "holds no text. If it is a scan, let your scanner or a program like OCRmyPDF add the text"


def serve(channel: Channel) -> None:
    with suppress(OSError):
        os.nice(19)
    decoder.serve(channel)


def scan(
    path: Path, files: bytes | Listing, private: Collection[bytes], seen: bytes
) -> tuple[bytes, list[tuple[bytes, str]] | None]:
    """`files` is a folder, or uploads. Returns their digest and, unless that is `seen`, the files to read."""
    listing = list_folder(files, private) if isinstance(files, bytes) else files
    digest = hashlib.sha256(pickle.dumps(listing)).digest()
    if digest == seen and path.exists():
        return digest, None  # The index is left shut, so that its disk can sleep.
    with index.writing(path) as library:
        removed = library.take(listing)
        waiting = library.waiting()
        if removed:
            library.purge()
    return digest, waiting


def add(path: Path, file: bytes, stamp: str, folder: bytes, data: bytes | None) -> bool:
    """Indexes a file, and returns whether any text was replaced. `data` is given for an upload."""
    name = index.name_of(file)
    kind = mimetypes.guess_type(f"file{Path(name).suffix}")[0] or ""
    try:
        if kind.startswith(("image/", "audio/", "video/")) and kind != "image/tiff":
            raise HearthError("is a picture or a recording, which a library does not read")
        document = decoder.read_document(read_file(folder, file) if data is None else data, name)
    except HearthError as error:
        document = Document(problem=error.message)
    except OSError as error:
        with index.writing(path) as library:
            library.postpone(file, f"cannot be opened: {error.strerror}")
        if not isinstance(error, PermissionError | FileNotFoundError):  # The next scan would see no change.
            raise
        return False
    if document.scans and not document.characters:
        document = Document(problem=_NO_TEXT)
    return put(path, file, stamp, document)


def put(path: Path, file: bytes, stamp: str, document: Document) -> bool:
    with index.writing(path) as library:
        return library.put(file, stamp, document)


def purge(path: Path) -> None:
    with index.writing(path) as library:
        library.purge()


def check(path: Path) -> None:
    with index.writing(path) as library:
        if library.db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise sqlite3.DatabaseError("it is damaged")
        library.db.execute("INSERT INTO words (words) VALUES ('integrity-check')")


def swap_vectors(
    path: Path, embedder: str, numbers: Sequence[int], vectors: Sequence[bytes], count: int
) -> dict[int, str]:
    """Stores these vectors, and returns the next passages that have none."""
    with index.writing(path) as library:
        if numbers:
            library.put_vectors(numbers, vectors)
        return library.to_embed(embedder, count)
