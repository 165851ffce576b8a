"""Parses GBNF, the grammar notation of llama.cpp."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from hearthd.runtime import limits
from hearthd.runtime.grammar.compiler import Unsupported


@dataclass(frozen=True)
class Chars:
    ranges: tuple[tuple[int, int], ...]
    negated: bool = False

    def has(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges) != self.negated


@dataclass(frozen=True)
class TokenLiteral:
    token: int
    negated: bool


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Alternatives:
    items: tuple["Node", ...]


Node = Chars | TokenLiteral | Reference | Repeat | Series | Alternatives

_ANY = Chars(((0, 0x10FFFF),))
_NAME = r"[A-Za-z0-9_-]+"
_CHAR = r"\\x([0-9a-fA-F]{2})|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\([\\\"\[\]nrt-])|([^\\])"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MOST_STACKED_REPEATS = 2


def parse(source: str, markers: Mapping[str, int]) -> dict[str, Node]:
    if len(source) > limits.GRAMMAR_CHARACTERS:
        raise Unsupported(f"it is longer than {limits.GRAMMAR_CHARACTERS} characters")
    return _Parser(source, markers).rules()


class _Parser:
    def __init__(self, source: str, markers: Mapping[str, int]) -> None:
        self._source = source.removeprefix("\ufeff")
        self._markers = markers
        self._at = 0
        self._repeats = 0
        self._used: dict[str, int] = {}  # The depth of the deepest use of each rule.

    def rules(self) -> dict[str, Node]:
        rules = {}
        self._space(newlines=True)
        while self._at < len(self._source):
            name = self._take(_NAME) or self._fail("a rule's name")
            self._space(newlines=False)
            self._expect("::=")
            rules[name[0]] = self._choice(0)
            if not self._take(r"[\r\n]|\Z"):
                self._fail("the end of the line")
            self._space(newlines=True)
        if missing := self._used.keys() - rules.keys():
            raise Unsupported(f"the rule {min(missing)} is used but not defined")
        if sum(self._used.values()) > limits.REFERENCE_DEPTH:
            raise Unsupported("it has too many rules, or uses them from too deep")
        if self._repeats > limits.GRAMMAR_REPEATS:
            raise Unsupported(f"it has more than {limits.GRAMMAR_REPEATS} repetitions")
        return rules

    def _choice(self, depth: int) -> Node:
        if depth > limits.GRAMMAR_DEPTH:
            raise Unsupported(f"its brackets are nested more than {limits.GRAMMAR_DEPTH} deep")
        options: list[Node] = []
        while not options or self._take(r"\|"):
            self._space(newlines=True)
            options.append(self._series(depth))
        return options[0] if len(options) == 1 else Alternatives(tuple(options))

    def _series(self, depth: int) -> Node:
        items: list[Node] = []
        while item := self._item(depth):
            self._space(newlines=depth > 0)
            repeats = 0
            while bounds := self._bounds():
                item = Repeat(item, *bounds)
                self._repeats += 1
                repeats += 1
                if repeats > _MOST_STACKED_REPEATS:
                    self._fail("something to repeat")
                self._space(newlines=depth > 0)
            items += item.items if isinstance(item, Series) else [item]
        return Series(tuple(items))

    def _item(self, depth: int) -> Node | None:
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._char())
            return Series(tuple(Chars(((code, code),)) for code in codes))
        if opener := self._take(r"\[\^?"):
            return self._class(negated=opener[0] == "[^")
        if self._take(r"\("):
            group = self._choice(depth + 1)
            self._expect(")")
            return group
        if token := self._take(r"(!?)(<\[([0-9]{1,9})\]>|<[^>]*>)"):
            negation, text, number = token.groups()
            if not number and text not in self._markers:
                raise Unsupported(f"{text[:40]} is not a special token of this model")
            return TokenLiteral(int(number or self._markers[text]), negated=bool(negation))
        if name := self._take(_NAME):
            self._used[name[0]] = max(self._used.get(name[0], 0), depth + 1)
            return Reference(name[0])
        return _ANY if self._take(r"\.") else None

    def _class(self, *, negated: bool) -> Node:
        ranges = []
        while not self._take(r"\]"):
            low = self._char()
            high = self._char() if self._take(r"-(?!\])") else low
            ranges.append((low, high))
        if ranges:
            return Chars(tuple(ranges), negated)
        return _ANY if negated else Series(())

    def _char(self) -> int:
        char = self._take(_CHAR) or self._fail("a character, a known escape or a closing mark")
        if digits := char[1] or char[2] or char[3]:
            return int(digits, 16)
        escaped = char[4]
        plain = char[5]
        return ord(plain or _ESCAPES.get(escaped, escaped))

    def _bounds(self) -> tuple[int, int | None] | None:
        if sign := self._take(r"[*+?]"):
            return _SIGNS[sign[0]]
        braces = self._take(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*(?:([0-9]{1,9})\s*)?)?\}")
        if not braces:
            return None
        least_digits, comma, most_digits = braces.groups()
        least = int(least_digits)
        highest = int(most_digits) if most_digits else least
        most = None if comma and not most_digits else highest
        if not least <= highest <= limits.GRAMMAR_COUNT:
            raise Unsupported(f"the counts in {braces[0]} must rise, to {limits.GRAMMAR_COUNT} at most")
        return least, most

    def _space(self, *, newlines: bool) -> None:
        self._take(r"(?:[ \t\r\n]|#[^\r\n]*)*" if newlines else r"(?:[ \t]|#[^\r\n]*)*")

    def _take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern).match(self._source, self._at)
        if match:
            self._at = match.end()
        return match

    def _expect(self, text: str) -> None:
        if not self._take(re.escape(text)):
            self._fail(text)

    def _fail(self, expected: str) -> NoReturn:
        line = self._source.count("\n", 0, self._at) + 1
        found = self._source[self._at : self._at + 20]
        raise Unsupported(f"line {line} has {repr(found) if found else 'nothing'} where {expected} should be")
