"""The text of an answer that has not been parsed yet.

Parsers are generators that yield when they need more text, so they read like parsers of a whole string.
"""

from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from hearthd.runtime.grammar.marker_characters import MarkerCharacters

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], None]


def discard(text: str) -> None:
    """The sink for a syntax's own punctuation."""


def _without_spaces(text: str) -> str:
    return "".join(text.split())


class StringMatcher:
    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(set(strings) - {""})
        self._initials = frozenset(string[0] for string in self.strings)
        self._longest = max(map(len, self.strings), default=0)

    def find(self, text: str, start: int = 0) -> tuple[int, str | None]:
        """The first match's position and string. Failing that, where a match may be starting, and None."""
        if self._initials.isdisjoint(text):
            return len(text), None
        matches = []
        for string in self.strings:
            position = text.find(string, start)
            if position >= 0:
                matches.append((position, string))
        if matches:
            return min(matches)
        for position in range(max(start, len(text) - self._longest), len(text)):
            if text[position] in self._initials and self._is_prefix(text[position:]):
                return position, None
        return len(text), None

    def _is_prefix(self, text: str) -> bool:
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)


class TextBuffer:
    def __init__(self, marker_characters: MarkerCharacters) -> None:
        self.marker_characters = marker_characters
        self.text = ""
        self.spill: Sink = discard  # Where the unread text belongs if the answer ends now.
        self.partial = False  # Whether the bytes of an unfinished character follow the text.

    def read(self, count: int | None = None) -> str:
        text = self.text[:count]
        self.text = self.text[len(text) :]
        return text

    def unread(self, phrase: str) -> None:
        self.text = self.marker_characters.spell(phrase) + self.text

    def until(self, *phrases: str, sink: Sink = discard) -> Parsing[str]:
        """Pass text to `sink` as it comes, up to one of the phrases. Consumes and returns that phrase."""
        spelt = {self.marker_characters.spell(phrase): phrase for phrase in phrases}
        matcher = StringMatcher(spelt)
        self.spill = sink
        while True:
            position, match = matcher.find(self.text)
            if position:
                sink(self.read(position))
            if match:
                self.read(len(match))
                self.spill = discard
                return spelt[match]
            yield

    def before(self, *phrases: str) -> Parsing[str]:
        """All the text up to one of the phrases, which is consumed."""
        parts: list[str] = []
        yield from self.until(*phrases, sink=parts.append)
        return "".join(parts)

    def accept(self, *phrases: str) -> Parsing[str | None]:
        """Consume and return the phrase that comes next, or return None once it is clear that none does."""
        spelt = {self.marker_characters.spell(phrase): phrase for phrase in phrases}
        while True:
            for text, phrase in spelt.items():
                if self.text.startswith(text):
                    self.read(len(text))
                    return phrase
            if not any(text.startswith(self.text) for text in spelt):
                return None
            yield

    def peek_with_any_spacing(self, *phrases: str) -> Parsing[tuple[str, str] | None]:
        """The phrase that comes next if white space is ignored, and the text after it. Consumes nothing."""
        unspaced = {_without_spaces(phrase): phrase for phrase in phrases}
        while True:
            text = _without_spaces(self.text)
            for letters, phrase in unspaced.items():
                if text.startswith(letters):
                    positions = [position for position, char in enumerate(self.text) if not char.isspace()]
                    end = positions[len(letters) - 1] + 1
                    return phrase, self.text[end:]
            if not any(letters.startswith(text) for letters in unspaced):
                return None
            yield

    def skip(self, characters: str) -> Parsing[None]:
        self.text = self.text.lstrip(characters)
        while not self.text:
            yield
            self.text = self.text.lstrip(characters)

    def json_until(self, end: str, sink: Sink) -> Parsing[None]:
        """Pass on JSON up to a phrase, which is consumed. Inside a string the phrase does not count."""
        while (yield from self.until(end, '"', sink=sink)) != end:
            sink('"')
            sign = ""
            while sign != '"':
                sign = yield from self.until('"', r"\\", r"\"", sink=sink)
                sink(sign)

    def json_object(self, sink: Sink) -> Parsing[None]:
        """Pass on the JSON object that comes next."""
        depth = 0
        quoted = False
        escaped = False
        while True:
            for position, char in enumerate(self.text):
                if quoted:
                    quoted = escaped or char != '"'
                    escaped = not escaped and char == "\\"
                    continue
                quoted = char == '"'
                if char == "{":
                    depth += 1
                elif char == "}":
                    depth -= 1
                if depth == 0:
                    sink(self.read(position + 1))
                    return
            sink(self.read())
            yield
