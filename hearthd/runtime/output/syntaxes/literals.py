"""Writes the grammar for arguments that look like JSON, but spell their strings and keys another way."""

import json
from abc import ABC, abstractmethod
from typing import Any

from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.schemas import Schema
from hearthd.runtime.output.syntaxes import values
from hearthd.runtime.output.syntaxes.base import Rules


class LiteralGrammar(ABC):
    """The grammar of one tool's values."""

    comma: str

    def __init__(self, rules: Rules, root: Schema) -> None:
        self.rules = rules
        self._root = root
        self._written: dict[str, str] = {}  # Rule names by schema. These also let a schema refer to itself.

    @abstractmethod
    def string(self, branches: list[Schema]) -> str: ...

    @abstractmethod
    def object(self, schema: Schema) -> str: ...

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._written:
            self._written[key] = self.rules.rule()
            self.rules.define(self._written[key], self._alternatives(values.branches(schema, self._root)))
        return self._written[key]

    def _alternatives(self, branches: list[Schema]) -> str:
        def of(*kinds: str) -> list[Schema]:
            return [branch for branch in branches if branch["type"] in kinds]

        options = [self.rules.text(word) for branch in branches for word in values.words(branch)]
        options += [*map(self._array, of("array")), *map(self.object, of("object"))]
        if numbers := of("integer", "number"):
            options.append(self.rules.json({"anyOf": numbers}))
        if strings := of("string"):
            options.append(self.string(strings))
        if not options:
            raise Unsupported("no value fits one of its parts")
        return " | ".join(options)

    def _array(self, schema: Schema) -> str:
        values.refuse(schema, {"prefixItems"})
        if "const" in schema:
            items = [self.value({"const": item}) for item in schema["const"]]
            return '"[" ' + f" {self.comma} ".join(items) + ' "]"'
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self.value(schema.get("items", True))
        count = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f"({self.comma} {item}){{{count}}}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'
