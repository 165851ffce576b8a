"""Works around the faults of Gemma 4's template with tools. It never raises, so no retry would fix them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hearthd.protocol.requests import Message
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.gemma import OPEN
from hearthd.runtime.prompt.escaping import MARK

# The template skips parameters with these names.
_SKIPPED = {"description", "type", "properties", "required", "nullable"}
_GROWTH = 8  # Writing out references may make a schema this many times as large.


def render(messages: Sequence[Message], template: Callable[[Sequence[Message]], str]) -> str:
    """Keep text before its calls, and close each of the model's turns exactly once.

    The template would put that text after the results, end the turn there, and open no other.
    """
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else Message("user")
        if last.role == message.role == "assistant" and not last.tool_calls:
            texts = filter(None, [turns.pop().content, message.content])
            message = replace(message, content="\n\n".join(texts))
        elif message.role in ("user", "system") and (last.role == "tool" or last.tool_calls):
            turns.append(Message("assistant"))
        turns.append(message)
    if turns and turns[-1].tool_calls:
        turns.append(Message("assistant"))
    leads: list[str] = []  # The text before each call. Only a turn's first call has any.
    for turn in turns:
        if turn.tool_calls:
            leads.append(turn.content)
            leads += [""] * (len(turn.tool_calls) - 1)
    text = template([replace(turn, content="") if turn.tool_calls else turn for turn in turns])
    # Users' text is marked, so every opener here is the template's own.
    head, *calls = text.rsplit(OPEN, len(leads))
    return head + "".join(lead + OPEN + call for lead, call in zip(leads, calls, strict=False))


def declared(schema: Schema) -> Schema:
    """A tool's parameters in the few keywords that the template reads. Calls are held to the original."""
    budget = _GROWTH * len(json.dumps(schema))

    def plain(node: Any, inside: tuple[str, ...]) -> Schema:
        nonlocal budget
        node = dict(node) if isinstance(node, dict) else {}
        if reference := node.pop("$ref", None):
            if reference in inside or budget < 0:
                return {"type": "object", "properties": {}, **node}
            target = values.target(reference, schema)
            budget -= len(json.dumps(target))
            return plain({**target, **node}, (*inside, reference))
        options = node.pop("anyOf", None) or node.pop("oneOf", None) or []
        if len(node.get("allOf", ())) == 1:
            options = node.pop("allOf")
        if isinstance(node.get("type"), list):
            options = [{"type": kind} for kind in node.pop("type")]
        if "const" in node:
            node["enum"] = [node.pop("const")]
        if "type" not in node and node.get("enum") and all(isinstance(value, str) for value in node["enum"]):
            node["type"] = "string"
        if "items" in node:
            node["items"] = plain(node["items"], inside)
        if "properties" in node:
            properties = {}
            for name, subschema in node["properties"].items():
                key = name + MARK if name in _SKIPPED else name
                properties[key] = plain(subschema, inside)
            node["properties"] = properties
        node = _merged(node, [plain(option, inside) for option in options])
        # Without this, the template takes an object's other keywords for its properties.
        return {"properties": {}, **node} if node.get("type") == "object" else node

    return {**plain(schema, ("#",)), "type": "object"}


def _merged(node: Schema, options: list[Schema]) -> Schema:
    """The template knows `nullable` but no other choice of types, so the description has to list them."""
    others = [option for option in options if option.get("type") != "null"]
    if len(others) < len(options):
        node["nullable"] = True
    if len(others) > 1:
        # Quotes and backslashes are removed: JSON's escapes would double at each level of nested choices.
        choices = re.sub(rf'[\\"{MARK}]', "", json.dumps(others, ensure_ascii=False))
        description = f"{node.get('description') or ''} One of: {choices}".lstrip()
        return {"type": others[0].get("type", ""), **node, "description": description}
    return {**others[0], **node} if others else node
