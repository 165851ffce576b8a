"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Hermes, Qwen 2.5 and 3, and many more."""

from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer


class NamedJson(Syntax):
    """The syntaxes in which a call is a JSON object that begins with its name."""

    key = "arguments"

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        return rules.text(f'{name}", "{self.key}": ') + " " + rules.arguments(schema)

    def read(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        while True:
            yield from buffer.until('"name": "')
            output.call((yield from buffer.before(f'", "{self.key}": ')))
            yield from buffer.json_object(output.arguments)


class Hermes(NamedJson):
    name = "hermes"
    signature = r'<tool_call>\s*\{"name": "probe", "arguments": \{"key": "value"\}\s*\}\s*</tool_call>'
    markers = ("<tool_call>", "</tool_call>")
    triggers = ("<tool_call>",)

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        opener, closer = map(rules.phrase, self.markers)
        head = rules.text('{"name": "')
        one = rules.rule(rf'{opener} "\n"? {head} {call} "}}" "\n"? {closer}')
        return rf'{one} ("\n"? {one})*' if parallel else one


class Generic(Hermes):
    """For a template that knows no tools, or whose syntax is unknown: history.py teaches this one."""

    name = "generic"
