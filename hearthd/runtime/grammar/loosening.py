"""Takes out of a schema what a grammar cannot express, and no more than it must."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hearthd.runtime.grammar.schemas import (
    BOUNDS,
    FAULTS,
    Schema,
    choices_of,
    distinct_openings,
    lark,
    rewritten,
    tidied,
)

Check = Callable[[str], None]  # Refuses a grammar that does not compile.

_SHAPE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs", "definitions"}
_SHAPE |= {"additionalProperties"}
_ANCHORS = {"$id", "id", "$anchor", "$schema"}
_STRUCTURE = {
    "allOf",
    "prefixItems",
    "additionalItems",
    "patternProperties",
    "minProperties",
    "maxProperties",
}
_OF_A_VALUE = {"type", "format", *BOUNDS}


def looser(schema: Schema, check: Check) -> Iterator[Schema]:
    """Ever looser forms of the schema: all that llguidance knows, its shape with bounds, its shape alone."""
    sound: Schema = rewritten(tidied(schema), partial(_expressible, check, schema))
    yield sound
    yield rewritten(sound, partial(_without, {"patternProperties", "minProperties", "maxProperties"}))
    yield rewritten(sound, partial(_keeping, _SHAPE | BOUNDS | _ANCHORS))
    yield rewritten(sound, partial(_keeping, _SHAPE | _ANCHORS))


def _expressible(check: Check, root: Schema, node: Schema) -> Schema:
    if isinstance(node.get("oneOf"), list):
        either = {"anyOf": _exclusive(node.pop("oneOf"))}
        if "anyOf" in node:
            node["allOf"] = [*node.get("allOf", ()), either]
        else:
            node |= either
    banned = _only_requires(node.get("not"))
    if optional := [name for name in banned if name not in node.get("required", ())]:
        node["properties"] = node.get("properties", {}) | {optional[-1]: False}
    values = choices_of(node.get("items"), root) if node.get("uniqueItems") is True else None
    if values:
        node["maxItems"] = min(len(values), node.get("maxItems", len(values)))
        # Repeats are taken out afterwards, which must leave at least `minItems` values.
        least = node.get("minItems", 0)
        openings = distinct_openings(values, least) if least > 1 else []
        if openings:
            node.setdefault("anyOf", openings)
    if "contains" in node:
        node["minItems"] = max(node.get("minItems", 0), node.get("minContains", 1))
    kept: Schema = {}
    for key in [key for key in node if key in _OF_A_VALUE]:
        if _compiles(check, kept | {key: node[key]}):
            kept[key] = node[key]
    # Whatever else is unknown to llguidance may be a place that a reference leads to.
    return {
        key: value
        for key, value in node.items()
        if key in kept or (key not in _OF_A_VALUE and _is_known(check, key, value))
    }


def _is_known(check: Check, key: str, value: Any) -> bool:
    return key in _SHAPE | _STRUCTURE | _ANCHORS or _compiles(check, {key: value})


def _compiles(check: Check, schema: Schema) -> bool:
    try:
        check(f"start: {lark(schema)}")
    except FAULTS:
        return False
    return True


def _only_requires(schema: Any) -> list[str]:
    is_bare = isinstance(schema, dict) and schema.keys() - {"type", "title", "description"} == {"required"}
    return schema["required"] if is_bare and isinstance(schema["required"], list) else []


def _exclusive(options: list[Any]) -> list[Any]:
    """Most overlaps say "exactly one of these properties". Each option then forbids its rivals."""
    needs = list(map(_only_requires, options))
    if not all(needs):
        return options
    exclusive = []
    for option, required in zip(options, needs, strict=True):
        forbidden = {}
        for other_required in needs:
            rivals = [name for name in other_required if name not in required]
            if rivals:
                forbidden[rivals[0]] = False
        exclusive.append(option | {"properties": forbidden})
    return exclusive


def _without(keywords: set[str], node: Schema) -> Schema:
    if patterns := node.get("patternProperties"):
        # Any name may then come, with a value that one of the patterns allows.
        node["additionalProperties"] = False if node.get("properties") else {"anyOf": list(patterns.values())}
    return {key: value for key, value in node.items() if key not in keywords}


def _keeping(keywords: set[str], node: Schema) -> Schema:
    parts = node.get("allOf")
    if "oneOf" in node or (isinstance(parts, list) and len(parts) == 1):
        node.setdefault("anyOf", node.get("oneOf", parts))
    if "prefixItems" in node or isinstance(node.get("items"), list):
        node.pop("items", None)  # In a tuple, `items` does not describe every item.
    if "properties" in node:
        node.pop("anyOf", None)  # Mostly "one of these is required". The properties matter more.
    if "patternProperties" in node:
        node.pop("additionalProperties", None)
    return {key: value for key, value in node.items() if key in keywords}
