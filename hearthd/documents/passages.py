"""Cuts a document into passages."""

import math
import re
from collections.abc import Iterator

from hearthd.protocol.attachments import Document, Source

PASSAGE_BYTES = 1000  # About 250 tokens in any script, which every embedding model takes.
_SHORT_BYTES = 300  # A paragraph that is shorter goes with its neighbour.
_HEADING_BYTES = 100  # A piece that is shorter may be a heading.
# Where to cut, the best first: at a paragraph, a sentence, a line, a word, or anywhere.
_BREAKS = (r"\n\s*\n", r"[.!?][)\"”]?\s+(?=[^a-z\d])|[。！？]|\|\s*\n", r"\n", r"\s+", r"(?s).{1,200}")
_TABLE_HEAD = re.compile(r"(?m)(?<!\|\n)^\|.{1,300}\|\n")


def passages_of(document: Document) -> Iterator[Source]:
    """No passage spans two pages. A passage that begins inside a table gets the table's first row."""
    for page in document.pages:
        head = ""
        for piece in _cut(page.text, _BREAKS):
            text = piece
            if piece.startswith("|") and not piece.startswith(head):
                text = head + piece
            heads = _TABLE_HEAD.findall(text) if piece.endswith("|\n") else []
            head = heads[-1] if heads else ""
            if any(character.isalnum() for character in piece):
                yield Source(text.strip(), "", page.number, page.heading)


def _cut(text: str, breaks: tuple[str, ...]) -> list[str]:
    """Joined, the pieces are the text again. A long part is cut into pieces of about the same size."""
    size = len(text.encode())
    if size <= PASSAGE_BYTES:
        return [text]
    ends = [match.end() for match in re.finditer(breaks[0], text)]
    parts = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    fewest_pieces = math.ceil(size / PASSAGE_BYTES)
    enough = _SHORT_BYTES if breaks is _BREAKS else size / fewest_pieces
    pieces = [""]
    last_size = 0
    for part in parts:
        for piece in _cut(part, breaks[1:]):
            piece_size = len(piece.encode())
            # A heading stays with what follows it, even if the two are a little long.
            fits = last_size + piece_size <= PASSAGE_BYTES or last_size < _HEADING_BYTES
            is_scrap = piece_size < _SHORT_BYTES / 2 and not piece.startswith("#")
            if fits and (last_size < enough or is_scrap):
                pieces[-1] += piece
                last_size += piece_size
            else:
                pieces.append(piece)
                last_size = piece_size
    return pieces
