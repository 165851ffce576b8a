"""Turns a request's schema, grammar and tools into compiled grammars, and keeps the latest."""

import hashlib
import json
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest, Tool
from hearthd.runtime import limits
from hearthd.runtime.grammar import gbnf, schemas
from hearthd.runtime.grammar.alphabet import Alphabet
from hearthd.runtime.grammar.compiler import Compiler, Grammar, Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.llama.vocab import Vocab
from hearthd.runtime.output.syntaxes.base import Rules, Syntax, Tools

log = logging.getLogger("hearthd.chat")


@dataclass(frozen=True)
class Constraint:
    grammar: Grammar
    tools: Tools = field(default_factory=dict)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return str(error) if isinstance(error, Unsupported) else "a keyword has a value of the wrong type"


class Constraints:
    def __init__(self, vocab: Vocab, markers: dict[str, int], syntax: Syntax, alphabet: Alphabet) -> None:
        self._compiler = Compiler(vocab, frozenset(markers.values()))
        self._markers = markers
        self._syntax = syntax
        self._alphabet = alphabet
        self._cache: OrderedDict[bytes, Constraint] = OrderedDict()
        self._lock = threading.Lock()

    def answer(self, request: GenerationRequest) -> Grammar | None:
        schema, grammar = request.schema, request.grammar
        if schema is not None and grammar:
            raise HearthError("Send a schema or a grammar, not both.", param="grammar")
        try:
            if schema is not None:
                return self._cached(["schema", schema], lambda: self._schema(schema)).grammar
            if grammar:
                return self._cached(["grammar", grammar], lambda: self._gbnf(grammar)).grammar
        except schemas.FAULTS as error:
            what, param = ("grammar", "grammar") if grammar else ("JSON schema", "response_format")
            raise HearthError(f"The {what} cannot be enforced: {_cause(error)}.", param=param) from None
        return None

    def calls(self, tools: tuple[Tool, ...], parallel: bool) -> Constraint:
        source = ["tools", parallel, [(tool.name, tool.parameters, tool.strict) for tool in tools]]
        try:
            return self._cached(source, lambda: self._tools(tools, parallel))
        except schemas.FAULTS as error:
            message = f"The tools' schemas cannot be enforced together: {_cause(error)}. Send fewer tools."
            raise HearthError(message, param="tools") from None

    def _cached(self, source: object, build: Callable[[], Constraint]) -> Constraint:
        """The key is the whole input, so a hit gives just what compiling would."""
        key = hashlib.sha256(json.dumps(source).encode()).digest()
        with self._lock:
            constraint = self._cache.get(key)
        constraint = constraint or self._on_a_deep_stack(build)
        with self._lock:
            self._cache[key] = constraint
            self._cache.move_to_end(key)
            if len(self._cache) > limits.CACHED_GRAMMARS:
                self._cache.popitem(last=False)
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
        exact = schemas.exact(schema, self._compiler.check)
        return Constraint(self._compiler.compile(f"start: {schemas.lark(exact)}"))

    def _gbnf(self, grammar: str) -> Constraint:
        return Constraint(self._compiler.compile(gbnf.to_lark(grammar, self._markers)))

    def _tools(self, tools: tuple[Tool, ...], parallel: bool) -> Constraint:
        held = {tool.name: self._enforceable(tool) for tool in tools}
        return Constraint(self._compiler.compile(self._lark(held, parallel)), held)

    def _lark(self, tools: Tools, parallel: bool) -> str:
        rules = Rules(self._alphabet)
        call = rules.rule(" | ".join(self._syntax.call(rules, name, tools[name]) for name in tools))
        return rules.source(self._syntax.calls(rules, call, parallel))

    def _enforceable(self, tool: Tool) -> Schema:
        """As much of the tool's schema as can be enforced. Agents send large, irregular ones."""
        try:
            return self._checked(tool.name, tool.parameters)
        except schemas.FAULTS as error:
            if tool.strict:
                raise HearthError(
                    f"The schema of the strict tool {tool.name} cannot be enforced: {_cause(error)}. "
                    "Simplify it, or send the tool without strict.",
                    param="tools",
                ) from None
        log.warning("The schema of the tool %r cannot be enforced in full, so it is loosened.", tool.name)
        for schema in schemas.looser(tool.parameters):
            try:
                return self._checked(tool.name, schema)
            except schemas.FAULTS:
                continue
        return {"type": "object"}

    def _checked(self, name: str, parameters: Schema) -> Schema:
        schema = schemas.exact(schemas.arguments(parameters), self._compiler.check)
        self._compiler.check(self._lark({name: schema}, parallel=False))
        return schema
