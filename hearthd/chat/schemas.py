"""Prepares JSON Schemas for llguidance, and loosens those that it cannot enforce."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from hearthd.chat import limits
from hearthd.chat.grammars import Unsupported

Schema = dict[str, Any]

# Fixed separators leave the model no white space to wander in, and make more of its tokens forced.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_COMBINERS = {"anyOf", "oneOf", "allOf", "$ref"}
_SHAPE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs", "definitions"}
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
    """Drop what only annotates but would be refused, and a client's own llguidance options."""
    node.pop("x-guidance", None)
    if node.get("format") not in _FORMATS:
        node.pop("format", None)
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


def exact(schema: Schema) -> Schema:
    """A schema all of whose answers fit the given one."""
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
    return tidy if any(map(_merges, nodes)) else _rewritten(tidy, _close)


def _shape(node: Schema) -> Schema:
    if "oneOf" in node:
        node.setdefault("anyOf", node["oneOf"])
    return {key: value for key, value in node.items() if key in _SHAPE}


def arguments(schema: Schema) -> Schema:
    """A tool's parameters. Arguments are always an object, and a tool that lists nothing takes nothing."""
    others = schema.keys() - {"type", "properties", "required", "title", "description", "$schema"}
    if (not schema or schema.get("properties") == {}) and not schema.get("required") and not others:
        return {"type": "object", "additionalProperties": False}
    return {**schema, "type": "object"}


def looser(schema: Schema) -> Iterator[Schema]:
    """Ever less of a tool's schema: its types and structure, then only its parameters' names."""
    yield _rewritten(schema, _shape)
    listed, required = schema.get("properties"), schema.get("required")
    if isinstance(listed, dict):
        needed = [name for name in listed if isinstance(required, list) and name in required]
        yield {"type": "object", "properties": {name: {} for name in listed}, "required": needed}


def lark(schema: Schema) -> str:
    """The schema as part of a grammar rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})
