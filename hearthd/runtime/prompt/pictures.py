"""Tokenizes a prompt's text, with each picture's cells in its place."""

import re
from collections.abc import Callable, Sequence

from hearthd.runtime.picture_reader import FIRST_PLACEHOLDER, PLACEHOLDERS
from hearthd.runtime.prompt.escaping import Encoded

_PICTURE = re.compile(f"({PLACEHOLDERS})")

PictureCells = Sequence[list[int]]  # Each picture's cells, with the tokens that go around its tiles.


def places_in(text: str) -> set[str]:
    return set(_PICTURE.findall(text))


def encode_with(pictures: PictureCells, text: str, encode: Callable[[str, bool], Encoded]) -> Encoded:
    """`encode` is also told whether its text follows other tokens."""
    tokens: list[int] = []
    pieces = _PICTURE.split(text) if pictures else [text]
    for index, piece in enumerate(pieces):
        is_placeholder = index % 2 == 1
        if is_placeholder:
            encoded = Encoded(pictures[ord(piece) - FIRST_PLACEHOLDER])
        else:
            encoded = encode(piece, bool(tokens))
        tokens += encoded.tokens
        if not encoded.whole:
            return Encoded(tokens, whole=False)
    return Encoded(tokens)
