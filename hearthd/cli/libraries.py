"""The `library` commands."""

import argparse
import json
import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hearthd import installed
from hearthd.cli.output import print_table
from hearthd.errors import HearthError
from hearthd.hosting.status import StatusFile
from hearthd.store.database import Database
from hearthd.store.libraries import Library, LibraryStore
from hearthd.store.names import folded
from hearthd.store.people import PeopleStore

_HIDDEN_FROM_SERVICE = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")

_LEAST_FREE_BYTES = 1 << 20


def add(database: Database, args: argparse.Namespace) -> None:
    folder = Path(os.path.realpath(os.path.expanduser(args.folder)))  # noqa: PTH111
    person = PeopleStore(database).named(args.person) if args.person else None
    state = database.path.parent.resolve()
    if _takes_in(folder, state):
        raise HearthError(
            f"{folder} would take in {state}, which holds everyone's chats. Choose another folder."
        )
    problem = ""
    try:
        os.scandir(folder).close()
    except PermissionError as error:
        problem = str(error.strerror)
    except OSError as error:
        raise HearthError(f"cannot use {folder} as a library: {error.strerror}. Name a folder.") from error
    store = LibraryStore(database)
    added = store.add(args.name, person.id if person else None, shared=not person, folder=bytes(folder))
    for other in store.every():
        for inner, outer in ((added, other), (other, added)):
            if inner.hides_folder_from(outer):
                print(
                    f"{outer.name} leaves out {os.fsdecode(inner.folder)}, which is the private {inner.name}."
                )
    when = "is reading it" if StatusFile(state).running() else "reads it when it starts"
    print(f"Added {args.name}, for {person.name if person else 'the household'}. The server {when}.")
    print(_advice(folder, problem) or "`library list` shows how far it is.")


def _takes_in(folder: Path, state: Path) -> bool:
    """Whether a library of `folder` would read files in `state`. A library skips hidden folders."""
    if folder.is_relative_to(state):
        return True
    if not state.is_relative_to(folder):
        return False
    return not any(part.startswith(".") for part in state.relative_to(folder).parts)


def show(database: Database, args: argparse.Namespace) -> None:
    from hearthd.documents.index import progress

    store = LibraryStore(database)
    names = PeopleStore(database).names()
    rows: list[dict[str, Any]] = [
        {
            "id": library.id,
            "name": library.name,
            "person": names.get(library.person or ""),
            "shared": bool(library.shared),
            "folder": library.folder.decode(errors="replace") or None,
            **asdict(progress(store.index_of(library))),
        }
        for library in store.every()
    ]
    if args.json:
        print(json.dumps(rows))
    elif rows:
        print_table(
            ["name", "for", "folder", "files read", "passages", "with vectors"], list(map(_row, rows))
        )
        for row in rows:
            _print_problems(row)
        if shutil.disk_usage(database.path.parent).free < _LEAST_FREE_BYTES:
            print("\nThe state folder's disk is full, so these may be out of date. Free some of it.")
    else:
        print("There are no libraries. `library add NAME FOLDER` adds one.")


def remove(database: Database, args: argparse.Namespace) -> None:
    store = LibraryStore(database)
    matches = [candidate for candidate in store.every() if folded(candidate.name) == folded(args.name)]
    if args.person or len(matches) > 1:
        person = PeopleStore(database).named(args.person).id if args.person else None
        matches = [candidate for candidate in matches if candidate.person == person]
    if not matches:
        raise HearthError(
            f"no one library is named {args.name[:80]!r}. See `library list`, and give --person."
        )
    library = matches[0]
    _confirm(store, library)
    store.remove(library)
    about_folder = " Its folder is as it was." if library.folder else ""
    print(f"Removed {library.name} and its index.{about_folder}")


def _confirm(store: LibraryStore, library: Library) -> None:
    count = len(store.uploads(library))
    if count and sys.stdin.isatty():
        answer = input(f"Delete the {count} files that were uploaded to it, for good? [y/N] ")
        if answer.strip().lower() not in ("y", "yes"):
            raise HearthError("nothing was changed.")


def _row(row: dict[str, Any]) -> list[object]:
    read = (
        f"{row['files'] - row['waiting'] - row['failed']} of {row['files']}" if row["listed"] else "not begun"
    )
    who = "everyone" if row["shared"] else row["person"]
    return [
        row["name"],
        who,
        row["folder"] or f"({row['person']}'s uploads)",
        read,
        row["passages"],
        row["embedded"],
    ]


def _print_problems(row: dict[str, Any]) -> None:
    if row["problem"]:
        print(f"\n{row['name']} keeps what it has, but its folder is out of reach: {row['problem']}.")
        print(_advice(Path(row["folder"]), ""))
    if row["problems"]:
        print(f"\nNot read in {row['name']}:")
    for name, problem in row["problems"]:
        print(f"  {name!r} {problem}.")
    if row["failed"] > len(row["problems"]):
        print(f"  And {row['failed'] - len(row['problems'])} more.")
    if row["unread"]:
        print(f"\nRead only in part in {row['name']}:")
    for name, unread in row["unread"]:
        print(f"  {name!r} lacks {unread}.")
    if row["partly_read"] > len(row["unread"]):
        print(f"  And {row['partly_read'] - len(row['unread'])} more.")


def _advice(folder: Path, problem: str) -> str:
    if installed.program() == "sudo hearthd" and any(map(folder.is_relative_to, _HIDDEN_FROM_SERVICE)):
        return (
            "The service's sandbox hides that folder. To show it, run `sudo systemctl edit hearthd`, add "
            f'these lines, and restart hearthd:\n[Service]\nBindReadOnlyPaths="-{folder}"'
        )
    if not problem:
        return ""
    return f"It cannot be read yet: {problem}. Let the server's user read {folder}."
