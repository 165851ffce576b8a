"""Cuts a document into passages, and a text into the terms that a search matches."""

import re
from collections.abc import Iterator

from hearthd.protocol.attachments import Document, Source
from hearthd.store.search import UNSPACED, words_of

PASSAGE_BYTES = 1000  # About 250 tokens in any script, which every embedding model takes.
_SHORT_BYTES = 300  # A paragraph that is shorter goes with its neighbour.
# Where to cut, the best first: at a paragraph, a sentence, a line, a word, or anywhere.
_BREAKS = (r"\n\s*\n", r"[.!?][)\"”]?\s+(?=[^a-z\d])|[。！？]|\|\s*\n", r"\n", r"\s+", r"(?s).{1,200}")
_TABLE_HEAD = re.compile(r"(?m)(?<!\|\n)^\|.{1,300}\|\n")


def passages_of(document: Document) -> Iterator[Source]:
    """None spans two pages. One that begins inside a table gets the table's first row."""
    for page in document.pages:
        head = ""
        for piece in _cut(page.text, _BREAKS):
            text = (head if piece.startswith("|") and not piece.startswith(head) else "") + piece
            head = ["", *_TABLE_HEAD.findall(text)][-1] if piece.endswith("|\n") else ""
            if any(character.isalnum() for character in piece):
                yield Source(text.strip(), "", page.number, page.heading)


def terms_of(text: str) -> list[str]:
    """A script without spaces is matched by its pairs of characters."""
    return [
        term
        for word in words_of(text)
        for term in (
            [word[at : at + 2] for at in range(max(1, len(word) - 1))] if UNSPACED.match(word) else [word]
        )
    ]


def _cut(text: str, breaks: tuple[str, ...]) -> list[str]:
    """Joined, the pieces are the text again. A long part is cut into pieces of about the same size."""
    if (size := len(text.encode())) <= PASSAGE_BYTES:
        return [text]
    ends = [each.end() for each in re.finditer(breaks[0], text)]
    parts = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    enough = _SHORT_BYTES if breaks is _BREAKS else size / -(-size // PASSAGE_BYTES)
    pieces, last = [""], 0
    for piece in (piece for part in parts for piece in _cut(part, breaks[1:])):
        length = len(piece.encode())
        # A heading stays with what follows it, even if the two are a little long.
        fits = last + length <= PASSAGE_BYTES or last < 100
        if (
            fits
            and (last < enough or length < _SHORT_BYTES / 2)
            and not (last >= enough and piece[:1] == "#")
        ):
            pieces[-1], last = pieces[-1] + piece, last + length
        else:
            pieces.append(piece)
            last = length
    return pieces
