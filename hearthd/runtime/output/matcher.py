"""Looks for any of several strings in text that arrives a little at a time."""

from bisect import bisect_left
from collections.abc import Iterable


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
