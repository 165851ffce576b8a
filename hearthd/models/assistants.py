"""Keeps an assistant's name and its libraries meaning what the owner meant.

An assistant is a model with a system prompt or libraries. Its options name the libraries, but anyone can make
a library of any name. So each name is bound to one library's id.
"""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from hearthd.errors import HearthError
from hearthd.models.catalog import Entry, changing, normal
from hearthd.store.catalog import SavedCatalog
from hearthd.store.database import Database
from hearthd.store.keys import read_keys
from hearthd.store.libraries import Library, read_libraries
from hearthd.store.names import folded


def record(database: Database, entries: Sequence[Entry], saved: SavedCatalog) -> None:
    """Notes which names are assistants' and binds their new libraries, in `saved` and in the database."""
    with database.reading() as db:
        libraries = read_libraries(db)
        admins = {key.person for key in read_keys(db) if key.admin and not key.revoked}

    def update(catalog: SavedCatalog) -> None:
        _note_names(catalog, entries)
        for entry in entries:
            _bind_new_libraries(catalog, entry, libraries, admins)

    before = saved.model_copy(deep=True)
    update(saved)
    if saved != before:
        # On a full disk, all this is noted again at the next change.
        with contextlib.suppress(HearthError), changing(database) as stored:
            update(stored)


def bind_libraries(database: Database, assistant: str, ids: Mapping[str, str]) -> None:
    """`ids` maps each library's folded name to its id."""
    if ids:
        with changing(database) as saved:
            saved.library_ids.setdefault(normal(assistant), {}).update(ids)


def libraries_of(entry: Entry, libraries: Sequence[Library]) -> dict[str, Library | None]:
    """An entry's libraries, by the names in its options.

    A folder library may replace a library that is gone, since only the owner adds folders.
    """
    by_id = {library.id: library for library in libraries}
    folders = [library for library in libraries if library.folder]
    return {
        name: by_id.get(entry.library_ids.get(folded(name), "")) or best_named(name, folders)
        for name in entry.options.libraries
    }


def notices(entry: Entry, libraries: Sequence[Library]) -> list[str]:
    """For the owner: each library that some of the household will not get sources from."""
    messages = []
    for name, library in libraries_of(entry, libraries).items():
        if not library:
            messages.append(
                f"Its library {name} is not there. Take it off, and then put on the one that you mean."
            )
        elif not library.shared:
            messages.append(f"Its library {name} is private, so nobody else gets sources from it.")
    return messages


def best_named(name: str, libraries: Sequence[Library], admins: Collection[str] = ()) -> Library | None:
    """The library of that name that the owner most likely means. `admins` are people's ids."""

    def rank(library: Library) -> tuple[bool, bool, bool, float]:
        is_the_owners = library.folder or library.person in admins
        return not is_the_owners, not library.shared, not library.folder, library.created

    matches = [library for library in libraries if folded(library.name) == folded(name)]
    return min(matches, key=rank, default=None)


def _note_names(saved: SavedCatalog, entries: Sequence[Entry]) -> None:
    assistants = {normal(entry.name) for entry in entries if entry.is_assistant}
    plain_models = {normal(entry.name) for entry in entries if not entry.is_assistant}
    saved.assistants = sorted({*saved.assistants, *assistants} - plain_models)


def _bind_new_libraries(
    saved: SavedCatalog, entry: Entry, libraries: Sequence[Library], admins: set[str]
) -> None:
    present = {library.id for library in libraries}
    wanted = set(map(folded, entry.options.libraries))
    # A library that is gone and has been taken off is forgotten, so that its name can be bound again.
    earlier = saved.library_ids.pop(normal(entry.name), {})
    ids = {
        name: library_id for name, library_id in earlier.items() if name in wanted or library_id in present
    }
    for name in wanted - ids.keys():
        library = best_named(name, libraries, admins)
        ids[name] = library.id if library else ""
    if ids:
        saved.library_ids[normal(entry.name)] = ids
