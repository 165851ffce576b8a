"""Flags for a key's or a person's rules, made from the classes that check them."""

import argparse
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from hearthd.store.rules import Limits
from settings import first_problem, flag_of

_METAVARS = {
    "expires": "WHEN",
    "models": "NAMES",
    "hours": "SPANS",
    "system_prompt": "TEXT",
    "storage": "SIZE",
}


def add_flags(parser: argparse.ArgumentParser, kind: type[Limits]) -> None:
    for name, field in kind.model_fields.items():
        details: dict[str, Any] = (
            {"action": argparse.BooleanOptionalAction}
            if field.annotation is bool
            else {"type": converter(kind, name), "metavar": _METAVARS.get(name, "N")}
        )
        # The prefix keeps these apart from the settings, which share the namespace.
        parser.add_argument(
            flag_of(name), dest=f"rule_{name}", default=argparse.SUPPRESS, help=field.description, **details
        )


def converter(kind: type[Limits], name: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if name in ("models", "hours") and not text.strip(", "):  # As from a variable that is not set.
            raise argparse.ArgumentTypeError("it is empty. Say 'all' or 'none'")
        try:
            return getattr(kind.model_validate({name: text}), name)
        except ValidationError as error:
            problem = (
                first_problem(error)[1]
                if name in _METAVARS
                else f"{text!r} is not a whole number above 0, or 'none'"
            )
            raise argparse.ArgumentTypeError(problem) from None

    return convert


def given(args: argparse.Namespace, kind: type[Limits]) -> dict[str, Any]:
    return {name: getattr(args, f"rule_{name}") for name in kind.model_fields if f"rule_{name}" in args}
