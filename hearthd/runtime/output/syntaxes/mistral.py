"""Mistral's two syntaxes after `[TOOL_CALLS]`: a JSON list, and later `NAME[ARGS]{...}` for each call."""

from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools, name_at_start
from hearthd.runtime.output.syntaxes.framed import Frame
from hearthd.runtime.output.syntaxes.json_calls import JsonCalls
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_CALLS = "[TOOL_CALLS]"
_ID = "[CALL_ID]"
_ARGUMENTS = "[ARGS]"
# The model's own id is read and dropped, since models repeat their ids and clients need distinct ones.
_MODEL_ID = "/[a-zA-Z0-9]{9}/"


class MistralList(JsonCalls):
    """Each call may end with an id."""

    short_ids = True

    def __init__(self) -> None:
        frame = Frame(
            opening=f"{_CALLS} ?[",
            before_name='{"name": "',
            after_name='", "arguments": ',
            after_arguments="}",
            separator=", ",
            closing="]",
        )
        super().__init__("mistral-nemo", frame)

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        label = rules.text(', "id": "')
        quote = rules.text('"')
        return f"{super().call(rules, name, schema)} ({label} {_MODEL_ID} {quote})?"


class Mistral(Syntax):
    name = "mistral"
    signature = r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]\{"
    markers = (_CALLS, _ID, _ARGUMENTS)
    triggers = reasoning_triggers = (_CALLS,)
    next_call = _CALLS
    short_ids = True

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        label = f"({rules.phrase(_ID)} {_MODEL_ID})?"
        return f"{rules.text(name)} {label} {rules.phrase(_ARGUMENTS)} {rules.arguments(schema)}"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return f"({rules.phrase(_CALLS)} {call}){'+' if parallel else ''}"

    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        yield from buffer.until(_CALLS)
        header = yield from buffer.before(_ARGUMENTS)
        output.call(name_at_start(header, tools))
        yield from buffer.json_object(output.arguments)
