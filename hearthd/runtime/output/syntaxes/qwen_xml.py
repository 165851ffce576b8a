"""`<function=NAME><parameter=KEY>VALUE</parameter></function>`: Qwen3-Coder, Qwen3.5, Nemotron 3.

Strings are bare and the rest is JSON, so only the schema tells what a value's type is.
"""

import json
import re
from typing import Any

import orjson

from hearthd.runtime.grammar import schemas
from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_END = "</parameter>"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_BRACKETS = {"array": "[", "object": "{"}


class QwenXml(Syntax):
    name = "qwen-xml"
    signature = r"<tool_call>\s*<function=probe>\s*<parameter=key>\nvalue\n</parameter>"
    markers = ("<tool_call>", "</tool_call>")
    triggers = ("<tool_call>",)
    reasoning_triggers = ("<tool_call>\n<function",)

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        options = [self._parameters(rules, branch, schema) for branch in values.branches(schema, schema)]
        if not options:
            raise Unsupported("its top level cannot be written in this model's call syntax")
        head = rules.text(name + ">\n")
        return f"{head} ({' | '.join(options)})"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        opener, closer = rules.phrase("<tool_call>\n<function="), rules.phrase("</function>\n</tool_call>")
        one = rules.rule(f"{opener} {call} {closer}")
        return rf'{one} ("\n" {one})*' if parallel else one

    def _parameters(self, rules: Rules, schema: Schema, root: Schema) -> str:
        values.refuse(schema, {"const"})
        listed, required, others = values.members(schema)
        members = {}
        for key, value in listed.items():
            if ">\n" in key:
                raise Unsupported("a parameter's name cannot be written in this model's call syntax")
            members[key] = '"<parameter=" ' + rules.text(f"{key}>\n") + " " + _value(rules, value, root)
        extra = ""
        if others is not False:
            key = rules.terminal(rf'({values.other_key(listed)}) ">\n"')
            extra = f'"<parameter=" {key} {_value(rules, others, root)}'
        return rules.members(members, required, extra, comma="")

    def read(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        while True:
            yield from buffer.until("<function=")
            name = yield from buffer.before(">\n")
            output.call(name)
            output.arguments("{")
            comma = ""
            while (yield from buffer.until("<parameter=", "</function>")) == "<parameter=":
                key = yield from buffer.before(">\n")
                output.arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
                yield from _read_value(buffer, output, _declared(tools[name], key))
                comma = ", "
            output.arguments("}")


def _value(rules: Rules, schema: Any, root: Schema) -> str:
    branches = values.branches(schema, root)
    end = rules.text(f"\n{_END}\n")
    texts = [branch for branch in branches if branch["type"] == "string"]
    rest = [branch for branch in branches if branch["type"] != "string"]
    words = [rules.text(word) for branch in rest for word in values.words(branch)]
    if not texts:
        value = rules.json(schemas.part({"anyOf": rest}, root))
        return rules.rule(f"({' | '.join([value, *words])}) {end}")
    # One terminal takes the bare text and its end, so that the text cannot run on over the end.
    text = values.raw_strings(texts, without=_END)
    if not rest and values.unbounded(branches[0]):
        return rules.terminal(rf'({text}) "{_END}\n"')  # A model may leave out the newline.
    if values.anything(branches):
        return rules.terminal(f"({text}) {end}")
    # Text that would be read as another of the value's types has to fit that type's schema.
    numbers = [_number(branch) for branch in rest if branch["type"] in ("integer", "number")]
    nested = [branch for branch in rest if branch["type"] in _BRACKETS]
    lookalikes = [f"/{_NUMBER}/"] if numbers else []
    lookalikes += [f'"{_BRACKETS[branch["type"]]}" {values.ANY_TEXT}' for branch in nested]
    text += "".join(f" & ~({lookalike})" for lookalike in lookalikes)
    bare = rules.terminal(f"({' | '.join([f'({text})', *words, *numbers])}) {end}")
    if not nested:
        return bare
    return rules.rule(f"{bare} | {rules.json(schemas.part({'anyOf': nested}, root))} {end}")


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


def _read_value(buffer: TextBuffer, output: PieceCollector, branches: list[Schema]) -> Parsing[None]:
    end = f"\n{_END}"
    kinds = {branch["type"] for branch in branches} - {"boolean", "null"}
    if word := (
        yield from buffer.accept(*(word + end for branch in branches for word in values.words(branch)))
    ):
        word = word.removesuffix(end)
        output.arguments(values.PYTHON_WORDS.get(word, word))
    elif kinds == {"string"}:
        output.arguments('"')
        yield from buffer.until(end, _END, sink=output.inside_string)
        output.arguments('"')
    elif "string" not in kinds:
        yield from buffer.until(end, sink=output.arguments)
    else:
        text = yield from buffer.before(end)
        output.arguments(text if _is_json(text, kinds) else json.dumps(text, ensure_ascii=False))


def _is_json(text: str, kinds: set[str]) -> bool:
    if not any(text.startswith(_BRACKETS[kind]) for kind in kinds & _BRACKETS.keys()):
        return bool(kinds & {"integer", "number"} and re.fullmatch(_NUMBER, text))
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True
