"""Prepares JSON Schemas for llguidance."""

import itertools
import json
from collections.abc import Callable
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
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_MARK = "x-required"
_COMBINERS = {"anyOf", "oneOf", "allOf", "$ref"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
BOUNDS |= {"minLength", "maxLength", "pattern", "minItems", "maxItems"}
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_RECORD = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_RECORD |= {"$schema", "title", "description"}
_FORMATS = ("date", "ipv4", "ipv6", "uuid", "email", "hostname", "uri")
_LONGEST = {"email": 254, "hostname": 253, "uri": 2000}
# llguidance's own patterns for these have no end, and its time needs a zone. A model that wants to stop
# after the seconds is then pushed into a fraction, and writes zeros for ever.
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_ZONE = r"(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_SPAN = "T(NH(NM(NS)?)?|NM(NS)?|NS)"
_PATTERNS = {
    "time": f"^{_CLOCK}{_ZONE}?$",
    "date-time": f"^{_DATE}T{_CLOCK}{_ZONE}$",
    "duration": f"^P((NY(NM(ND)?)?|NM(ND)?|ND)({_SPAN})?|{_SPAN}|NW)$".replace("N", "[0-9]{1,9}"),
}
_MOST_ARRANGEMENTS = 400


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to every subschema."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
        elif key in _NESTED:
            copy[key] = rewritten(value, change)
    return change(copy)


def subschemas(schema: Schema) -> list[Schema]:
    nodes: list[Schema] = []

    def note(node: Schema) -> Schema:
        nodes.append(node)
        return node

    rewritten(schema, note)
    return nodes


def _tidy(node: Schema) -> Schema:
    """Drop what restricts nothing but would be refused, and a client's own llguidance options."""
    node.pop("x-guidance", None)
    node.pop(_MARK, None)
    kind = node.pop("format", None)
    if isinstance(kind, str) and not node.keys() & {"enum", "const"}:
        if kind in _FORMATS:
            node["format"] = kind
        if kind in _PATTERNS:
            node = {"pattern": _PATTERNS[kind]} | node
        if kind in _LONGEST and "pattern" not in node:
            node = {"maxLength": _LONGEST[kind]} | node
    if isinstance(node.get("anyOf"), list):  # zod writes `undefined` as a branch that nothing fits.
        node["anyOf"] = [False if option == {"not": {}} else option for option in node["anyOf"]]
    for key, idle in (("uniqueItems", False), ("propertyNames", {"type": "string"})):
        if node.get(key) == idle:
            del node[key]
    return node


def choices_of(items: Any, root: Schema) -> list[Any] | None:
    """The values that an array's items may have, if those are an enum of only strings or only integers."""
    if isinstance(items, dict) and items.keys() - _ANNOTATIONS == {"$ref"}:
        items = _defined(items["$ref"], root)
    is_plain_enum = isinstance(items, dict) and (items.keys() - _ANNOTATIONS - {"type"}) == {"enum"}
    if not is_plain_enum:
        return None
    values = items["enum"]
    all_strings = all(isinstance(value, str) for value in values)
    is_uniform = all_strings or all(type(value) is int for value in values)
    fits = items.get("type") in (None, "string" if values and isinstance(values[0], str) else "integer")
    return list(dict.fromkeys(values)) if values and is_uniform and fits else None


def _arranged(node: Schema, root: Schema) -> Schema:
    """A grammar cannot remember what it has written, but it can list every way to pick from a few values."""
    rest = node.keys() - _ANNOTATIONS - {"type", "items", "uniqueItems", "minItems", "maxItems", "$defs"}
    if node.get("uniqueItems") is not True or node.get("type") != "array" or rest:
        return node
    values = choices_of(node.get("items"), root) or []
    sizes = range(node.get("minItems", 0), min(len(values), node.get("maxItems", len(values))) + 1)
    picks = (list(pick) for size in sizes for pick in itertools.permutations(values, size))
    listed = list(itertools.islice(picks, _MOST_ARRANGEMENTS + 1))
    definitions = {"$defs": node["$defs"]} if "$defs" in node else {}
    return {"enum": listed, **definitions} if values and 0 < len(listed) <= _MOST_ARRANGEMENTS else node


def distinct_openings(values: list[Any], count: int) -> list[Schema]:
    """The ways to begin a list with that many different values: in any order, or else in the listed one."""
    for ways in (itertools.permutations, itertools.combinations):
        picks = list(itertools.islice(ways(values, count), _MOST_ARRANGEMENTS + 1))
        if len(picks) <= _MOST_ARRANGEMENTS:
            return [{"prefixItems": [{"const": value} for value in pick]} for pick in picks]
    return []


def _defined(reference: Any, root: Schema) -> Any:
    folder, _, name = str(reference).removeprefix("#/").partition("/")
    return root.get(folder, {}).get(name) if folder in _DEFINITIONS else None


def _modern(node: Schema) -> Schema:
    """Drop null keywords, and move `required: true` to the parent: draft 3 and many tools write it so."""
    node = {key: value for key, value in node.items() if value is not None or key == "const"}
    for key in node.keys() & _COUNTS:
        if isinstance(node[key], float) and node[key].is_integer():
            node[key] = int(node[key])
    if isinstance(node.get("required"), bool):
        node[_MARK] = node.pop("required")
    listed = node["properties"].items() if isinstance(node.get("properties"), dict) else ()
    if marked := [name for name, child in listed if isinstance(child, dict) and child.get(_MARK)]:
        node["required"] = list(dict.fromkeys([*node.get("required", ()), *marked]))
    return node


def as_meant(schema: Schema) -> Schema:
    """Repair a schema. Generators paste one into another, which parts definitions from their references."""
    whole: Schema = rewritten(schema, _modern)
    nodes = subschemas(whole)
    for folder in _DEFINITIONS:
        wanted = {node["$ref"] for node in nodes if isinstance(node.get("$ref"), str)}
        definitions = {}
        for node in nodes:
            if isinstance(node.get(folder), dict):
                definitions.update(node[folder])
        if used := {name: value for name, value in definitions.items() if f"#/{folder}/{name}" in wanted}:
            whole[folder] = used | whole.get(folder, {})
    return whole


def _close(node: Schema) -> Schema:
    """Allow only the listed properties unless the schema asks for more. Models invent keys otherwise."""
    listed = node.get("properties")
    required = node.get("required", [])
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
        if isinstance(value.get("$id", value.get("id")), str):
            base = id(value)
        target = value.get("$ref")
        if isinstance(target, str):
            references[base, target] = max(references.get((base, target), 0), depth + 1)
        patterns = [value.get("pattern")]
        if isinstance(value.get("patternProperties"), dict):
            patterns += value["patternProperties"].keys()
        for pattern in patterns:
            if isinstance(pattern, str) and len(pattern) > limits.PATTERN_CHARACTERS:
                raise Unsupported(f"a pattern is longer than {limits.PATTERN_CHARACTERS} characters")
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _inspect(item, depth + 1, base, references)


def check_size(schema: Schema) -> None:
    text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
    if len(text.encode()) > limits.SCHEMA_BYTES:
        raise Unsupported(f"it is larger than {limits.SCHEMA_BYTES} bytes")
    if len(subschemas(schema)) > limits.SUBSCHEMAS:
        raise Unsupported(f"it has more than {limits.SUBSCHEMAS} parts")
    references: dict[tuple[int, str], int] = {}
    _inspect(schema, 0, 0, references)
    if sum(references.values()) > limits.REFERENCE_DEPTH:
        raise Unsupported("it has too many definitions, or refers to them from too deep")


def tidied(schema: Schema) -> Schema:
    tidy: Schema = rewritten(schema, lambda node: _arranged(_tidy(node), schema))
    return tidy


def exact(schema: Schema, check: Callable[[str], None]) -> Schema:
    """A schema all of whose answers fit the given one. `check` refuses a grammar that does not compile."""
    tidy = tidied(schema)
    nodes = subschemas(tidy)
    if any("oneOf" in node for node in nodes):
        check(f"start: {lark(tidy)}")  # Closing objects would make branches that overlap look distinct.
    return tidy if any(map(_merges, nodes)) else rewritten(tidy, _close)


def arguments(schema: Schema) -> Schema:
    """A tool's parameters. Arguments are always an object, and a tool that lists nothing takes nothing."""
    named = _defined(schema.get("$ref"), schema)
    if isinstance(named, dict) and not schema.keys() - _ANNOTATIONS - {"$ref", "type", *_DEFINITIONS}:
        schema = named | {key: value for key, value in schema.items() if key != "$ref"}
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
    alone: Schema = rewritten({**schema, "$defs": {"root": whole}}, moved)
    return alone


def inlined(schema: Any, root: Schema, depth: int = 3) -> Any:
    """A copy of the schema with its references to definitions written out.

    A reference that is too deep, or leads nowhere, allows anything.
    """
    left = limits.SUBSCHEMAS

    def expand(depth: int, node: Schema) -> Schema:
        nonlocal left
        left -= 1
        target = _defined(node.pop("$ref", None), root)
        if not (depth and left > 0 and isinstance(target, dict)):
            return node
        expanded: Schema = rewritten(target, partial(expand, depth - 1))
        return expanded | node

    return rewritten(schema, partial(expand, depth))


def lark(schema: Schema) -> str:
    """The schema as part of a grammar rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})
