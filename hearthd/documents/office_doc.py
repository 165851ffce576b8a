"""What an old .doc file shows beside its running text, and its raised digits. The layout is [MS-DOC]'s."""

import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from hearthd.documents.common import LOWERED, RAISED, SCRIPT, Extras
from hearthd.documents.office_binary import Streams

# Offsets in the header of the main stream.
_FLAGS = 0x0A
_STORY_LENGTHS = 0x4C
_FORMATTING_PAGES = 0xFA
_PIECE_TABLE = 0x1A2
# The stories, in their order. anydoc gives those that have no label here.
_STORIES = ("", "", "Header or footer", "", "Comment", "", "Text box", "Text box")
_FIELD_CODE = re.compile("\x13[^\x13\x14\x15]*[\x14\x15]")
_PAGE_BYTES = 512
_SCRIPT_PROPERTY = 0x2A48
_SCRIPTS = {1: RAISED, 2: LOWERED}
_OPERAND_BYTES = (1, 1, 2, 4, 2, 2, 0, 3)  # By a property's top three bits. With 0, a byte gives the size.


@dataclass(frozen=True)
class _Piece:
    start: int  # In bytes of the main stream.
    end: int
    encoding: str


def complete(body: str, streams: Streams, extras: Extras, convert: Callable[[bytes], str]) -> str:
    """Gathers the other stories, and returns the body with its raised and lowered digits spelt."""
    main = streams.read("WordDocument")
    table = streams.read("1Table" if main[_FLAGS + 1] & 2 else "0Table")
    try:
        pieces = list(_pieces(main, table))
        scripts = list(_scripts(main, table, pieces)) if pieces else []
    except (struct.error, IndexError):
        extras.unread["damaged part"] += 1
        return body
    _gather_stories(main, pieces, extras)
    if not scripts:
        return body
    # A piece with one byte to a character cannot hold "⁴", so a letter that the body lacks stands in.
    unused = [letter for letter in map(chr, range(0xC0, 0x100)) if letter not in body]
    stand_ins = dict(zip({letter for _, text in scripts for letter in text}, unused, strict=False))
    marked = bytearray(main)
    for run, text in scripts:
        marked[run.start : run.end] = "".join(stand_ins.get(each, "?") for each in text).encode(run.encoding)
    spelt = convert(streams.file_with("WordDocument", bytes(marked)))
    spelt = spelt.translate({ord(stand_in): letter for letter, stand_in in stand_ins.items()})
    if set(spelt) - set(body) - set(stand_ins):  # The stand-ins were read in another code page.
        extras.unread["raised or lowered number"] += len(scripts)
        return body
    return spelt


def _gather_stories(main: bytes, pieces: list[_Piece], extras: Extras) -> None:
    text = "".join(main[piece.start : piece.end].decode(piece.encoding, "replace") for piece in pieces)
    units = text.encode("utf-16-le")  # Lengths count an emoji as two.
    start = 0
    for label, length in zip(_STORIES, struct.unpack_from("<8I", main, _STORY_LENGTHS), strict=True):
        story = units[2 * start : 2 * (start + length)].decode("utf-16-le", "replace")
        start += length
        for paragraph in _FIELD_CODE.sub("", story).split("\r") if label else ():
            plain = re.sub("[\0-\x1f]", " ", paragraph.replace("\x1e", "-"))
            if label == "Header or footer":
                extras.add_margin(label, plain)
            else:
                extras.add(label, plain)
    extras.unread["form field"] += len(re.findall("\x13 *FORM(CHECKBOX|DROPDOWN)", text))


def _pieces(main: bytes, table: bytes) -> Iterator[_Piece]:
    position, size = struct.unpack_from("<2I", main, _PIECE_TABLE)
    if not size:
        return
    while table[position] == 1:  # Lists of properties come first.
        position += 3 + struct.unpack_from("<H", table, position + 1)[0]
    count = struct.unpack_from("<I", table, position + 1)[0] // 12
    bounds = struct.unpack_from(f"<{count + 1}I", table, position + 5)
    descriptors = position + 5 + 4 * len(bounds)
    is_narrow = 1 << 30
    for index, (first, last) in enumerate(pairwise(bounds)):
        [offset] = struct.unpack_from("<I", table, descriptors + 8 * index + 2)
        if offset & is_narrow:
            start = (offset - is_narrow) // 2
            yield _Piece(start, start + last - first, "cp1252")
        else:
            yield _Piece(offset, offset + 2 * (last - first), "utf-16-le")


def _scripts(main: bytes, table: bytes, pieces: list[_Piece]) -> Iterator[tuple[_Piece, str]]:
    """Each run of raised or lowered digits, and its spelling."""
    for start, end, properties in _runs(main, table):
        spelling = _SCRIPTS.get(_script_of(properties))
        if spelling is None:
            continue
        for piece in pieces:
            if piece.start <= start and end <= piece.end:
                text = main[start:end].decode(piece.encoding, "replace")
                if re.fullmatch(f"(?a)({SCRIPT}) ?", text):
                    yield _Piece(start, end, piece.encoding), text.translate(spelling)


def _runs(main: bytes, table: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each run that has properties of its own."""
    position, size = struct.unpack_from("<2I", main, _FORMATTING_PAGES)
    pages = size // 8
    for number in struct.unpack_from(f"<{pages}I", table, position + 4 * (pages + 1)):
        page = main[number * _PAGE_BYTES : (number + 1) * _PAGE_BYTES]
        bounds = struct.unpack_from(f"<{page[-1] + 1}I", page)
        for index, (start, end) in enumerate(pairwise(bounds)):
            offset = 2 * page[4 * len(bounds) + index]
            if offset:
                yield start, end, page[offset + 1 : offset + 1 + page[offset]]


def _script_of(properties: bytes) -> int:
    position = 0
    while position + 2 < len(properties):
        [code] = struct.unpack_from("<H", properties, position)
        operand = properties[position + 2]
        if code == _SCRIPT_PROPERTY:
            return operand
        position += 2 + (_OPERAND_BYTES[code >> 13] or 1 + operand)
    return 0
