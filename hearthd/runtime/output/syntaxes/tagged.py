"""Calls with tags around each argument, as in `<parameter=KEY>VALUE</parameter>`.

Strings are bare and the rest is JSON, so only the schema tells what a value's type is.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import orjson

from hearthd.runtime.grammar import schemas
from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.base import Rules, Tools, name_at_start
from hearthd.runtime.output.syntaxes.framed import (
    Frame,
    Framed,
    as_grammar,
    as_regex,
    followed_by,
    literals,
    skip,
    split_plain_start,
    written,
)
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_BRACKETS = {"array": "[", "object": "{"}


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """Phrases, as in a Frame."""

    before_key: str
    after_key: str
    after_json_key: str = ""  # In place of `after_key`, where the syntax marks values that are not strings.
    after_value: str
    cdata: bool = False  # A string may be wrapped as in XML.

    @property
    def value_end(self) -> str:
        """The closing tag, with any line break before it."""
        return literals(self.after_value)[0].rstrip()

    def key_ends(self, branches: list[Schema]) -> dict[str, list[Schema]]:
        """Each phrase that may follow a key, with the value's alternatives after it."""
        if not self.after_json_key:
            return {self.after_key: branches}
        ends: dict[str, list[Schema]] = {}
        for branch in branches:
            phrase = self.after_key if branch["type"] == "string" else self.after_json_key
            ends.setdefault(phrase, []).append(branch)
        return ends


class TaggedCalls(Framed):
    def __init__(
        self, name: str, frame: Frame, tags: ArgumentTags, *, reasoning_triggers: tuple[str, ...] = ()
    ) -> None:
        self._tags = tags
        super().__init__(name, frame)
        self.markers += (tags.before_key, tags.after_key, tags.after_value)
        self.reasoning_triggers = reasoning_triggers

    def probe_arguments(self) -> str:
        tags = self._tags
        return f"{as_regex(tags.before_key)}key{as_regex(tags.after_key)}value{as_regex(tags.value_end)}"

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        tags = self._tags
        parts = []
        for key, value in arguments.items():
            if isinstance(value, str):
                after_key = tags.after_key
                text = value
            else:
                after_key = tags.after_json_key or tags.after_key
                text = json.dumps(value, ensure_ascii=False)
            parts += [written(tags.before_key), key, written(after_key), text, written(tags.after_value)]
        return "".join(parts)

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        options = [self._parameters(rules, branch, schema) for branch in values.branches(schema, schema)]
        if not options:
            raise Unsupported("its top level cannot be written in this model's call syntax")
        return f"{followed_by(rules, name, self.frame.after_name)} ({' | '.join(options)})"

    def _parameters(self, rules: Rules, schema: Schema, root: Schema) -> str:
        values.refuse(schema, {"const"})
        listed, required, others = values.members(schema)
        members = {}
        for key, value in listed.items():
            if literals(self._tags.after_key)[0] in key:
                raise Unsupported("a parameter's name cannot be written in this model's call syntax")
            members[key] = self._parameter(rules, rules.text(key), value, root)
        extra = ""
        if others is not False:
            extra = self._parameter(rules, values.other_key(listed), others, root)
        return rules.members(members, required, extra, comma="")

    def _parameter(self, rules: Rules, key: str, schema: Any, root: Schema) -> str:
        """`key` is the body of a terminal."""
        options = [
            f"{_ended_by(rules, key, key_end)} {self._value(rules, branches, root)}"
            for key_end, branches in self._tags.key_ends(values.branches(schema, root)).items()
        ]
        return f"{as_grammar(rules, self._tags.before_key)} ({' | '.join(options)})"

    def _value(self, rules: Rules, branches: list[Schema], root: Schema) -> str:
        end = self._tags.after_value
        tag = self._tags.value_end.lstrip()
        texts = [branch for branch in branches if branch["type"] == "string"]
        rest = [branch for branch in branches if branch["type"] != "string"]
        words = [rules.text(word) for branch in rest for word in values.words(branch)]
        if not texts:
            value = rules.json(schemas.part({"anyOf": rest}, root))
            return rules.rule(f"({' | '.join([value, *words])}) {as_grammar(rules, end)}")
        is_spelt_out = rules.marker_characters.before_first_token(tag) == tag
        text = values.raw_strings(texts, without=tag if is_spelt_out else "")
        if not rest and values.unbounded(branches[0]):
            return _ended_by(rules, text, end.lstrip())  # A model may leave out the line break.
        if values.anything(branches):
            return _ended_by(rules, text, end)
        # Text that would be read as another of the value's types has to fit that type's schema.
        numbers = [_number(branch) for branch in rest if branch["type"] in ("integer", "number")]
        nested = [branch for branch in rest if branch["type"] in _BRACKETS]
        lookalikes = [f"/{_NUMBER}/"] if numbers else []
        lookalikes += [f'"{_BRACKETS[branch["type"]]}" {values.ANY_TEXT}' for branch in nested]
        text += "".join(f" & ~({lookalike})" for lookalike in lookalikes)
        bare = _ended_by(rules, " | ".join([f"({text})", *words, *numbers]), end)
        if not nested:
            return bare
        value = rules.json(schemas.part({"anyOf": nested}, root))
        return rules.rule(f"{bare} | {value} {as_grammar(rules, end)}")

    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        tags = self._tags
        call_end = literals(self.frame.after_arguments)[0]
        yield from skip(buffer, self.frame.before_name)
        header: list[str] = []
        marker = yield from buffer.until(tags.before_key, call_end, sink=header.append)
        name = name_at_start("".join(header), tools)
        output.call(name)
        output.arguments("{")
        comma = ""
        while marker == tags.before_key:
            key, branches = yield from self._read_key(buffer, tools[name])
            output.arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_value(buffer, output, branches)
            comma = ", "
            marker = yield from buffer.until(tags.before_key, call_end)
        output.arguments("}")

    def _read_key(self, buffer: TextBuffer, schema: Schema) -> Parsing[tuple[str, list[Schema]]]:
        """The key, and what its value may be."""
        tags = self._tags
        phrases = {literals(phrase)[0]: phrase for phrase in (tags.after_key, tags.after_json_key) if phrase}
        parts: list[str] = []
        literal = yield from buffer.until(*phrases, sink=parts.append)
        key_end = phrases[literal]
        yield from skip(buffer, key_end.removeprefix(literal))
        key = "".join(parts)
        return key, tags.key_ends(_declared(schema, key))[key_end]

    def _read_value(
        self, buffer: TextBuffer, output: PieceCollector, branches: list[Schema]
    ) -> Parsing[None]:
        end = self._tags.value_end
        kinds = {branch["type"] for branch in branches} - {"boolean", "null"}
        ended_words = [word + end for branch in branches for word in values.words(branch)]
        word = yield from buffer.accept(*ended_words)
        if word:
            word = word.removesuffix(end)
            output.arguments(values.PYTHON_WORDS.get(word, word))
        elif kinds == {"string"}:
            ends = [end, end.lstrip()]
            if self._tags.cdata and (yield from buffer.accept("<![CDATA[")):
                ends.append("]]>" + end)
            output.arguments('"')
            yield from buffer.until(*ends, sink=output.inside_string)
            output.arguments('"')
        elif "string" not in kinds or (yield from _opens_json(buffer, branches)):
            yield from buffer.json_until(end, output.arguments)
        else:
            text = yield from buffer.before(end)
            output.arguments(text if _is_json(text, kinds) else json.dumps(text, ensure_ascii=False))


def _ended_by(rules: Rules, terminal_body: str, phrase: str) -> str:
    plain, rest = split_plain_start(rules, phrase)
    terminal = rules.terminal(f"({terminal_body}) {rules.text(plain)}" if plain else terminal_body)
    return f"{terminal} {rest}"


def _number(branch: Schema) -> str:
    if "const" in branch:
        return f'"{branch["const"]}"'
    if not values.unbounded(branch):
        raise Unsupported(
            "bounds on a number that may also be a string cannot be kept in this model's syntax"
        )
    return f"/{_INTEGER if branch['type'] == 'integer' else _NUMBER}/"


def _declared(schema: Schema, key: str) -> list[Schema]:
    """What a parameter may be."""
    objects = [values.members(branch) for branch in values.branches(schema, schema)]
    options = [listed.get(key, others) for listed, _, others in objects]
    return [branch for option in options for branch in values.branches(option, schema)]


def _opens_json(buffer: TextBuffer, branches: list[Schema]) -> Parsing[bool]:
    """Whether the grammar holds the coming value, which might have been a string, to JSON."""
    if values.anything(branches):
        return False
    brackets = [_BRACKETS[branch["type"]] for branch in branches if branch["type"] in _BRACKETS]
    bracket = yield from buffer.accept(*brackets)
    buffer.unread(bracket or "")
    return bracket is not None


def _is_json(text: str, kinds: set[str]) -> bool:
    if not any(text.startswith(_BRACKETS[kind]) for kind in kinds & _BRACKETS.keys()):
        return bool(kinds & {"integer", "number"} and re.fullmatch(_NUMBER, text))
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True
