"""Gets round what Gemma 4's template does wrong with tools. It refuses nothing, so no retry would notice."""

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

_SKIPPED = {"description", "type", "properties", "required", "nullable"}  # As the names of parameters.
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
    leads = ["" if at else turn.content for turn in turns for at in range(len(turn.tool_calls))]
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
        if "type" not in node and node.get("enum") and all(isinstance(one, str) for one in node["enum"]):
            node["type"] = "string"
        if "items" in node:
            node["items"] = plain(node["items"], inside)
        if "properties" in node:
            listed = node["properties"].items()
            node["properties"] = {key + MARK * (key in _SKIPPED): plain(one, inside) for key, one in listed}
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
        # Not JSON: its escapes would double at each level of nested choices.
        choices = re.sub(rf'[\\"{MARK}]', "", json.dumps(others, ensure_ascii=False))
        description = f"{node.get('description') or ''} One of: {choices}".lstrip()
        return {"type": others[0].get("type", ""), **node, "description": description}
    return {**others[0], **node} if others else node
