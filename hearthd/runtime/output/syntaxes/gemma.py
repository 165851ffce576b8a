"""Gemma 4's `<|tool_call>call:NAME{key:<|"|>text<|"|>,n:1}<tool_call|>`: bare keys, and no escapes."""

import json
import re
from typing import Any

from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}


class Gemma4(Syntax):
    name = "gemma4"
    signature = r'<\|tool_call>call:probe\{key:<\|"\|>value'
    markers = (OPEN, _CLOSE, _QUOTE)
    triggers = reasoning_triggers = (OPEN,)

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        return f"{rules.text(name)} {_Writer(rules, schema).value(schema)}"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return f"({rules.phrase(OPEN + 'call:')} {call} {rules.phrase(_CLOSE)}){'+' if parallel else ''}"

    def read(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        while True:
            yield from buffer.until(OPEN + "call:")
            output.call((yield from buffer.before("{")))
            output.arguments("{")
            depth = 1
            while depth:
                parts: list[str] = []
                sign = yield from buffer.until(_QUOTE, *_PUNCTUATION, sink=parts.append)
                if sign == _QUOTE:
                    output.arguments('"')
                    yield from buffer.until(_QUOTE, sink=output.inside_string)
                    output.arguments('"')
                    continue
                word = "".join(parts)
                word = json.dumps(word, ensure_ascii=False) if sign == ":" else word
                output.arguments(values.PYTHON_WORDS.get(word, word) + _PUNCTUATION[sign])
                depth += (sign in "{[") - (sign in "}]")


class _Writer:
    """Writes the rules for one tool's arguments."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root
        self._written: dict[str, str] = {}  # Also what lets a schema refer to itself.

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._written:
            self._written[key] = self._rules.rule()
            self._rules.define(self._written[key], self._alternatives(values.branches(schema, self._root)))
        return self._written[key]

    def _alternatives(self, branches: list[Schema]) -> str:
        def of(*kinds: str) -> list[Schema]:
            return [branch for branch in branches if branch["type"] in kinds]

        options = [self._rules.text(word) for branch in branches for word in values.words(branch)]
        options += [*map(self._array, of("array")), *map(self._object, of("object"))]
        if numbers := of("integer", "number"):
            options.append(self._rules.json({"anyOf": numbers}))
        if strings := of("string"):
            options.append(self._string(strings))
        if not options:
            raise Unsupported("no value fits one of its parts")
        return " | ".join(options)

    def _string(self, branches: list[Schema]) -> str:
        quote = self._rules.phrase(_QUOTE)
        if self._rules.alphabet.is_token(_QUOTE):
            return f"{quote} {self._rules.terminal(values.raw_strings(branches))} {quote}"
        text = values.raw_strings(branches, without=_QUOTE)
        return f"{quote} {self._rules.terminal(f'({text}) {quote}')}"

    def _array(self, schema: Schema) -> str:
        values.refuse(schema, {"prefixItems"})
        if "const" in schema:
            return '"[" ' + ' "," '.join(self.value({"const": item}) for item in schema["const"]) + ' "]"'
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self.value(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        values.refuse(schema, {"const"})
        listed, required, others = values.members(schema)
        members = {}
        # The template sorts keys, so that is the order that the model knows.
        for name in sorted(listed, key=str.lower):
            if re.search(r"[{}\[\],:<]", name):
                raise Unsupported("a property's name cannot be written in this model's call syntax")
            members[name] = f"{self._rules.text(name + ':')} {self.value(listed[name])}"
        extra = ""
        if others is not False:
            key = self._rules.terminal(f'({values.other_key(listed)}) ":"')
            extra = f"{key} {self.value(others)}"
        body = self._rules.members(members, required, extra, comma='","')
        return f'"{{" {body} "}}"'
