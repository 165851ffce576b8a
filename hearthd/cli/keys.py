"""The `key` and `usage` commands."""

import argparse
import json
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple
from datetime import date, datetime, timedelta
from typing import Any

from hearthd.errors import HearthError
from hearthd.store.keys import Key, KeyStore

_LIMITS = ("requests_per_minute", "tokens_per_day", "max_parallel", "expires", "background")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_limit_flags(parser: argparse.ArgumentParser) -> None:
    def flag(name: str, **details: Any) -> None:
        parser.add_argument(name, default=argparse.SUPPRESS, **details)

    flag("--requests-per-minute", type=_count, metavar="N", help="or 'none'")
    flag("--tokens-per-day", type=_count, metavar="N", help="prompt and answer together, or 'none'")
    flag("--max-parallel", type=_count, metavar="N", help="requests at once, or 'none'")
    flag("--expires", type=_expiry, metavar="WHEN", help="a span (12h, 30d), a date (2030-01-31) or 'never'")
    flag("--background", action=argparse.BooleanOptionalAction, help="yield to people who are waiting")


def add(store: KeyStore, args: argparse.Namespace, url: str) -> None:
    secret = store.add(args.name, **_limits(args))
    link = chat_link(url, secret)
    if args.json:
        print(json.dumps({"key": secret, "name": args.name, "link": link}))
        return
    import segno

    print(f"The key for {args.name}, shown only this once:\n\n  {secret}\n\nChat link:\n\n  {link}\n")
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
        _print_table(list(keys[0]), [list(key.values()) for key in keys])
    else:
        print("There are no keys. `key add NAME` makes one.")


def show_usage(store: KeyStore, args: argparse.Namespace) -> None:
    days = min(args.days, date.today().toordinal()) if args.days else None
    rows = store.usage(since=(date.today() - timedelta(days - 1)).isoformat() if days else "")
    if args.json:
        print(json.dumps([asdict(row) for row in rows]))
    elif rows:
        _print_table(list(asdict(rows[0])), [astuple(row) for row in rows])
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
    def moment(when: float | None) -> str | None:
        return (
            None if when is None else datetime.fromtimestamp(when).astimezone().isoformat(timespec="minutes")
        )

    limits = {name: getattr(key, name) for name in _LIMITS} | {"expires": moment(key.expires)}
    return {"name": key.name, "created": moment(key.created), **limits, "expired": key.expired}


def _print_table(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def cell(value: Any) -> str:
        return "-" if value is None or value is False else "yes" if value is True else str(value)

    lines = [[head.replace("_", " ") for head in heads], *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True)).rstrip())
