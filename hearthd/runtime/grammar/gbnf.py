"""Translates llama.cpp's GBNF into llguidance's Lark dialect.

GBNF has no lexer. llguidance's is greedy and never goes back, so its own converter, which makes a lexeme of
every simple rule, changes what grammars accept. Here a lexeme is one character, except where a longer one is
sure to match the same text and is far quicker: a whole grammar without recursion, or a quoted string.
"""

from collections.abc import Mapping

from hearthd.runtime.grammar.compiler import Unsupported
from hearthd.runtime.grammar.gbnf_parser import (
    Alternatives,
    Chars,
    Node,
    Reference,
    Repeat,
    Series,
    TokenLiteral,
    parse,
)

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_QUOTE_MARK = Chars(((_QUOTE, _QUOTE),))

# Where a reader of a JSON string may be.
_PLAIN = "plain"
_ESCAPED = "escaped"
_OUTSIDE = "outside"
States = frozenset[str]


def to_lark(source: str, markers: Mapping[str, int]) -> str:
    rules = parse(source, markers)
    if "root" not in rules:
        raise Unsupported("it has no rule named root")
    writer = _Writer(rules, whole_strings=True)
    lark = writer.grammar()
    return _Writer(rules, whole_strings=False).grammar() if writer.stray_quote else lark


class _Writer:
    def __init__(self, rules: dict[str, Node], *, whole_strings: bool) -> None:
        # Set when another lexeme can match a quote mark. A whole string's lexeme would take that match away.
        self.stray_quote = False
        self._rules = rules
        self._whole_strings = whole_strings
        self._lines: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}
        self._waiting: list[tuple[str, bool]] = []
        self._regular_rules: dict[str, bool] = {}
        self._steps: dict[tuple[str, States], States] = {}

    def grammar(self) -> str:
        root = Reference("root")
        start = self._write(root, self._regular(root))
        while self._waiting:
            name, lexeme = self._waiting.pop()
            self._lines.append(f"{self._names[name, lexeme]}: {self._write(self._rules[name], lexeme)}")
        return "\n".join([f"start: {start}", *self._lines])

    def _write(self, node: Node, lexeme: bool) -> str:
        match node:
            case TokenLiteral(token, negated):
                return f"<[{'^' if negated else ''}{token}]>"
            case Chars(ranges, negated):
                self.stray_quote |= not lexeme and node.has(_QUOTE)
                spans = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                return f"/[{'^' if negated else ''}{spans}]/"
            case Reference(name):
                if (name, lexeme) not in self._names:
                    self._names[name, lexeme] = f"{'T' if lexeme else 'r'}{len(self._names)}"
                    self._waiting.append((name, lexeme))
                return self._names[name, lexeme]
            case Repeat(item, least, most):
                bounds = f"{{{least},{'' if most is None else most}}}"
                return '""' if most == 0 else f"({self._write(item, lexeme)}){bounds}"
            case Alternatives(items):
                return f"({' | '.join(self._write(item, lexeme) for item in items)})"
            case Series(items):
                return self._series(items, lexeme)

    def _series(self, items: tuple[Node, ...], lexeme: bool) -> str:
        parts = []
        index = 0
        while index < len(items):
            end = self._string_end(items, index) if self._whole_strings and not lexeme else None
            if end is None:
                parts.append(self._write(items[index], lexeme))
                index += 1
            else:
                name = f"S{len(self._lines)}"
                parts.append(name)
                self._lines.append(f"{name}: {self._series(items[index:end], True)}")
                index = end
        return " ".join(parts) or '""'

    def _string_end(self, items: tuple[Node, ...], start: int) -> int | None:
        """Where the items from `start` end, if they can only match one whole JSON string."""
        if items[start] != _QUOTE_MARK:
            return None
        states = frozenset({_PLAIN})
        for index in range(start + 1, len(items)):
            if items[index] == _QUOTE_MARK and states == {_PLAIN}:
                return index + 1
            if not self._regular(items[index]):
                break
            states = self._after(items[index], states)
            if _OUTSIDE in states:
                break
        return None

    def _after(self, node: Node, states: States) -> States:
        match node:
            case Chars():
                reached = {_PLAIN} if _ESCAPED in states else set()
                if _PLAIN in states and node.has(_BACKSLASH):
                    reached.add(_ESCAPED)
                if _PLAIN in states and node != Chars(((_BACKSLASH, _BACKSLASH),)):
                    reached.add(_OUTSIDE if node.has(_QUOTE) else _PLAIN)
                return frozenset(reached) | (states & {_OUTSIDE})
            case Reference(name):
                if (name, states) not in self._steps:
                    self._steps[name, states] = self._after(self._rules[name], states)
                return self._steps[name, states]
            case Repeat(item):
                after_item = self._after(item, states)
                while not after_item <= states:
                    states |= after_item
                    after_item = self._after(item, states)
            case Alternatives(items):
                return frozenset().union(*(self._after(item, states) for item in items))
            case Series(items):
                for item in items:
                    states = self._after(item, states)
        return states

    def _regular(self, node: Node) -> bool:
        match node:
            case Reference(name):
                if name not in self._regular_rules:
                    self._regular_rules[name] = False  # A recursive rule reads this, and so is not regular.
                    self._regular_rules[name] = self._regular(self._rules[name])
                return self._regular_rules[name]
            case Repeat(item):
                return self._regular(item)
            case Alternatives(items) | Series(items):
                return all(self._regular(item) for item in items)
        return isinstance(node, Chars)
