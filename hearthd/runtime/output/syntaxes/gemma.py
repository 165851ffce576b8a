"""Gemma 4's `<|tool_call>call:NAME{key:<|"|>text<|"|>,n:1}<tool_call|>`: bare keys, and no escapes."""

import json
import re

from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools
from hearthd.runtime.output.syntaxes.literals import LiteralGrammar
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

OPEN = "<|tool_call>"
_CLOSE = "<tool_call|>"
_QUOTE = '<|"|>'
_PUNCTUATION = {"{": "{", "}": "}", "[": "[", "]": "]", ",": ", ", ":": ": "}


class Gemma4(Syntax):
    name = "gemma4"
    signature = r'<\|tool_call>call:probe\{key:<\|"\|>value'
    markers = (OPEN, _CLOSE, _QUOTE)
    triggers = reasoning_triggers = (OPEN,)
    next_call = OPEN

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        return f"{rules.text(name)} {_Arguments(rules, schema).value(schema)}"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return f"({rules.phrase(OPEN + 'call:')} {call} {rules.phrase(_CLOSE)}){'+' if parallel else ''}"

    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        yield from buffer.until(OPEN + "call:")
        name = yield from buffer.before("{")
        output.call(name)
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
            if sign == ":":
                word = json.dumps(word, ensure_ascii=False)
            output.arguments(values.PYTHON_WORDS.get(word, word) + _PUNCTUATION[sign])
            if sign in "{[":
                depth += 1
            elif sign in "}]":
                depth -= 1
        yield from buffer.until(_CLOSE)


class _Arguments(LiteralGrammar):
    comma = '","'

    def string(self, branches: list[Schema]) -> str:
        quote = self.rules.phrase(_QUOTE)
        if self.rules.marker_characters.is_token(_QUOTE):
            return f"{quote} {self.rules.terminal(values.raw_strings(branches))} {quote}"
        text = values.raw_strings(branches, without=_QUOTE)
        return f"{quote} {self.rules.terminal(f'({text}) {quote}')}"

    def object(self, schema: Schema) -> str:
        values.refuse(schema, {"const"})
        listed, required, others = values.members(schema)
        members = {}
        # The template sorts keys, so that is the order that the model knows.
        for name in sorted(listed, key=str.lower):
            if re.search(r"[{}\[\],:<]", name):
                raise Unsupported("a property's name cannot be written in this model's call syntax")
            members[name] = f"{self.rules.text(name + ':')} {self.value(listed[name])}"
        extra = ""
        if others is not False:
            key = self.rules.terminal(f'({values.other_key(listed)}) ":"')
            extra = f"{key} {self.value(others)}"
        body = self.rules.members(members, required, extra, self.comma)
        return f'"{{" {body} "}}"'
