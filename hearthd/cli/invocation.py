"""What the commands need to know about whoever runs them."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from hearthd import installed
from hearthd.errors import HearthError
from hearthd.hosting.status import StatusFile
from hearthd.store.database import Database
from settings import Settings


def install_hint() -> str:
    command = (
        "python3 systemd/install.py"
        if installed.program() == "python app.py"
        else f"{installed.program()} install"
    )
    return f"`{command} --help` shows how to run hearthd as a systemd service."


def reword(message: str) -> str:
    """Messages say `python app.py`, as in a checkout. This puts in the command that the user types."""
    return message.replace("`python app.py ", f"`{installed.program()} ")


def open_database(settings: Settings) -> Database:
    become_owner(settings.state_dir)
    database = Database(settings.state_dir)
    # The server still has the keys in memory, and would take a new, empty file for the truth.
    if not database.path.exists() and StatusFile(settings.state_dir).running():
        raise database.unusable("has been deleted")
    check_server_is_current(database)
    if not database.path.exists():
        hint = "If the server uses another folder, give this command the same --state-dir or --config."
        print(f"Making a new database in {settings.state_dir}. {hint}", file=sys.stderr)
    return database.prepare()


def check_server_is_current(database: Database) -> None:
    if database.is_outdated() and StatusFile(database.path.parent).running():
        raise HearthError(
            "an older hearthd is still serving, and could not read the database after this. Restart it first."
        )


def become_owner(state_dir: Path) -> None:
    """Root acts as the state's owner, so that it leaves no file there that the server cannot use."""
    if owner := _other_owner(state_dir):
        # `key add` needs segno later, when root's own files may be out of reach.
        importlib.import_module("segno")
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)


@contextlib.contextmanager
def as_owner(state_dir: Path) -> Iterator[None]:
    """For a command that must be root again afterwards."""
    owner = _other_owner(state_dir)
    group = os.getegid()
    if owner:
        os.setegid(owner.st_gid)
        os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        if owner:
            os.seteuid(0)
            os.setegid(group)


def _other_owner(state_dir: Path) -> os.stat_result | None:
    if os.geteuid() != 0:
        return None
    # In a container the server may be root, in a folder of someone else's. The database shows who it is.
    status = next((path.stat() for path in (state_dir / "hearthd.db", state_dir) if path.exists()), None)
    return status if status and status.st_uid else None
