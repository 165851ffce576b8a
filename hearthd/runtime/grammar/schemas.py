"""Prepares JSON Schemas for llguidance, and loosens those that it cannot enforce."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hearthd.runtime import limits
from hearthd.runtime.grammar.compiler import Unsupported

Schema = dict[str, Any]

# A schema is whatever JSON the client sent, so walking it can fail in all these ways.
FAULTS = (Unsupported, TypeError, ValueError, AttributeError, OverflowError, RecursionError)

# Fixed separators leave the model no white space to wander in, and make more of its tokens forced.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_COMBINERS = {"anyOf", "oneOf", "allOf", "$ref"}
_SHAPE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs", "definitions"}
_SHAPE |= {"additionalProperties"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
BOUNDS |= {"minLength", "maxLength", "pattern", "minItems", "maxItems"}
_RECORD = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_RECORD |= {"$schema", "title", "description"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to every subschema."""
    if isinstance(schema, list):
        return [_rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: _rewritten(item, change) for name, item in value.items()}
        elif key in _NESTED:
            copy[key] = _rewritten(value, change)
    return change(copy)


def _subschemas(schema: Schema) -> list[Schema]:
    found: list[Schema] = []

    def note(node: Schema) -> Schema:
        found.append(node)
        return node

    _rewritten(schema, note)
    return found


def _tidy(node: Schema) -> Schema:
    """Drop what restricts nothing but would be refused, and a client's own llguidance options."""
    node.pop("x-guidance", None)
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
    if isinstance(node.get("anyOf"), list):  # zod writes `undefined` as a branch that nothing fits.
        node["anyOf"] = [False if option == {"not": {}} else option for option in node["anyOf"]]
    for key, idle in (("uniqueItems", False), ("propertyNames", {"type": "string"})):
        if node.get(key) == idle:
            del node[key]
    return {key: value for key, value in node.items() if value is not None or key == "const"}


def _close(node: Schema) -> Schema:
    """Allow only the listed properties unless the schema asks for more. Models invent keys otherwise."""
    listed, required = node.get("properties"), node.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return node
    wants_more = node.keys() & {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}
    if listed and not wants_more and all(str(name) in listed for name in required):
        node["additionalProperties"] = False
    return node


def _merges(node: Schema) -> bool:
    """Whether several schemas describe one object here, so that none of them lists all its properties."""
    parts = node.get("allOf")
    combined = len(node.keys() & _COMBINERS) + bool(node.keys() & {"properties", "required", "items"})
    return combined > 1 or (isinstance(parts, list) and len(parts) > 1)


def _inspect(value: Any, depth: int, base: int, references: dict[tuple[int, str], int]) -> None:
    """Check patterns, and note each reference's depth. A reference can make any part of the JSON a schema."""
    if isinstance(value, dict):
        base = id(value) if isinstance(value.get("$id", value.get("id")), str) else base
        if isinstance(target := value.get("$ref"), str):
            references[base, target] = max(references.get((base, target), 0), depth + 1)
        others = value.get("patternProperties")
        for pattern in [value.get("pattern"), *(others if isinstance(others, dict) else ())]:
            if isinstance(pattern, str) and len(pattern) > limits.PATTERN_CHARACTERS:
                raise Unsupported(f"a pattern is longer than {limits.PATTERN_CHARACTERS} characters")
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _inspect(item, depth + 1, base, references)


def exact(schema: Schema, check: Callable[[str], None]) -> Schema:
    """A schema all of whose answers fit the given one. `check` refuses a grammar that does not compile."""
    text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
    if len(text.encode()) > limits.SCHEMA_BYTES:
        raise Unsupported(f"it is larger than {limits.SCHEMA_BYTES} bytes")
    nodes = _subschemas(schema)
    if len(nodes) > limits.SUBSCHEMAS:
        raise Unsupported(f"it has more than {limits.SUBSCHEMAS} parts")
    references: dict[tuple[int, str], int] = {}
    _inspect(schema, 0, 0, references)
    if sum(references.values()) > limits.REFERENCE_DEPTH:
        raise Unsupported("it has too many definitions, or refers to them from too deep")
    tidy: Schema = _rewritten(schema, _tidy)
    if any("oneOf" in node for node in nodes):
        check(f"start: {lark(tidy)}")  # Closing objects would make branches that overlap look distinct.
    return tidy if any(map(_merges, nodes)) else _rewritten(tidy, _close)


def _keeping(keywords: set[str], node: Schema) -> Schema:
    parts = node.get("allOf")
    if "oneOf" in node or (isinstance(parts, list) and len(parts) == 1):
        node.setdefault("anyOf", node.get("oneOf", parts))
    if "prefixItems" in node or isinstance(node.get("items"), list):
        node.pop("items", None)  # A tuple's.
    if "properties" in node:
        node.pop("anyOf", None)  # Mostly "one of these is required". The properties matter more.
    if "patternProperties" in node:
        node.pop("additionalProperties", None)
    return {key: value for key, value in node.items() if key in keywords}


def arguments(schema: Schema) -> Schema:
    """A tool's parameters. Arguments are always an object, and a tool that lists nothing takes nothing."""
    others = schema.keys() - {"type", "properties", "required", "title", "description", "$schema"}
    if (not schema or schema.get("properties") == {}) and not schema.get("required") and not others:
        return {"type": "object", "additionalProperties": False}
    return {**schema, "type": "object"}


def is_record(schema: Schema) -> bool:
    """Whether an object's listed properties, each taken alone, are all that there is to enforce."""
    if schema.get("additionalProperties") is not False or not schema.keys() <= _RECORD:
        return False
    listed = schema.get("properties", {}).values()
    copies = sum('"$ref"' in json.dumps(value) for value in listed)  # See `part`.
    small = copies * len(json.dumps(schema)) <= limits.SCHEMA_BYTES
    return small and all(isinstance(value, dict) for value in listed)


def part(schema: Schema, root: Schema) -> Schema:
    """A piece of `root` that stands alone. References may lead anywhere in it, as zod's do."""

    def moved(node: Schema) -> Schema:
        if str(node.get("$ref")).startswith("#"):
            node["$ref"] = "#/$defs/root" + node["$ref"][1:]
        return node

    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = {key: value for key, value in root.items() if key != "$id"}
    alone: Schema = _rewritten({**schema, "$defs": {"root": whole}}, moved)
    return alone


def looser(schema: Schema) -> Iterator[Schema]:
    """Ever less of a tool's schema: its structure with bounds, then without, then only its names."""
    yield _rewritten(schema, partial(_keeping, _SHAPE | BOUNDS))
    yield _rewritten(schema, partial(_keeping, _SHAPE))
    listed, required = schema.get("properties"), schema.get("required")
    if isinstance(listed, dict):
        needed = [name for name in listed if isinstance(required, list) and name in required]
        yield {"type": "object", "properties": {name: {} for name in listed}, "required": needed}


def lark(schema: Schema) -> str:
    """The schema as part of a grammar rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})
