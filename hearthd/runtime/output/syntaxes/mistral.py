"""Mistral's two syntaxes after `[TOOL_CALLS]`: a JSON list, and later `NAME[ARGS]{...}` for each call."""

from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools
from hearthd.runtime.output.syntaxes.hermes import NamedJson
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
# The model's own id is read and dropped: it repeats its ids, and clients need them distinct.
_MODEL_ID = "/[a-zA-Z0-9]{9}/"


class MistralList(NamedJson):
    name = "mistral-nemo"
    signature = r'\[TOOL_CALLS\] ?\[\{"name": "probe"'
    markers = (_CALLS,)
    triggers = reasoning_triggers = (_CALLS,)
    short_ids = True

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        head, label, quote = map(rules.text, ('{"name": "', ', "id": "', '"'))
        one = rules.rule(f'{head} {call} ({label} {_MODEL_ID} {quote})? "}}"')
        more = f'(", " {one})*' if parallel else ""
        return f'{rules.phrase(_CALLS)} " "? "[" {one} {more} "]"'


class Mistral(Syntax):
    name = "mistral"
    signature = r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]\{"
    markers = (_CALLS, _ID, _ARGUMENTS)
    triggers = reasoning_triggers = (_CALLS,)
    short_ids = True

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        label = f"({rules.phrase(_ID)} {_MODEL_ID})?"
        return f"{rules.text(name)} {label} {rules.phrase(_ARGUMENTS)} {rules.arguments(schema)}"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return f"({rules.phrase(_CALLS)} {call}){'+' if parallel else ''}"

    def read(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        while True:
            yield from buffer.until(_CALLS)
            head = yield from buffer.before(_ARGUMENTS)
            output.call(head.partition(buffer.alphabet.spell(_ID))[0])
            yield from buffer.json_object(output.arguments)
