"""The parts of a zipped office file, to read and to rewrite."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lxml import etree

from hearthd import limits
from hearthd.documents.common import LOCKED, SWELLS, Extras
from hearthd.documents.office_scripts import with_scripts_spelt
from hearthd.errors import HearthError

Element = Any  # lxml has no type annotations.

_UNREAD_RELATIONS = {
    "oleObject": "embedded file",
    "package": "embedded file",
    "aFChunk": "embedded file",
    "control": "ActiveX control",
    "video": "recording",
    "audio": "recording",
}


class Package:
    def __init__(self, data: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > limits.UNPACKED_BYTES:
                raise HearthError(SWELLS)
            if any(entry.flag_bits & 1 for entry in entries):  # The part is encrypted.
                raise HearthError(LOCKED)
            _check_cells(archive)
            self.parts = {entry.filename: archive.read(entry) for entry in entries}
        for name, content in self.parts.items():
            if name.endswith(("xml", "html", "htm")):
                self.parts[name] = with_scripts_spelt(content)

    def xml(self, name: str) -> Element:
        """A part that is absent or is not XML is an empty element, so that the rest is still read."""
        parser = etree.XMLParser(resolve_entities=False, recover=True, remove_comments=True, remove_pis=True)
        root = etree.fromstring(self.parts.get(name) or b"<absent/>", parser)
        return etree.Element("absent") if root is None else root

    def rewrite(self, name: str, root: Element) -> None:
        if root.tag != "absent":
            self.parts[name] = etree.tostring(root, encoding="utf-8")

    def relations(self, name: str) -> Iterator[tuple[str, str, str]]:
        """The id, kind and target of each relation of that part. The package's own part is ""."""
        folder, base = posixpath.split(name)
        for relation in self.xml(posixpath.join(folder, "_rels", f"{base}.rels")):
            target = posixpath.normpath(posixpath.join("/", folder, unquote(relation.get("Target", ""))))
            yield relation.get("Id"), posixpath.basename(relation.get("Type", "")), target.lstrip("/")

    def related(self, name: str, *kinds: str) -> list[str]:
        return list(dict.fromkeys(target for _, kind, target in self.relations(name) if kind in kinds))

    def main_part(self, usual: str) -> str:
        return next(iter(self.related("", "officeDocument")), usual)

    def gather_media(self, name: str, extras: Extras) -> None:
        for _, kind, target in self.relations(name):
            if kind == "image" and target in self.parts:
                extras.pictures.append(self.parts[target])
            elif kind == "image":
                extras.unread["linked picture"] += 1
            elif kind in _UNREAD_RELATIONS:
                extras.unread[_UNREAD_RELATIONS[kind]] += 1
            elif kind == "customXml" and "ink" in target:
                extras.unread["pen drawing"] += 1

    def zipped(self) -> bytes:
        """Empties the package, so that its memory is free for the conversion."""
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as archive:
            for name in list(self.parts):
                archive.writestr(name, self.parts.pop(name))
        return copy.getvalue()


def _check_cells(archive: zipfile.ZipFile) -> None:
    """Counts a spreadsheet's values as they are unpacked, so that a huge one is refused at once."""
    value = re.compile(rb"<(?:\w+:)?(?:v|is)>|office:value-type=")
    cells = 0
    for name in archive.namelist():
        if "worksheets/" not in name and name != "content.xml":
            continue
        with archive.open(name) as part:
            while chunk := part.read(1 << 20):
                cells += len(value.findall(chunk))
                if cells > limits.SPREADSHEET_CELLS:
                    raise HearthError(f"has over {limits.SPREADSHEET_CELLS:,} cells. Send a part of it")


def local_name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """By its local name, since Office's strict and transitional formats differ in their namespaces."""
    pairs = () if element is None else element.items()
    return next((str(value) for key, value in pairs if key.rpartition("}")[2] == name), default)


def sibling_tag(element: Element, name: str) -> str:
    """The tag of that name in the element's namespace."""
    return str(element.tag).removesuffix(local_name(element)) + name


def relation_id(element: Element) -> str:
    return next((str(value) for key, value in element.items() if key.endswith("relationships}id")), "")
