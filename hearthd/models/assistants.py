"""Keeps an assistant's name and its libraries meaning what the owner meant.

An assistant is a model with a system prompt or libraries. Its options name the libraries, but anyone can make
a library of any name. So each name is bound to one library's id.
"""

import contextlib
from collections.abc import Mapping, Sequence

from hearthd.errors import HearthError
from hearthd.models.catalog import Entry, changing, normal
from hearthd.store.catalog import SavedCatalog
from hearthd.store.database import Database
from hearthd.store.libraries import Library, LibraryStore
from hearthd.store.names import folded


def record(database: Database, entries: Sequence[Entry], saved: SavedCatalog) -> None:
    """Notes new assistants and binds their new libraries, in `saved` and in the database."""
    assistants = [entry for entry in entries if entry.is_assistant]
    libraries = LibraryStore(database).every() if assistants else []
    if _add_new(saved, assistants, libraries):
        # On a full disk, they are noted again at the next change.
        with contextlib.suppress(HearthError), changing(database) as stored:
            _add_new(stored, assistants, libraries)


def bind_libraries(database: Database, assistant: str, ids: Mapping[str, str]) -> None:
    """`ids` is by folded name."""
    if ids:
        with changing(database) as saved:
            saved.library_ids.setdefault(normal(assistant), {}).update(ids)


def libraries_of(entry: Entry, libraries: Sequence[Library]) -> dict[str, Library | None]:
    """By the names in its options. A folder may replace one that is gone, since only the owner adds those."""
    by_id = {library.id: library for library in libraries}
    folders = [library for library in libraries if library.folder]
    return {
        name: by_id.get(entry.library_ids.get(folded(name), "")) or best_named(name, folders)
        for name in entry.options.libraries
    }


def notices(entry: Entry, libraries: Sequence[Library]) -> list[str]:
    """For the owner: each library that some of the household will not get sources from."""
    found = []
    for name, library in libraries_of(entry, libraries).items():
        if not library:
            found.append(
                f"Its library {name} is not there. Take it off, and then put on the one that you mean."
            )
        elif not library.shared:
            found.append(f"Its library {name} is private, so nobody else gets sources from it.")
    return found


def best_named(name: str, libraries: Sequence[Library]) -> Library | None:
    """Of those with that name: a shared one before a private one, a folder before uploads, and the oldest."""
    named = [library for library in libraries if folded(library.name) == folded(name)]
    return min(named, key=lambda each: (not each.shared, not each.folder, each.created), default=None)


def _add_new(saved: SavedCatalog, assistants: Sequence[Entry], libraries: Sequence[Library]) -> bool:
    """Returns whether anything was new."""
    changed = False
    for entry in assistants:
        assistant = normal(entry.name)
        if assistant not in saved.assistants:
            saved.assistants.append(assistant)
            changed = True
        for name in entry.options.libraries:
            ids = saved.library_ids.setdefault(assistant, {})
            if folded(name) not in ids:
                library = best_named(name, libraries)
                ids[folded(name)] = library.id if library else ""
                changed = True
    return changed
