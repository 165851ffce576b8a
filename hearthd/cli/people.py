"""The `person` commands."""

import argparse
import json
import sys
from typing import Any

from hearthd.cli import rule_flags
from hearthd.cli.output import moment, print_table
from hearthd.errors import HearthError
from hearthd.hosting import cache
from hearthd.hosting.status import StatusFile
from hearthd.models.catalog import normal
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.people import PeopleStore, check_removable
from hearthd.store.rules import NOTHING, PersonRules
from settings import Settings

_BY_DEFAULT = ("storage", "web_search")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rename", metavar="NAME", help="their new name")
    parser.add_argument("--no-pin", action="store_true", help="take away a PIN that they have forgotten")
    rule_flags.add_flags(parser, PersonRules)


def show(database: Database, args: argparse.Namespace) -> None:
    store = PeopleStore(database)
    keys = KeyStore(database).all_keys()
    storage = store.storage()
    people = []
    for person in store.everyone():
        chats, size = storage.get(person.id, (0, 0))
        people.append(
            {
                "name": person.name,
                "created": moment(person.created),
                "keys": [key.name for key in keys if key.person == person.id and not key.revoked],
                "chats": chats,
                "bytes": size,
                **dict(person.rules),
            }
        )
    if args.json:
        print(json.dumps(people))
    elif people:
        print_table(["name", "keys", "chats", "storage", "rules"], list(map(_row, people)))
    else:
        print(f"There are no people in {database.path.parent}. `key add NAME --person PERSON` adds one.")


def change(database: Database, args: argparse.Namespace) -> None:
    store = PeopleStore(database)
    given = rule_flags.given(args, PersonRules)
    if not given and args.rename is None and not args.no_pin:
        raise HearthError("nothing to change. `person set --help` lists the rules.")
    person = store.named(args.name)
    store.change(person, given, args.rename)
    if args.no_pin:
        store.set_pin(person, "")
    print(f"Changed {args.rename or args.name}.")
    served = {
        normal(name)
        for row in StatusFile(database.path.parent).last().rows
        for name in (row["name"], row["source"], NOTHING)
    }
    if unknown := [name for name in given.get("models", ()) if served and normal(name) not in served]:
        print(f"There is no model named {' or '.join(unknown)} yet. `model list` shows the names.")


def remove(settings: Settings, database: Database, args: argparse.Namespace) -> None:
    store = PeopleStore(database)
    person = store.named(args.name)
    running = StatusFile(settings.state_dir).running()
    check_removable(person, api_key_is_set=bool(settings.api_key or (running and running.has_api_key)))
    chats, stored_bytes = store.storage().get(person.id, (0, 0))
    if stored_bytes and sys.stdin.isatty():
        answer = input(f"Delete {person.name}'s {chats} chats and their uploaded files for good? [y/N] ")
        if answer.strip().lower() not in ("y", "yes"):
            raise HearthError("nothing was changed.")
    store.remove(person)
    cache.forget(settings.prompt_cache_dir, person.id)
    noun = "chat" if chats == 1 else "chats"
    print(f"Removed {person.name}, with their keys and {chats} {noun}.")


def _row(person: dict[str, Any]) -> list[object]:
    def shown(name: str) -> str:
        value = person[name]
        if name == "system_prompt":
            value = "fixed"
        elif isinstance(value, list | tuple):
            value = ",".join(value)
        return f"{name.replace('_', '-')}={value}"

    quota = "" if person["storage"] is None else f" of {person['storage'] / 2**20:.0f}M"
    given = [shown(name) for name in PersonRules.model_fields if person[name] and name not in _BY_DEFAULT]
    if not person["web_search"]:
        given.append("no-web-search")
    return [
        person["name"],
        ", ".join(person["keys"]) or None,
        person["chats"],
        f"{person['bytes'] / 2**20:.1f}M{quota}",
        " ".join(given) or None,
    ]
