"""Tokenizes a prompt's text, with each picture's cells in its place."""

import re
from collections.abc import Callable, Sequence

from hearthd.runtime.attachments.reader import FIRST_PLACE, PLACES
from hearthd.runtime.prompt.escaping import Encoded

_PLACE = re.compile(f"({PLACES})")

PictureCells = Sequence[list[int]]  # Each picture's, with the tokens that go around its tiles.


def places_in(text: str) -> set[str]:
    return set(_PLACE.findall(text))


def encode_with(pictures: PictureCells, text: str, encode: Callable[[str, bool], Encoded]) -> Encoded:
    """`encode` is also told whether its text follows other tokens."""
    tokens: list[int] = []
    for number, piece in enumerate(_PLACE.split(text) if pictures else [text]):
        encoded = Encoded(pictures[ord(piece) - FIRST_PLACE]) if number % 2 else encode(piece, bool(tokens))
        tokens += encoded.tokens
        if not encoded.whole:
            return Encoded(tokens, whole=False)
    return Encoded(tokens)
