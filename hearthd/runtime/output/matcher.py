"""Looks for any of several strings in text that arrives a little at a time."""

from bisect import bisect_left
from collections.abc import Iterable


class StringMatcher:
    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(set(strings) - {""})
        self._initials = frozenset(string[0] for string in self.strings)
        self._longest = max(map(len, self.strings), default=0)

    def find(self, text: str, start: int = 0) -> tuple[int, str | None]:
        """Where the first string is, and which. Failing that, where one may be starting, and None."""
        if self._initials.isdisjoint(text):
            return len(text), None
        found = [(at, string) for string in self.strings if (at := text.find(string, start)) >= 0]
        if found:
            return min(found)
        for at in range(max(start, len(text) - self._longest), len(text)):
            if text[at] in self._initials and self._begins_one(text[at:]):
                return at, None
        return len(text), None

    def _begins_one(self, text: str) -> bool:
        index = bisect_left(self.strings, text)
        return index < len(self.strings) and self.strings[index].startswith(text)
