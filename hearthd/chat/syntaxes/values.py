"""Takes a JSON Schema apart for the syntaxes whose values are not JSON, which llguidance cannot do."""

import json
from typing import Any
from urllib.parse import unquote

from hearthd.chat.grammars import Unsupported
from hearthd.chat.schemas import Schema

# Templates write these into the history, so models write them too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ANY_TEXT = "/(?s:.*)/"

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_KINDS = ["string", "number", "boolean", "null", "array", "object"]
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BOUNDS |= {"minLength", "maxLength", "pattern", "minItems", "maxItems"}
_STRUCTURE = {"properties", "required", "additionalProperties", "items"}
_UNENFORCED = {"not", "if", "oneOf", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"}
_UNENFORCED |= {"contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"}
_MOST_BRANCHES = 2000


def branches(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The schema's alternatives. Each has one `type`, and a `const` if it came from an `enum`."""
    if isinstance(schema, bool):
        return branches({}, root) if schema else []
    if not isinstance(schema, dict) or depth > 8:
        raise Unsupported("a part of it is not a schema, or its references go round in a circle")
    refuse(schema, _UNENFORCED)
    if combiners := schema.keys() & {"$ref", "anyOf", "allOf"}:
        key = min(combiners)
        refuse(schema, (_BOUNDS | _STRUCTURE | combiners | {"enum", "const"}) - {key}, beside=key)
        parts = [_target(schema[key], root)] if key == "$ref" else schema[key]
        if key == "allOf" and len(parts) != 1:
            raise Unsupported("allOf is not supported in this model's call syntax")
        found = []
        for part in parts:
            found += branches(part, root, depth + 1)
            if len(found) > _MOST_BRANCHES:
                raise Unsupported(f"a value has more than {_MOST_BRANCHES} alternatives")
        return [branch for branch in found if _fits(branch["type"], schema)]
    if "const" in schema or "enum" in schema:
        refuse(schema, _BOUNDS | _STRUCTURE, beside="enum")
        values = [schema["const"]] if "const" in schema else schema["enum"]
        found = [{"type": _KINDS.get(type(value), "null"), "const": value} for value in values]
        return [branch for branch in found if _fits(branch["type"], schema)]
    return [{**schema, "type": kind} for kind in _kinds(schema)]


def refuse(schema: Schema, keywords: set[str], beside: str = "") -> None:
    if used := schema.keys() & keywords:
        where = f" beside {beside}" if beside else ""
        raise Unsupported(f"{min(used)}{where} is not supported in this model's call syntax")


def unbounded(branch: Schema) -> bool:
    return not branch.keys() & (_BOUNDS | _STRUCTURE | {"const"})


def anything(branches: list[Schema]) -> bool:
    return {branch["type"] for branch in branches if unbounded(branch)}.issuperset(_ALL_KINDS)


def _kinds(schema: Schema) -> list[str]:
    kinds = schema.get("type", _ALL_KINDS)
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _fits(kind: str, schema: Schema) -> bool:
    return kind in _kinds(schema) or (kind == "integer" and "number" in _kinds(schema))


def _target(reference: str, root: Schema) -> Any:
    head, *steps = unquote(reference).split("/")
    target: Any = root
    for step in steps:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if head != "#" or target is None:
        raise Unsupported(f"the reference {reference} leads nowhere")
    return target


def members(schema: Schema) -> tuple[dict[str, Any], set[str], Any]:
    """An object's properties, the required names, and the schema for any others (False: there are none)."""
    refuse(schema, {"patternProperties", "minProperties", "maxProperties"})
    others = schema.get("additionalProperties", True)
    required = schema.get("required", [])
    listed = dict(schema.get("properties", {}))
    listed.update({name: others for name in required if name not in listed})
    return {name: value for name, value in listed.items() if value is not False}, set(required), others


def other_key(listed: dict[str, Any]) -> str:
    """A terminal for the key of a property that the schema does not list."""
    return " & ~".join([r"/[A-Za-z0-9_$.\-]{1,64}/", *map(json.dumps, listed)])


def raw_string(schema: Schema) -> str:
    """A terminal for the text of a string, without quotes or escapes."""
    from llguidance import regex_to_lark

    if "const" in schema:
        return json.dumps(schema["const"])
    terminal = f"/(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})/"
    if not schema.keys() & {"minLength", "maxLength"}:
        terminal = ANY_TEXT
    if pattern := schema.get("pattern"):
        # With alternatives, an anchor binds to one of them only: a whole match is then the safe reading.
        before = "" if pattern.startswith("^") or "|" in pattern else "(?s:.*)"
        after = "" if pattern.endswith("$") or "|" in pattern else "(?s:.*)"
        core = (
            pattern.removeprefix("^")
            if pattern.endswith(r"\$")
            else pattern.removeprefix("^").removesuffix("$")
        )
        terminal += f" & /{before}(?:{regex_to_lark(core, 'dw')}){after}/"
    return terminal


def without(text: str) -> str:
    """Narrows a terminal to what does not hold the text."""
    return f"~({ANY_TEXT} {json.dumps(text)} {ANY_TEXT})"


def words(schema: Schema) -> list[str]:
    """Every spelling of a boolean or of null. Empty for the other types."""
    known = {"boolean": ("True", "False"), "null": ("None",)}.get(schema["type"], ())
    known = tuple(word for word in known if str(schema.get("const", word)) == word)
    return [spelling for word in known for spelling in (PYTHON_WORDS[word], word)]
