"""What an .xlsx file shows beside the stored values of its cells."""

import re

from lxml import etree

from hearthd.documents import office_charts
from hearthd.documents.common import Extras, header_text, one_line
from hearthd.documents.office_package import Element, Package, relation_id, sibling_tag
from hearthd.documents.office_text import Paragraph, text_of

_ON = ("1", "true")
_EMPTY_CELL = re.compile(rb'<c r="\w+"[^>]*/>')
_CELL_WITHOUT_ADDRESS = re.compile(rb"<c(?! r=)[ >/]")
_BINARY_NOTE_START = b"\xfb\x04\x24"  # The type and the size of a BrtBeginComment record.
_DEFAULT_NAME = re.compile(r"Sheet ?\d*")


def prepare(package: Package, extras: Extras) -> list[Paragraph]:
    """Rewrites the package for anydoc, and returns the paragraphs that the body should then hold."""
    main = package.main_part("xl/workbook.xml")
    if main.endswith(".bin"):
        return _gather_binary(package, main, extras)
    workbook = package.xml(main)
    targets = {key: target for key, _, target in package.relations(main)}
    sheets = list(workbook.iter("{*}sheet"))
    shown = [sheet for sheet in sheets if sheet.get("state", "visible") == "visible"]
    extras.unread["hidden sheet"] += len(sheets) - len(shown)
    is_stale = any(each.get("fullCalcOnLoad") in _ON for each in workbook.iter("{*}calcPr"))
    expected: list[Paragraph] = []
    for sheet in shown:
        title = sheet.get("name", "")
        name = targets.get(relation_id(sheet), "")
        # anydoc names sheets only where there are several.
        if len(shown) == 1 and not _DEFAULT_NAME.fullmatch(title):
            extras.add("Name of the sheet", title)
        _prepare_sheet(package, name, title, is_stale, extras)
        expected += _gather_drawings(package, name, f"Text box on {title}", extras)
    return expected


def _gather_binary(package: Package, main: str, extras: Extras) -> list[Paragraph]:
    """An .xlsb file has its drawings in XML too, but not its notes."""
    expected: list[Paragraph] = []
    for name in package.related(main, "worksheet", "chartsheet"):
        expected += _gather_drawings(package, name, "Text box", extras)
        for notes in package.related(name, "comments"):
            extras.unread["note"] += package.parts.get(notes, b"").count(_BINARY_NOTE_START)
    return expected


def _gather_drawings(package: Package, sheet: str, label: str, extras: Extras) -> list[Paragraph]:
    expected: list[Paragraph] = []
    package.gather_media(sheet, extras)
    for name in package.related(sheet, "drawing"):
        for anchor in package.xml(name):
            extras.add(label, text_of(anchor))
        expected += office_charts.gather(package, name, extras, in_body=False)
        package.gather_media(name, extras)
    return expected


def _prepare_sheet(package: Package, name: str, title: str, is_stale: bool, extras: Extras) -> None:
    content = package.parts.get(name, b"")
    if content and not _CELL_WITHOUT_ADDRESS.search(content):
        # A formatted column may have a million empty cells, which would fill the memory.
        package.parts[name] = _EMPTY_CELL.sub(b"", content)
    sheet = package.xml(name)
    for margin in sheet.iterfind("{*}headerFooter/*"):
        kind = "Header" if margin.tag.endswith("Header") else "Footer"
        extras.add_margin(f"{kind} of {title}", header_text(margin.text or ""))
    hidden_rows = [row for row in sheet.iter("{*}row") if row.get("hidden") in _ON and len(row)]
    extras.unread["hidden row"] += len(hidden_rows)
    for columns in sheet.iter("{*}col"):
        if columns.get("hidden") in _ON:
            extras.unread["hidden column range"] += 1
    _show_formulas(sheet, is_stale)
    _add_notes(sheet, _notes(package, name), title, extras)
    package.rewrite(name, sheet)


def _show_formulas(sheet: Element, is_stale: bool) -> None:
    """A script that writes a formula stores no result, or stores 0 and asks Excel to calculate."""
    shared: dict[str, str] = {}
    for formula in sheet.findall("{*}sheetData/{*}row/{*}c/{*}f"):
        cell = formula.getparent()
        if formula.text and formula.get("si"):
            shared[formula.get("si")] = f"={formula.text} (filled from {cell.get('r')})"
        value = cell.findtext("{*}v")
        is_empty_text = value == "" and cell.get("t") == "str"
        if (not value and not is_empty_text) or (is_stale and value == "0"):
            _set_text(cell, f"={formula.text}" if formula.text else shared.get(formula.get("si"), "="))


def _notes(package: Package, sheet: str) -> dict[str, str]:
    """By the cell's address. A thread of comments is also stored as a note, for older programs."""
    notes: dict[str, str] = {}
    for name in package.related(sheet, "comments"):
        for note in package.xml(name).iter("{*}comment"):
            notes[note.get("ref", "")] = "".join(run.text or "" for run in note.iter("{*}t"))
    threads: dict[str, list[str]] = {}
    for name in package.related(sheet, "threadedComment"):
        for remark in package.xml(name).iter("{*}threadedComment"):
            threads.setdefault(remark.get("ref", ""), []).append(remark.findtext("{*}text") or "")
    return notes | {address: " / ".join(remarks) for address, remarks in threads.items()}


def _add_notes(sheet: Element, notes: dict[str, str], title: str, extras: Extras) -> None:
    """A note goes at the end of its row, since the table that the model gets has no addresses."""
    if not notes:
        return
    rows = {row.get("r"): row for row in sheet.iter("{*}row") if row.get("hidden") not in _ON}
    column = _free_column(sheet)
    by_row: dict[str, list[str]] = {}
    for address, note in notes.items():
        number = re.sub(r"\D", "", address)
        if number in rows and column:
            by_row.setdefault(number, []).append(f"Note on {address}: {one_line(note)}")
        else:
            extras.add(f"Note on {address} of {title}", note)
    filled = (number for number, row in rows.items() if number and "".join(row.itertext()).strip())
    header = next(filled, None)
    if by_row and header:
        by_row.setdefault(header, ["Notes"])  # With a gap in it, the first row is not taken as the header.
    for number, texts in by_row.items():
        cell = etree.SubElement(rows[number], sibling_tag(sheet, "c"), r=f"{column}{number}")
        _set_text(cell, " ".join(texts))


def _free_column(sheet: Element) -> str:
    """The letters of the column after the last in use. Empty if it is hidden."""
    addresses = [cell.get("r", "") for cell in sheet.iter("{*}c")]
    addresses += [merge.get("ref", "").rpartition(":")[2] for merge in sheet.iter("{*}mergeCell")]
    used = {address.rstrip("0123456789") for address in addresses}
    if "" in used:
        return ""
    number = 1 + max(map(_column_number, used), default=0)
    for columns in sheet.iter("{*}col"):
        if columns.get("hidden") in _ON and int(columns.get("min")) <= number <= int(columns.get("max")):
            return ""
    letters = ""
    while number:
        number, remainder = divmod(number - 1, 26)
        letters = chr(ord("A") + remainder) + letters
    return letters


def _column_number(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _set_text(cell: Element, text: str) -> None:
    del cell[:]
    cell.attrib.pop("s", None)  # A number's format may hide text.
    cell.set("t", "str")
    etree.SubElement(cell, sibling_tag(cell, "v")).text = text
