"""Syntaxes that put fixed phrases around a call's name and arguments. Most families' are of this kind.

A phrase is literal text, with two exceptions. `$ID` stands for an id of the model's choosing, which is read
and dropped. A white space character that is followed by `?` may be left out.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

from hearthd.protocol.requests import ToolCall
from hearthd.runtime.output.syntaxes.base import Rules, Syntax
from hearthd.runtime.output.text_buffer import Parsing, TextBuffer

_ID = "$ID"
_PLACEHOLDER = re.compile(r"(\$ID|\s\?)")
_ID_PATTERN = "[A-Za-z0-9_-]{1,40}"
_GAP = r"/[ \n]{1,6}/?"  # Models vary in the white space that they put between calls.


@dataclass(frozen=True, kw_only=True)
class Frame:
    """The phrases, in the order that they are written."""

    opening: str = ""  # Before a turn's first call.
    before_name: str
    after_name: str
    after_arguments: str
    separator: str | None = ""  # None where a turn holds only one call.
    closing: str = ""  # After a turn's last call.


def literals(phrase: str) -> list[str]:
    """The parts that are always written."""
    return [part for part in _PLACEHOLDER.split(phrase)[::2] if part]


def written(phrase: str) -> str:
    return _PLACEHOLDER.sub(lambda match: "0" if match[0] == _ID else match[0][0], phrase)


def as_regex(phrase: str) -> str:
    def translated(part: str) -> str:
        if part == _ID:
            return _ID_PATTERN
        return r"\s*" if _PLACEHOLDER.fullmatch(part) else re.escape(part)

    return "".join(map(translated, _PLACEHOLDER.split(phrase)))


def as_grammar(rules: Rules, phrase: str) -> str:
    def translated(part: str) -> str:
        if part == _ID:
            return f"/{_ID_PATTERN}/"
        return rules.text(part[0]) + "?" if _PLACEHOLDER.fullmatch(part) else rules.phrase(part)

    return " ".join(map(translated, _PLACEHOLDER.split(phrase)))


def split_plain_start(rules: Rules, phrase: str) -> tuple[str, str]:
    """The ordinary text with which a phrase begins, and the grammar for the rest of it.

    llguidance's lexer never backs up, so a name or a value shares one terminal with the text that ends it.
    """
    first_literal = _PLACEHOLDER.split(phrase)[0]
    plain = rules.marker_characters.before_first_token(first_literal)
    return plain, as_grammar(rules, phrase.removeprefix(plain))


def followed_by(rules: Rules, text: str, phrase: str) -> str:
    """The grammar for a user's text, such as a name, and then a phrase."""
    plain, rest = split_plain_start(rules, phrase)
    return f"{rules.text(text + plain)} {rest}"


def skip(buffer: TextBuffer, phrase: str) -> Parsing[None]:
    """Drop all text up to the end of the phrase."""
    for literal in literals(phrase):
        yield from buffer.until(literal)


def _first_tag(phrase: str) -> str:
    tag, bracket, _ = literals(phrase)[0].partition(">")
    return tag + bracket


class Framed(Syntax):
    """hearthd can write these calls too, so it can make up for a template that leaves them out.

    `hint` is a regular expression that recognises the source of such a template.
    """

    def __init__(self, name: str, frame: Frame, *, hint: str | None = None) -> None:
        self.name = name
        self.frame = frame
        self.hint = hint
        self.markers = tuple(filter(None, astuple(frame)))
        self.triggers = (_first_tag(frame.opening or frame.before_name),)
        if frame.separator is not None:
            self.next_call = frame.separator.strip() or _first_tag(frame.before_name)
        name_part = f"{as_regex(frame.before_name)}probe{as_regex(frame.after_name)}"
        self.signature = rf"{as_regex(frame.opening)}\s*{name_part}\s*{self.probe_arguments()}"

    def probe_arguments(self) -> str:
        """A regular expression for `key="value"`."""
        return re.escape(self.write_arguments({"key": "value"}))

    @abstractmethod
    def write_arguments(self, arguments: dict[str, Any]) -> str: ...

    def write(self, calls: Sequence[ToolCall]) -> str:
        """A turn's calls, as the model would write them."""
        frame = self.frame
        texts = [
            written(frame.before_name)
            + call.name
            + written(frame.after_name)
            + self.write_arguments(call.arguments)
            + written(frame.after_arguments)
            for call in calls
        ]
        return written(frame.opening) + (frame.separator or "").join(texts) + written(frame.closing)

    def calls(self, rules: Rules, call: str, parallel: bool) -> str:
        frame = self.frame
        before = as_grammar(rules, frame.before_name)
        after = as_grammar(rules, frame.after_arguments)
        framed_call = rules.rule(f"{before} {call} {after}")
        parts = [as_grammar(rules, frame.opening), framed_call]
        if parallel and frame.separator is not None:
            parts.append(f"({rules.phrase(frame.separator.strip())} {_GAP} {framed_call})*")
        if frame.closing:
            parts += [_GAP, as_grammar(rules, frame.closing.lstrip())]
        return " ".join(parts)
