"""Turns a request's schema, grammar and tools into compiled grammars, and keeps the latest."""

import hashlib
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest, Tool
from hearthd.runtime import limits
from hearthd.runtime.grammar import gbnf, loosening, schemas
from hearthd.runtime.grammar.compiler import Compiler, Grammar, Unsupported
from hearthd.runtime.grammar.marker_characters import MarkerCharacters
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools

if TYPE_CHECKING:  # Few schemas need jsonschema, so it is imported for the first that does.
    from hearthd.runtime.grammar.validation import Validator

log = logging.getLogger("hearthd.chat")

T = TypeVar("T")


@dataclass(frozen=True)
class Constraint:
    grammar: Grammar
    tools: Tools = field(default_factory=dict)
    validators: dict[str, "Validator"] = field(default_factory=dict)  # By tool name, or "" for the answer.


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error) if isinstance(error, Unsupported) else "a keyword has a value of the wrong type"


class Constraints:
    def __init__(
        self, vocab: Vocab, markers: dict[str, int], syntax: Syntax, marker_characters: MarkerCharacters
    ) -> None:
        self._compiler = Compiler(vocab, frozenset(markers.values()))
        self._markers = markers
        self._syntax = syntax
        self._marker_characters = marker_characters
        self._cache = LRUCache[bytes, Constraint](limits.CACHED_GRAMMARS)
        self._lock = threading.Lock()

    def answer(self, request: GenerationRequest, scope: str) -> Constraint | None:
        schema = request.schema
        grammar = request.grammar
        if schema is not None and grammar:
            raise HearthError("Send a schema or a grammar, not both.", param="grammar")
        try:
            if schema is not None:
                return self._cached([scope, "schema", schema], lambda: self._schema(schema))
            if grammar:
                return self._cached([scope, "grammar", grammar], lambda: self._gbnf(grammar))
        except schemas.FAULTS as error:
            what = "grammar" if grammar else "JSON schema"
            param = "grammar" if grammar else "response_format"
            raise HearthError(f"The {what} cannot be enforced: {_cause(error)}.", param=param) from None
        return None

    def calls(self, tools: tuple[Tool, ...], parallel: bool, scope: str) -> Constraint:
        source = [scope, "tools", parallel, [(tool.name, tool.parameters, tool.strict) for tool in tools]]
        try:
            return self._cached(source, lambda: self._tools(tools, parallel))
        except schemas.FAULTS as error:
            message = f"The tools' schemas cannot be enforced together: {_cause(error)}. Send fewer tools."
            raise HearthError(message, param="tools") from None

    def _cached(self, source: object, build: Callable[[], Constraint]) -> Constraint:
        """The key holds the caller's scope, or a quick reply would tell what someone else had sent."""
        key = hashlib.sha256(json.dumps(source).encode()).digest()
        with self._lock:
            constraint = self._cache.get(key)
        constraint = constraint or self._on_a_deep_stack(build)
        with self._lock:
            self._cache[key] = constraint
        return constraint

    def _on_a_deep_stack(self, build: Callable[[], Constraint]) -> Constraint:
        """llguidance compiles by recursion, and overflowing an ordinary stack would end the process."""
        with ThreadPoolExecutor(1, "grammar") as pool:
            with self._lock:
                usual = threading.stack_size(limits.COMPILE_STACK_BYTES)
                try:
                    building = pool.submit(build)
                finally:
                    threading.stack_size(usual)
            return building.result()

    def _schema(self, schema: Schema) -> Constraint:
        def compiled(candidate: Schema) -> Grammar:
            exact = schemas.exact(candidate, self._compiler.check)
            return self._compiler.compile(f"start: {schemas.lark(exact)}")

        grammar, validator = self._most_of(_as_meant(schema), compiled, validated=True)
        return Constraint(grammar, validators={"": validator} if validator else {})

    def _gbnf(self, grammar: str) -> Constraint:
        return Constraint(self._compiler.compile(gbnf.to_lark(grammar, self._markers)))

    def _tools(self, tools: tuple[Tool, ...], parallel: bool) -> Constraint:
        enforced = {}
        validators = {}
        for tool in tools:
            enforced[tool.name], validator = self._enforceable(tool)
            if validator:
                validators[tool.name] = validator
        return Constraint(self._compiler.compile(self._lark(enforced, parallel)), enforced, validators)

    def _lark(self, tools: Tools, parallel: bool) -> str:
        rules = Rules(self._marker_characters)
        call = rules.rule(" | ".join(self._syntax.call(rules, name, tools[name]) for name in tools))
        return rules.source(self._syntax.calls(rules, call, parallel))

    def _most_of(
        self, schema: Schema, attempt: Callable[[Schema], T], *, validated: bool
    ) -> tuple[T, "Validator | None"]:
        """The result of `attempt` on the strictest form of the schema that it accepts.

        If that form is loosened and `validated` is set, also a validator for the whole schema.
        """
        try:
            return attempt(schema), None
        except schemas.FAULTS as error:
            if "Unsatisfiable" in str(error):
                raise
            first_error = error
        for loose in loosening.looser(schema, self._compiler.check):
            try:
                result = attempt(loose)
            except schemas.FAULTS:
                continue
            if not validated:
                return result, None
            from hearthd.runtime.grammar.validation import Validator

            return result, Validator(schema, loose)
        raise first_error

    def _enforceable(self, tool: Tool) -> tuple[Schema, "Validator | None"]:
        """As much of the tool's schema as can be enforced. Agents send large, irregular ones."""
        attempt = partial(self._checked, tool.name)
        try:
            schema = schemas.arguments(_as_meant(tool.parameters))
            if tool.strict:
                return self._most_of(schema, attempt, validated=True)
            with suppress(*schemas.FAULTS):
                return attempt(schema), None
            log.warning("The schema of the tool %r cannot be enforced in full, so it is loosened.", tool.name)
            return attempt(next(loosening.looser(schema, self._compiler.check))), None
        except schemas.FAULTS as error:
            if tool.strict:
                raise HearthError(
                    f"The schema of the strict tool {tool.name} cannot be enforced: {_cause(error)}. "
                    "Simplify it, or send the tool without strict.",
                    param="tools",
                ) from None
        with suppress(*schemas.FAULTS):
            return attempt(self._by_parameter(tool)), None
        return {"type": "object"}, None

    def _by_parameter(self, tool: Tool) -> Schema:
        """Each parameter is loosened by itself, so that a faulty parameter does not loosen the others."""
        schema = schemas.arguments(schemas.as_meant(tool.parameters))
        listed = schema["properties"]
        required = schema.get("required")

        def attempt(alone: Schema) -> Any:
            self._checked(tool.name, alone)
            return alone["properties"]["value"]

        properties: Schema = {}
        for name, value in listed.items():
            properties[name] = {}
            with suppress(*schemas.FAULTS):
                alone = _as_meant({"type": "object", "properties": {"value": schemas.inlined(value, schema)}})
                properties[name] = self._most_of(alone, attempt, validated=False)[0]
        needed = [name for name in listed if isinstance(required, list) and name in required]
        return {"type": "object", "properties": properties, "required": needed}

    def _checked(self, name: str, parameters: Schema) -> Schema:
        schema = schemas.exact(parameters, self._compiler.check)
        self._compiler.check(self._lark({name: schema}, parallel=False))
        return schema


def _as_meant(schema: Schema) -> Schema:
    schemas.check_size(schema)
    meant = schemas.as_meant(schema)
    schemas.check_size(meant)  # as_meant may have repaired references that led nowhere.
    return meant
