"""What every tool-call syntax provides."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache

from hearthd.runtime import limits
from hearthd.runtime.grammar import schemas
from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.marker_characters import MarkerCharacters
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.collector import PieceCollector
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

Tools = Mapping[str, Schema]  # By name, each with the schema that its calls are really held to.


class Rules:
    """A grammar in llguidance's Lark dialect, being written."""

    def __init__(self, marker_characters: MarkerCharacters) -> None:
        self.marker_characters = marker_characters
        self.phrase = marker_characters.lark  # May hold markers. Users' names go through `text` instead.
        self._bodies: dict[str, str] = {}

    @staticmethod
    def text(text: str) -> str:
        return json.dumps(text)

    def rule(self, body: str = "") -> str:
        """Add a rule and return its name. A recursive one is named first and defined later."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def terminal(self, body: str) -> str:
        name = f"T{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def json(self, schema: Schema) -> str:
        return self.rule(schemas.lark(schema))

    def members(self, listed: dict[str, str], required: set[str], extra: str, comma: str) -> str:
        """An object's members, in any order where the grammar can afford it.

        Under one fixed order, a model could not go back to an optional member that it had skipped.
        `extra` is the grammar for a member that is not listed, if any are allowed.
        """
        if not required <= listed.keys():
            raise Unsupported("it requires a property that it forbids")
        rule_of = {name: self.rule(body) for name, body in listed.items()}

        @cache
        def after(left: tuple[str, ...], lead: str) -> str:
            options = ['""'] if required.isdisjoint(left) else []
            for index, name in enumerate(left):
                others = left[:index] + left[index + 1 :]
                options.append(f"{lead} {rule_of[name]} {after(others, comma)}")
            return self.rule(" | ".join(options))

        optional = [rule_of[name] for name in listed if name not in required]
        affordable = len(listed) <= limits.PERMUTED_MEMBERS and len(self._bodies) < limits.PERMUTED_RULES
        if optional and not extra and affordable:
            return after(tuple(listed), "")
        # The required ones keep their order, and the rest may come anywhere, even twice.
        needed = [rule_of[name] for name in listed if name in required]
        if not optional and not extra:
            return f" {comma} ".join(needed) or '""'
        loose = self.rule(" | ".join(filter(None, [*optional, extra])))
        more = self.rule(f"({comma} {loose})*")
        if not needed:
            return f"({loose} {more})?"
        return f"({loose} {comma})* " + f" {comma} ".join(f"{member} {more}" for member in needed)

    def arguments(self, schema: Schema) -> str:
        """A tool's arguments as JSON. llguidance alone would hold them to the schema's order."""
        listed = schema.get("properties", {})
        required = set(schema.get("required", ()))
        if not schemas.is_record(schema) or not required < listed.keys():
            return self.json(schema)
        members = {}
        for name, value in listed.items():
            key = self.text(json.dumps(name, ensure_ascii=False) + ": ")
            members[name] = f"{key} {self.json(schemas.part(value, schema))}"
        body = self.members(members, required, "", comma='", "')
        return self.rule(f'"{{" {body} "}}"')

    def source(self, start: str) -> str:
        return "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())


def name_at_start(text: str, tools: Tools) -> str:
    """The longest tool name that `text` starts with, since one tool's name may begin another's."""
    return max((name for name in tools if text.startswith(name)), key=len)


class Syntax(ABC):
    name: str
    signature: str  # A regular expression for how a template of this family renders `probe(key="value")`.
    markers: tuple[str, ...]  # Any special token in these is part of the syntax.
    turn_markers: tuple[str, ...] = ()  # The markers that an answer has even when there are no tools.
    triggers: tuple[str, ...]  # Free text turns into a call at one of these.
    next_call = ""  # After a call, the model begins another by writing this.
    # Reasoning that was never closed turns into a call at one of these. Where models quote the trigger as
    # they think about calling, these take in the start of the call too.
    reasoning_triggers: tuple[str, ...] = ()
    bare = False  # A call has no marker, so it can only open the answer.
    short_ids = False

    @abstractmethod
    def call(self, rules: Rules, name: str, schema: Schema) -> str:
        """The grammar for one tool's part of a call."""

    @abstractmethod
    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        """The grammar from the trigger to the end of the answer. `call` is the rule for any one tool."""

    @abstractmethod
    def read_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        """Parse one call, up to its last marker. The grammar holds, so nothing needs checking."""

    def untagged_starts(self, tools: Tools) -> dict[str, str]:
        """How a call that lacks its tags would begin, each with its properly tagged form."""
        return {}

    def read_untagged_call(self, buffer: TextBuffer, output: PieceCollector, tools: Tools) -> Parsing[None]:
        """Parse a call that began with one of `untagged_starts`, and expect no closing tag."""
        return self.read_call(buffer, output, tools)

    def new_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.short_ids else f"call_{secrets.token_hex(12)}"
