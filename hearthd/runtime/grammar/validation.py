"""Checks a finished answer against the parts of its schema that the grammar could not hold it to."""

import contextlib
import json
import re
import signal
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from jsonschema import (
    Draft4Validator,
    Draft7Validator,
    Draft202012Validator,
    SchemaError,
    ValidationError,
    validators,
)
from jsonschema.exceptions import best_match
from referencing import Registry

from hearthd.errors import HearthError
from hearthd.runtime import limits
from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema, rewritten, subschemas

# JavaScript's named groups.
_TO_PYTHON = ((r"\(\?<(?=\w)", "(?P<"), (r"\\k<(\w+)>", r"(?P=\1)"))


class Validator:
    def __init__(self, schema: Schema, enforced: Schema) -> None:
        """`enforced` is what the grammar holds."""
        held = {node["pattern"] for node in subschemas(enforced) if isinstance(node.get("pattern"), str)}
        schema = rewritten(schema, lambda node: _for_python(node, held))
        nodes = subschemas(schema)
        kind = _dialect_of(schema)
        # Schemas that name no draft, or the wrong one, mean both the old keyword and the new.
        old_keyword = {"dependencies": Draft7Validator.VALIDATORS["dependencies"]}
        others = old_keyword | Draft202012Validator.VALIDATORS
        if kind is Draft4Validator:  # In draft 4 these two keywords are booleans, not bounds.
            del others["exclusiveMinimum"], others["exclusiveMaximum"]
        kind = validators.extend(kind, others | kind.VALIDATORS)  # type: ignore[no-untyped-call]
        # An empty registry: the default one would fetch a reference's address.
        self._validator = kind(
            {key: value for key, value in schema.items() if key != "$schema"}, registry=Registry()
        )
        self.has_unique_items = any(node.get("uniqueItems") is True for node in nodes)

    def without_repeats(self, text: str) -> str:
        with _guarded():
            value = json.loads(text)
            if _remove_repeats(self._validator.iter_errors(value)):
                return json.dumps(value, ensure_ascii=False)
            return text

    def check(self, text: str, what: str) -> None:
        with _guarded():
            error = best_match(self._validator.iter_errors(json.loads(text)))
        if error:
            raise _failed(
                f"The model's {what} breaks the schema's `{error.validator}` at {error.json_path[:200]}, "
                "which can be checked only afterwards. Ask again, or state that rule in the prompt."
            )


def _failed(message: str) -> HearthError:
    return HearthError(message, code="constraint_failed")


def _dialect_of(schema: Schema) -> Any:
    named = (
        validators.validator_for(schema, Draft202012Validator)
        if isinstance(schema.get("$schema"), str)
        else None
    )
    faults = []
    kinds: tuple[Any, ...] = named, Draft202012Validator, Draft7Validator, Draft4Validator
    for kind in filter(None, kinds):
        try:
            kind.check_schema(schema, format_checker=None)
        except SchemaError as error:
            faults.append(error)
        else:
            return kind
    raise Unsupported(f"{faults[0].json_path[:200]} is not valid: {faults[0].message[:200]}")


def _for_python(node: Schema, held: set[str]) -> Schema:
    pattern = node.get("pattern")
    if isinstance(pattern, str):
        for theirs, ours in _TO_PYTHON:
            node["pattern"] = re.sub(theirs, ours, node["pattern"])
        try:
            re.compile(node["pattern"])
        except re.error:
            if pattern not in held:
                raise Unsupported(f"the pattern {pattern[:100]} cannot be read") from None
            del node["pattern"]
    return node


def _remove_repeats(errors: Iterable[ValidationError]) -> bool:
    changed = False
    for error in list(errors):
        if error.validator == "uniqueItems" and isinstance(error.instance, list):
            error.instance[:] = {json.dumps(item, sort_keys=True): item for item in error.instance}.values()
            changed = True
        changed |= _remove_repeats(error.context or ())
    return changed


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    """A time limit, for the main thread only. Other answers wait, and a pattern can take exponential time."""

    def interrupt(*_: object) -> NoReturn:
        raise TimeoutError

    usual = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, limits.VALIDATION_SECONDS)
    try:
        yield
    except Exception as error:  # A schema is a foreign program, and can fail in any way.
        cause = "it takes too long" if isinstance(error, TimeoutError) else type(error).__name__
        raise _failed(f"The answer cannot be checked against its schema ({cause}). Simplify that.") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, usual)
