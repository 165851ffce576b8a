"""The `key` and `usage` commands."""

import argparse
import json
import re
import time
from dataclasses import asdict, astuple
from datetime import date, datetime, timedelta
from typing import Any

from hearthd.cli.output import moment, print_table
from hearthd.errors import HearthError
from hearthd.store.keys import Key, KeyStore

_LIMITS = ("requests_per_minute", "tokens_per_day", "max_parallel", "expires", "background", "admin")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, **details: Any) -> None:
        parser.add_argument(name, default=argparse.SUPPRESS, **details)

    flag("--requests-per-minute", type=_count, metavar="N", help="or 'none'")
    flag("--tokens-per-day", type=_count, metavar="N", help="prompt and answer together, or 'none'")
    flag("--max-parallel", type=_count, metavar="N", help="requests at once, or 'none'")
    flag("--expires", type=_expiry, metavar="WHEN", help="a span (12h, 30d), a date (2030-01-31) or 'never'")
    flag("--background", action=argparse.BooleanOptionalAction, help="yield to people who are waiting")
    flag("--admin", action=argparse.BooleanOptionalAction, help="may add and remove models through the API")


def add(store: KeyStore, args: argparse.Namespace, url: str, *, first: bool) -> None:
    limits = {"admin": first} | _limits(args)
    secret = store.add(args.name, **limits)
    link = chat_link(url, secret)
    if args.json:
        print(json.dumps({"key": secret, "name": args.name, "link": link, "admin": limits["admin"]}))
        return
    import segno

    print(f"The key for {args.name}, shown only this once:\n\n  {secret}\n\nChat link:\n\n  {link}\n")
    if limits["admin"]:
        print("It is an admin's key: it may add and remove models.\n")
    try:
        segno.make(link, micro=False).terminal(compact=True, border=2)
    except UnicodeEncodeError:
        segno.make(link, micro=False).terminal(border=2)


def change(store: KeyStore, args: argparse.Namespace) -> None:
    if not (limits := _limits(args)):
        raise HearthError("nothing to change. `key set --help` lists the limits.")
    store.change(args.name, limits)
    print(f"Changed {args.name}.")


def revoke(store: KeyStore, args: argparse.Namespace) -> None:
    store.change(args.name, {"revoked": True})
    print(f"Revoked {args.name}.")


def show_keys(store: KeyStore, args: argparse.Namespace) -> None:
    keys = [_describe(key) for key in store.all_keys() if not key.revoked]
    if args.json:
        print(json.dumps(keys))
    elif keys:
        print_table(list(keys[0]), [list(key.values()) for key in keys])
    else:
        print("There are no keys. `key add NAME` makes one.")


def show_usage(store: KeyStore, args: argparse.Namespace) -> None:
    days = min(args.days, date.today().toordinal()) if args.days else None
    rows = store.usage(since=(date.today() - timedelta(days - 1)).isoformat() if days else "")
    if args.json:
        print(json.dumps([asdict(row) for row in rows]))
    elif rows:
        print_table(list(asdict(rows[0])), [astuple(row) for row in rows])
    else:
        print("No usage is recorded.")


def add_days_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--days", type=_count, metavar="N", help="only the last N days")


def chat_link(url: str, secret: str) -> str:
    # Browsers do not send a fragment, so the key stays out of proxies' logs.
    return f"{url}/#key={secret}"


def welcome(url: str, secret: str) -> str:
    return f"""
Your first API key, shown only this once:

  {secret}

Chat in a browser:

  {chat_link(url, secret)}

Or, once the model has loaded:

  curl {url}/v1/chat/completions -H 'Authorization: Bearer {secret}' \
-d '{{"messages": [{{"role": "user", "content": "Hello"}}]}}'
"""


def _limits(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _LIMITS if hasattr(args, name)}


def _count(text: str) -> int | None:
    if text.lower() == "none":
        return None
    if not re.fullmatch(r"[1-9]\d{0,17}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, or 'none'")
    return int(text)


def _expiry(text: str) -> float | None:
    if text.lower() in ("never", "none"):
        return None
    if span := re.fullmatch(r"(\d{1,5})([smhdw])", text.lower()):
        return time.time() + int(span[1]) * _UNIT_SECONDS[span[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 30d, 2030-01-31 or 'never'") from None


def _describe(key: Key) -> dict[str, Any]:
    limits = {name: getattr(key, name) for name in _LIMITS} | {"expires": moment(key.expires)}
    return {"name": key.name, "created": moment(key.created), **limits, "expired": key.expired}
