"""Calls in Python's form, `name(key="text", count=1)`. Strings may have either kind of quote."""

import json
import re
from collections.abc import Callable
from typing import Any

from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.base import Rules, Tools
from hearthd.runtime.output.syntaxes.framed import Framed, skip
from hearthd.runtime.output.syntaxes.literals import LiteralGrammar
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_QUOTES = ('"', "'")
_AS_JSON = {"=": ": ", ":": ": ", ",": ", ", "[": "[", "]": "]", "{": "{", "}": "}", ")": "}"}
_WITH_ESCAPES = r"""/([^'\\]|\\['"\\nrt])*/"""
_WITHOUT_ESCAPES = r"/[^'\\]*/"


class PythonicCalls(Framed):
    def probe_arguments(self) -> str:
        return "key=['\"]value"

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        def literal(value: Any) -> str:
            is_word = value is None or isinstance(value, bool)
            return str(value) if is_word else json.dumps(value, ensure_ascii=False)

        return ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        branches = values.branches(schema, schema)
        if "(" in name or not branches:
            raise Unsupported("its name or its top level cannot be written in this model's call syntax")
        grammar = _Arguments(rules, schema)
        return f"{rules.text(name + '(')} ({' | '.join(map(grammar.keywords, branches))})"

    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        yield from skip(buffer, self.next_call if output.calls else self.frame.opening)
        name = yield from buffer.before("(")
        output.call(name if name in tools else name.lstrip(" \n"))
        output.arguments("{")
        sign = ""
        while sign != ")":
            parts: list[str] = []
            sign = yield from buffer.until(*_QUOTES, *_AS_JSON, sink=parts.append)
            word = "".join(parts).strip()
            if sign in _QUOTES:
                yield from _read_string(buffer, output, sign)
            elif sign == "=":
                output.arguments(json.dumps(word, ensure_ascii=False) + _AS_JSON[sign])
            else:
                output.arguments(values.PYTHON_WORDS.get(word, word) + _AS_JSON[sign])


def _read_string(buffer: TextBuffer, output: PieceCollector, quote: str) -> Parsing[None]:
    sink = output.arguments if quote == '"' else output.inside_string
    output.arguments('"')
    while (yield from buffer.until(quote, "\\", sink=sink)) != quote:
        while not buffer.text:
            yield
        escaped = buffer.read(1)
        output.arguments("'" if escaped == "'" else "\\" + escaped)  # JSON has all the other escapes.
    output.arguments('"')


class _Arguments(LiteralGrammar):
    comma = '"," " "?'

    def string(self, branches: list[Schema]) -> str:
        # A schema's bounds apply to the text itself, which an escape would disguise.
        if any(map(values.unbounded, branches)):
            text = _WITH_ESCAPES
        else:
            text = f"{values.raw_strings(branches)} & {_WITHOUT_ESCAPES}"
        single_quoted = self.rules.terminal(f""" "'" ({text}) "'" """)
        return f"{self.rules.json({'anyOf': branches})} | {single_quoted}"

    def object(self, schema: Schema) -> str:
        def key(name: str) -> str:
            return f'{self.value({"const": name})} ":" " "?'

        def other_key(pattern: str) -> str:
            quoted = [f"{quote} ({pattern}) {quote}" for quote in map(self.rules.text, _QUOTES)]
            return f'{self.rules.terminal(" | ".join(quoted))} ":" " "?'

        return f'"{{" {self._members(schema, key, other_key)} "}}"'

    def keywords(self, schema: Schema) -> str:
        def key(name: str) -> str:
            if not re.fullmatch(r"[\w$@.-]+", name):
                raise Unsupported("a parameter's name cannot be written in this model's call syntax")
            return self.rules.text(name + "=")

        return self._members(schema, key, lambda pattern: self.rules.terminal(f'({pattern}) "="'))

    def _members(self, schema: Schema, key: Callable[[str], str], other_key: Callable[[str], str]) -> str:
        values.refuse(schema, {"const"})
        listed, required, others = values.members(schema)
        members = {name: f"{key(name)} {self.value(value)}" for name, value in listed.items()}
        extra = ""
        if others is not False:
            extra = f"{other_key(values.other_key(listed))} {self.value(others)}"
        return self.rules.members(members, required, extra, self.comma)
