"""Llama 3's `{"name": ..., "parameters": {...}}`: no marker, and one call a turn."""

from hearthd.runtime.output.syntaxes.base import Rules
from hearthd.runtime.output.syntaxes.hermes import NamedJson


class Llama3(NamedJson):
    name = "llama3"
    signature = r'<\|end_header_id\|>\s*\{"name": "probe", "parameters": \{"key": "value"\}\}'
    markers = ()
    triggers = ('{"name": "', '{"type": "function", "name": "')
    bare = True
    key = "parameters"

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        return f'({" | ".join(map(rules.text, self.triggers))}) {call} "}}"'
