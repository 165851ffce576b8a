"""The `backup`, `restore` and `repair` commands."""

import argparse
import contextlib
import shlex
import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hearthd import installed
from hearthd.cli import invocation
from hearthd.errors import HearthError
from hearthd.hosting.status import LOCK_NAME
from hearthd.models import catalog
from hearthd.store import backup
from hearthd.store.database import NAME, Database
from hearthd.store.repair import rescue
from settings import Settings


def write(settings: Settings, args: argparse.Namespace) -> None:
    database = Database(settings.state_dir)
    target = Path(args.file).expanduser().absolute()
    if not database.path.exists():
        raise HearthError(f"there is no database in {settings.state_dir}. Give the server's --state-dir.")
    if (
        target.is_dir()
        or target.resolve() == database.path.resolve()
        or (target.name == NAME and target.with_name(LOCK_NAME).exists())  # Another server's.
        or (target.exists() and not backup.is_database(target))
    ):
        raise HearthError(f"{target} exists and is no earlier backup. Give a new file's name.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # As for Ctrl-C, so that the unfinished copy is removed.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    as_owner = partial(invocation.as_owner, settings.state_dir)
    backup.write_backup(database, target, as_owner=as_owner)
    print(f"Wrote {backup.summary(target)} to {target}. Anyone who can read that file can read the chats.")


def restore(settings: Settings, args: argparse.Namespace) -> None:
    database = Database(settings.state_dir)
    source = Path(args.file).expanduser()
    with _explained(f"read {source}"), source.open("rb") as file:
        invocation.become_owner(settings.state_dir)
        invocation.check_server_is_current(database)
        before = backup.working_keys(database.path)
        kept = backup.restore(database, file, str(source))
    print(f"Restored {backup.summary(database.path)}." + (f" What was there is now {kept}." if kept else ""))
    after = backup.working_keys(database.path) or {}
    if added := [name for key, name in after.items() if key not in (before or {})]:
        print(f"These keys now work here: {', '.join(added)}. Revoke any that should not.")
    print("Each person's rules are now as in the backup. `person list` shows them.")
    saved = catalog.read(database.prepare()).models
    missing = {model.source: name for name, model in reversed(saved.items()) if not model.path.exists()}
    if missing:
        print("A backup holds no weights. These commands fetch them, and the models keep their options:")
    for spec, name in missing.items():
        print(f"  {installed.program()} {shlex.join(['model', 'add', spec, '--name', name])}")


def repair(settings: Settings, _: argparse.Namespace) -> None:
    database = Database(settings.state_dir)
    invocation.become_owner(settings.state_dir)
    if not database.path.exists():
        raise database.unusable("is missing")
    if database.path.stat().st_size and not backup.damage(database.path):
        print(f"{database.path} is sound. Nothing was changed.")
        return
    invocation.check_server_is_current(database)
    rescued = rescue(database)
    lost = f" Some rows of {', '.join(rescued.harmed)} could not be read." if rescued.harmed else ""
    print(f"Rescued {backup.summary(database.path)}.{lost} The damaged file is now {rescued.kept}.")
    if rescued.without_rules:
        print(
            "These people, now named after a key, have lost their rules and their PIN: "
            f"{', '.join(rescued.without_rules)}. They can use no model until you have set "
            "their rules again with `person set NAME`, and --hours among them."
        )
    last = database.backups.latest() if lost else None
    if last:
        print(f"To go back to the last backup instead: {installed.program()} restore {last.path}")


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HearthError(f"cannot {action}: {error.strerror}.") from error
