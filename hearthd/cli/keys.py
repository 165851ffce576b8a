"""The `key` and `usage` commands."""

import argparse
import json
import shlex
from typing import Any

from hearthd import installed
from hearthd.cli import rule_flags
from hearthd.cli.output import moment, print_table
from hearthd.errors import HearthError
from hearthd.store.database import Database
from hearthd.store.keys import Key, KeyStore, NewKey, made_by
from hearthd.store.names import folded
from hearthd.store.people import PeopleStore
from hearthd.store.rules import KeyRules
from hearthd.store.sign_ins import INVITATION_DAYS, SignInStore, link_to
from hearthd.store.usage import read_usage, totals


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--person", help="whose it is; their keys share chats, the cache and their limits")
    rule_flags.add_flags(parser, KeyRules)


def add(database: Database, args: argparse.Namespace, url: str) -> None:
    given = {"admin": False} | rule_flags.given(args, KeyRules)
    warning = _if_new(database, args.person)
    key = KeyStore(database).add(args.name, args.person, **given)
    link = _link(database, url, key)
    person = key.person.name
    if args.json:
        fields = {
            "key": key.secret,
            "name": args.name,
            "link": link,
            "admin": given["admin"],
            "person": person,
        }
        print(json.dumps(fields))
        return
    import segno

    whose = args.name if person == args.name else f"{args.name}, which belongs to {person}"
    print(f"The key for {whose}, for apps, shown only this once:\n\n  {key.secret}\n")
    print(f"A link that signs one browser in, within {INVITATION_DAYS} days:\n\n  {link}\n")
    if warning:
        print(f"{warning}\n")
    if given["admin"]:
        print("It is an admin's key: it opens the owner's view, and may add and remove models.\n")
    elif not any(stored.admin and not stored.revoked for stored in KeyStore(database).all_keys()):
        command = shlex.join(["key", "set", args.name, "--admin"])
        print(f"No key opens the owner's view yet. If this one is yours: {installed.program()} {command}\n")
    if not args.person and person != args.name:
        print(
            f"It does not open the chats of {args.name}. If it should: key set {args.name!r} --person "
            f"{args.name!r}\n"
        )
    try:
        segno.make(link, micro=False).terminal(compact=True, border=2)
    except UnicodeEncodeError:
        segno.make(link, micro=False).terminal(border=2)


def change(database: Database, args: argparse.Namespace) -> None:
    given = rule_flags.given(args, KeyRules)
    if not given and not args.person:
        raise HearthError("nothing to change. `key set --help` lists the limits.")
    warning = _if_new(database, args.person)
    KeyStore(database).change(args.name, given, args.person)
    print(f"Changed {args.name}. {warning}".strip())


def _if_new(database: Database, person: str | None) -> str:
    """A warning if the person is new: a misspelt name would give a child a key without their rules."""
    if not person or any(folded(known.name) == folded(person) for known in PeopleStore(database).everyone()):
        return ""
    return f"{person} is a new person, with no rules yet. `person list` shows the others."


def revoke(database: Database, args: argparse.Namespace) -> None:
    store = KeyStore(database)
    store.revoke(args.name)
    keys = store.all_keys()
    revoked = next(key for key in keys if key.name == args.name)
    others = [key.name for key in keys if key.person == revoked.person and not key.revoked]
    print(f"Revoked {args.name}." + (f" Its person still has: {', '.join(others)}." if others else ""))
    if made := made_by(revoked, keys):
        print(f"It added these keys, which still work: {', '.join(made)}. If it was stolen, revoke them too.")


def show_keys(database: Database, args: argparse.Namespace) -> None:
    names = {person.id: person.name for person in PeopleStore(database).everyone()}
    working = [key for key in KeyStore(database).all_keys() if not key.revoked]
    keys = [_describe(key, names) for key in working]
    if args.json:
        print(json.dumps(keys))
    elif keys:
        print_table(list(keys[0]), [list(key.values()) for key in keys])
        if bound := [key.name for key in working if key.api_key]:
            print(f"\nThese work only while --api-key is the key that added them: {', '.join(bound)}.")
    else:
        print(
            f"There are no keys in {database.path.parent}. `key add NAME` makes one, and --state-dir "
            "names another folder."
        )


def show_usage(database: Database, args: argparse.Namespace) -> None:
    rows = totals(read_usage(database, args.days), lambda row: {"name": row.name, "day": row.day})
    if args.json:
        print(json.dumps(rows))
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        print(f"No usage is recorded in {database.path.parent}.")


def add_days_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--days",
        type=rule_flags.converter(KeyRules, "tokens_per_day"),
        metavar="N",
        help="only the last N days",
    )


def _link(database: Database, url: str, key: NewKey) -> str:
    return link_to(url, SignInStore(database).invite(key.hash))


def welcome(database: Database, url: str, key: NewKey) -> str:
    return f"""
Your first API key, shown only this once:

  {key.secret}

Chat in a browser. This link works once, and the page takes the key too:

  {_link(database, url, key)}

Or, once the model has loaded:

  curl {url}/v1/chat/completions -H 'Authorization: Bearer {key.secret}' \
-d '{{"messages": [{{"role": "user", "content": "Hello"}}]}}'
"""


def _describe(key: Key, people: dict[str, str]) -> dict[str, Any]:
    limits = {name: getattr(key, name) for name in KeyRules.model_fields} | {"expires": moment(key.expires)}
    return {
        "name": key.name,
        "created": moment(key.created),
        **limits,
        "expired": key.expired,
        "person": people.get(key.person),
    }
