"""Calls whose arguments are JSON, as in `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

import json
from typing import Any

from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.syntaxes.base import Rules, Tools, name_at_start
from hearthd.runtime.output.syntaxes.framed import Frame, Framed, followed_by, skip, written
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_OBJECT_START = '{"name": "'


class JsonCalls(Framed):
    def write_arguments(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        return f"{followed_by(rules, name, self.frame.after_name)} {rules.arguments(schema)}"

    def untagged_starts(self, tools: Tools) -> dict[str, str]:
        """Small models often write only the object. With a declared name it can be nothing but a call."""
        frame = self.frame
        if self.bare or not frame.before_name.endswith(_OBJECT_START):
            return {}
        tagged = written(frame.opening + frame.before_name)
        up_to_colon = frame.after_name.rstrip()
        return {
            bracket + _OBJECT_START + name + up_to_colon: tagged + name + up_to_colon
            for name in tools
            for bracket in ("", "[")
        }

    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        yield from self._read_name_and_arguments(buffer, output, tools)
        yield from skip(buffer, self.frame.after_arguments)

    def read_untagged_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        yield from self._read_name_and_arguments(buffer, output, tools)
        yield from buffer.until("}")

    def _read_name_and_arguments(
        self, buffer: TextBuffer, output: PieceCollector, tools: Tools
    ) -> Parsing[None]:
        yield from skip(buffer, self.frame.before_name)
        header = yield from buffer.before("{")  # No name holds a brace.
        output.call(name_at_start(header, tools))
        buffer.unread("{")
        yield from buffer.json_object(output.arguments)


class Llama3(JsonCalls):
    """`{"name": ..., "parameters": {...}}`, with no marker, and sometimes with a type."""

    bare = True

    def __init__(self) -> None:
        frame = Frame(
            opening="{",
            before_name='"name": "',
            after_name='", "parameters": ',
            after_arguments="}",
            separator=None,
        )
        super().__init__("llama3", frame)
        self.signature = r'<\|end_header_id\|>\s*\{"name": "probe", "parameters": \{"key": "value"\}\}'
        self.triggers = ('{"name": "', '{"type": "function", "name": "')

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return f'({" | ".join(map(rules.text, self.triggers))}) {call} "}}"'
