"""gpt-oss: a call is a message whose header is addressed `to=functions.NAME`. One call a turn."""

from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools, name_at_start
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_CHANNEL = "<|channel|>"
_CONSTRAIN = "<|constrain|>"
_MESSAGE = "<|message|>"
FINAL = f"{_CHANNEL}final{_MESSAGE}"
ASIDE = f"{_CHANNEL}commentary{_MESSAGE}"  # A word to the user before a call.
NEXT = "<|start|>assistant"


class Harmony(Syntax):
    name = "gpt-oss"
    signature = r"to=functions\.probe.*?<\|message\|>\{"
    markers = turn_markers = (_CHANNEL, _CONSTRAIN, _MESSAGE, NEXT)
    triggers = ()

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        address = rules.text(f" to=functions.{name}")
        channel = rules.phrase(f"{_CHANNEL}commentary")
        kind = f'(" json" | " "? {rules.phrase(_CONSTRAIN)} "json")?'
        header = f"({address} {channel} | {channel} {address}) {kind}"
        return f"{header} {rules.phrase(_MESSAGE)} {rules.arguments(schema)}"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return call

    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        yield from buffer.until("to=functions.")
        header = yield from buffer.before(_MESSAGE)
        output.call(name_at_start(header, tools))
        yield from buffer.json_object(output.arguments)
