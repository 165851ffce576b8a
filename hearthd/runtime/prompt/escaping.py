"""Keeps users' text from becoming control tokens.

Before rendering, an invisible mark goes wherever a marker could begin in a user's string. Afterwards the
marks are removed, and the prompt is tokenized in pieces only if one of them lay inside a marker. So an
ordinary prompt is tokenized whole, and a marker that the template assembles from users' parts is caught too.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from hearthd.runtime import limits
from hearthd.runtime.llama.vocab import CHUNK, Vocab

# A lone surrogate, which no request can hold. `repr` and ASCII-only JSON spell it out.
MARK = "\udbf7"
_SPELT_MARK = r"\udbf7"


def unmarked(text: str) -> str:
    return text.replace(_SPELT_MARK, "").replace(MARK, "")


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    whole: bool = True  # False when counting stopped early, far past the limit.


class ControlTokenEscaper:
    def __init__(self, vocab: Vocab, template: str) -> None:
        """`template` is any text that holds the markers in use. Other added tokens are ordinary words."""
        self._vocab = vocab
        self.markers: dict[str, int] = {}
        for token in sorted(vocab.control_tokens | vocab.added_tokens):
            text = vocab.piece(token).decode(errors="replace")
            in_use = text[:1] in "<[" and (text in template or "|" in text or "｜" in text)
            if len(text) > 1 and (token in vocab.control_tokens or in_use):
                self.markers[text] = token
        # Marking every letter would hide the keys that templates look up, so words are marked whole.
        self._openers = {text if text[0].isalnum() or text[0].isspace() else text[0] for text in self.markers}
        # Some templates write a schema's keys as tags: '<' + key + '>'.
        tag_names = {text[1:-1] for text in self.markers}
        self._names = tag_names | {name.lstrip("/") for name in tag_names}
        self._tails = tuple(text[1:] for text in self.markers)
        self._pattern = re.compile("|".join(map(re.escape, sorted(self.markers, key=len)[::-1])) or "(?!)")

    def mark(self, value: Any) -> Any:
        """A copy of a string or of JSON data that cannot form a marker."""
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if value in self._names or value.startswith(self._tails):
            value = MARK + value
        value = value.replace(_SPELT_MARK, "\\" + MARK + _SPELT_MARK[1:])
        for opener in self._openers:
            value = value.replace(opener, opener[0] + MARK + opener[1:])
        return value

    def encode(self, text: str, limit: int | None = None, *, continued: bool = False) -> Encoded:
        """Tokenize marked text. Counting may stop once it is past `limit`."""
        clean = unmarked(text)
        encoded = self._encode([clean], limit, continued)
        if not encoded.whole or len(clean) == len(text):
            return encoded
        cuts = self._cuts(text, clean)
        if not cuts:
            return encoded
        return self._encode(
            (clean[start:end] for start, end in pairwise([0, *cuts, len(clean)])), limit, continued
        )

    def encode_raw(self, text: str, limit: int | None = None, *, continued: bool = False) -> Encoded:
        """Tokenize text whose control tokens are meant as such."""
        return self._encode([text], limit, continued)

    def _cuts(self, text: str, clean: str) -> list[int]:
        """The places in `clean` where a mark lay inside a marker."""
        marks = list(accumulate(map(len, text.replace(_SPELT_MARK, MARK).split(MARK))))
        cuts: set[int] = set()
        position = 0
        while marker := self._pattern.search(clean, position):
            mark = marks[bisect_right(marks, marker.start())]
            if mark < marker.end():
                cuts.add(mark)
            position = marker.start() + 1  # Markers may overlap.
        return sorted(cuts)

    def _encode(self, parts: Iterable[str], limit: int | None, continued: bool) -> Encoded:
        tokens: list[int] = []
        characters_read = 0
        for part in parts:
            for chunk in self._vocab.chunks(part, special=True, continued=continued or bool(tokens)):
                is_long = (
                    len(tokens) > limits.EXACT_COUNT_TOKENS or characters_read > limits.EXACT_COUNT_CHARACTERS
                )
                if is_long and limit is not None and len(tokens) >= limit:
                    return Encoded(tokens, whole=False)
                tokens += chunk
                characters_read += min(len(part), CHUNK)
        return Encoded(tokens)
