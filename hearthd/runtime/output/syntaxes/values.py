"""Takes a JSON Schema apart for the syntaxes whose values are not JSON, which llguidance cannot do."""

import json
import re
from typing import Any
from urllib.parse import unquote

from hearthd.runtime import limits
from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import BOUNDS, Schema

# Templates write these into the history, so models write them too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
ANY_TEXT = "/(?s:.*)/"

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL_KINDS = ["string", "number", "boolean", "null", "array", "object"]
_STRUCTURE = {"properties", "required", "additionalProperties", "items"}
_UNENFORCED = {"not", "if", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"}
_UNENFORCED |= {"contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"}
_MOST_BRANCHES = 2000
_MOST_DEPTH = 8


def branches(schema: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """The schema's alternatives. Each has one `type`, and a `const` if it came from an `enum`."""
    if isinstance(schema, bool):
        return branches({}, root) if schema else []
    if not isinstance(schema, dict) or depth > _MOST_DEPTH:
        raise Unsupported("a part of it is not a schema, or its references go round in a circle")
    refuse(schema, _UNENFORCED)
    # schemas.exact has made sure that no value fits two branches of a oneOf.
    if combiners := schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        key = min(combiners)
        refuse(schema, (BOUNDS | _STRUCTURE | combiners | {"enum", "const"}) - {key}, beside=key)
        parts = [target(schema[key], root)] if key == "$ref" else schema[key]
        if key == "allOf" and len(parts) != 1:
            raise Unsupported("allOf is not supported in this model's call syntax")
        alternatives = []
        for part in parts:
            alternatives += branches(part, root, depth + 1)
            if len(alternatives) > _MOST_BRANCHES:
                raise Unsupported(f"a value has more than {_MOST_BRANCHES} alternatives")
        return [branch for branch in alternatives if _fits(branch["type"], schema)]
    if "const" in schema or "enum" in schema:
        refuse(schema, BOUNDS | _STRUCTURE, beside="enum")
        values = [schema["const"]] if "const" in schema else schema["enum"]
        alternatives = [{"type": _KINDS.get(type(value), "null"), "const": value} for value in values]
        return [branch for branch in alternatives if _fits(branch["type"], schema)]
    return [{**schema, "type": kind} for kind in _kinds(schema)]


def refuse(schema: Schema, keywords: set[str], beside: str = "") -> None:
    if used := schema.keys() & keywords:
        where = f" beside {beside}" if beside else ""
        raise Unsupported(f"{min(used)}{where} is not supported in this model's call syntax")


def unbounded(branch: Schema) -> bool:
    return not branch.keys() & (BOUNDS | _STRUCTURE | {"const"})


def anything(branches: list[Schema]) -> bool:
    return {branch["type"] for branch in branches if unbounded(branch)}.issuperset(_ALL_KINDS)


def _kinds(schema: Schema) -> list[str]:
    kinds = schema.get("type", _ALL_KINDS)
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _fits(kind: str, schema: Schema) -> bool:
    return kind in _kinds(schema) or (kind == "integer" and "number" in _kinds(schema))


def target(reference: str, root: Schema) -> Any:
    head, *steps = unquote(reference).split("/")
    node: Any = root
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        key = step.replace("~1", "/").replace("~0", "~")  # JSON Pointer's escapes.
        node = node.get(key) if isinstance(node, dict) else None
    if head != "#" or node is None:
        raise Unsupported(f"the reference {reference} leads nowhere")
    return node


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


def raw_strings(branches: list[Schema], without: str = "") -> str:
    """A terminal for the text of any of these strings. `without` is text that would end it."""
    terminal = "(" + " | ".join(f"({_raw_string(branch)})" for branch in branches) + ")"
    if not without:
        return terminal
    for branch in branches:
        counts = map(int, re.findall(r"(\d+)\}", branch.get("pattern", "")))
        if max([branch.get("maxLength", 0), *counts]) > limits.BARE_STRING_COUNT:
            raise Unsupported(f"a length above {limits.BARE_STRING_COUNT} cannot be kept in this call syntax")
    return f"{terminal} & ~({ANY_TEXT} {json.dumps(without)} {ANY_TEXT})"


def _raw_string(schema: Schema) -> str:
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
        core = pattern.removeprefix("^")
        if not pattern.endswith(r"\$"):
            core = core.removesuffix("$")
        terminal += f" & /{before}(?:{regex_to_lark(core, 'dw')}){after}/"
    return terminal


def words(schema: Schema) -> list[str]:
    """Every spelling of a boolean or of null. Empty for the other types."""
    known = {"boolean": ("True", "False"), "null": ("None",)}.get(schema["type"], ())
    known = tuple(word for word in known if str(schema.get("const", word)) == word)
    return [spelling for word in known for spelling in (PYTHON_WORDS[word], word)]
