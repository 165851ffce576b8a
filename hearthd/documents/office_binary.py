"""The streams of old Office files, and what .xls and .ppt files show beside their cells and slides."""

import io
import struct
from collections.abc import Iterator
from itertools import pairwise

import olefile

from hearthd.documents.common import Extras, header_text

# Record types, from [MS-XLS].
_MARGINS = {0x0014: "Header", 0x0015: "Footer"}
_BIFF8 = b"\0\6"
_OBJECT = 0x005D
_TEXT_OBJECT = 0x01B6
_CONTINUE = 0x003C
_SERIES_TEXT = 0x100D
_OBJECT_NOUNS = {5: "chart", 8: "picture", 12: "option button"}
_TICK_BOX = 11  # anydoc gives it, with its label.
# Record types, from [MS-PPT].
_STRING = 0x0FBA
_STRING_LABELS = {
    (0x2EE0, 1): "Comment",
    (0x0FD9, 0): "Date on slides",
    (0x0FD9, 1): "Header",
    (0x0FD9, 2): "Footer",
}
_UNREAD_RECORDS = {0x1011: "embedded file", 0x1004: "recording"}


class Streams:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._container = olefile.OleFileIO(io.BytesIO(data))

    def read(self, name: str) -> bytes:
        """Empty if there is none of that name."""
        return bytes(self._container.openstream(name).read()) if self._container.exists(name) else b""

    def file_with(self, name: str, content: bytes) -> bytes:
        """A copy of the file in which that stream has other content of the same size."""
        copy = io.BytesIO(self._data)
        olefile.OleFileIO(copy, write_mode=True).write_stream(name, content)
        return copy.getvalue()


def gather(streams: Streams, extras: Extras) -> None:
    workbook = streams.read("Workbook")
    if workbook[4:6] == _BIFF8:
        _gather_workbook(workbook, extras)
    _gather_slides(memoryview(streams.read("PowerPoint Document")), 0, extras)


def _gather_workbook(stream: bytes, extras: Extras) -> None:
    object_type = 0
    for (kind, content), (next_kind, following) in pairwise(_workbook_records(stream)):
        if kind in _MARGINS and content:
            extras.add_margin(_MARGINS[kind], header_text(_workbook_text(content[2:])))
        elif kind == _OBJECT:
            object_type = int.from_bytes(content[4:6], "little")
            if object_type in _OBJECT_NOUNS:
                extras.unread[_OBJECT_NOUNS[object_type]] += 1
        elif kind == _TEXT_OBJECT and next_kind == _CONTINUE and object_type != _TICK_BOX:
            extras.add("Note or text box", _workbook_text(following))
        elif kind == _SERIES_TEXT:
            extras.add("Chart", _workbook_text(content[3:]))


def _workbook_records(stream: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position + 4 <= len(stream):
        kind, size = struct.unpack_from("<HH", stream, position)
        position += 4 + size
        yield kind, stream[position - size : position]


def _workbook_text(string: bytes) -> str:
    """Its first byte says whether each character has two bytes."""
    is_wide = string[:1] == b"\1"
    return string[1:].decode("utf-16-le" if is_wide else "latin-1", "replace")


def _gather_slides(records: memoryview, parent: int, extras: Extras) -> None:
    binary_tag = 0x138B  # It holds records, though it is not marked as a container.
    position = 0
    while position + 8 <= len(records):
        options, kind, size = struct.unpack_from("<HHI", records, position)
        position += 8 + size
        content = records[position - size : position]
        label = _STRING_LABELS.get((parent, options >> 4))
        if options & 0xF == 0xF or kind == binary_tag:
            _gather_slides(content, kind, extras)
        elif kind == _STRING and label:
            extras.add(label, bytes(content).decode("utf-16-le", "replace"))
        elif kind in _UNREAD_RECORDS:
            extras.unread[_UNREAD_RECORDS[kind]] += 1
