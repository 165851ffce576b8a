"""What an OpenDocument text, spreadsheet or presentation shows beside its running text."""

from lxml import etree

from hearthd.documents.common import LOCKED, Extras, comment, tick
from hearthd.documents.office_package import Element, Package, attribute, local_name
from hearthd.documents.office_text import Paragraph, paragraphs, text_of
from hearthd.errors import HearthError

_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_DRAW = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}"
# Their stored text is a stand-in, such as "???", which is replaced in print.
_PRINT_FIELDS = ("page-number", "page-count", "sheet-name", "title", "file-name")


def prepare(package: Package, extras: Extras) -> list[Paragraph]:
    """Rewrites the package for anydoc, and returns the paragraphs that the body should then hold."""
    if package.xml("META-INF/manifest.xml").find(".//{*}encryption-data") is not None:
        raise HearthError(LOCKED)
    content = package.xml("content.xml")
    _gather_margins(package.xml("styles.xml"), content, extras)
    _gather_media(package, content, extras)
    _show_formulas(content)
    _show_controls(content, extras)
    for note in list(content.iter("{*}annotation")):
        _write_at(note, comment(note.findtext("{*}creator"), text_of(note)), extras)
    extras.unread["tracked deletion"] += len(content.findall(".//{*}changed-region/{*}deletion"))
    package.rewrite("content.xml", content)
    return list(paragraphs(content))


def _gather_margins(styles: Element, content: Element, extras: Extras) -> None:
    is_spreadsheet = content.find("{*}body/{*}spreadsheet") is not None
    fields = [*_PRINT_FIELDS, "date", "time"] if is_spreadsheet else _PRINT_FIELDS
    etree.strip_elements(styles, *(_TEXT + name for name in fields), with_tail=False)
    in_use = {attribute(slide, "master-page-name") for slide in content.iter(_DRAW + "page")}
    for master in styles.iter("{*}master-page"):
        for part in master:
            kind = local_name(part).partition("-")[0]
            if kind in ("header", "footer") and attribute(part, "display") != "false":
                extras.add_margin(kind.capitalize(), text_of(part))
            elif attribute(master, "name") in in_use and kind != "notes" and not attribute(part, "class"):
                extras.add_margin("On the slides' background", text_of(part))
    for kind in ("header", "footer", "date-time"):
        for declaration in content.iter(f"{{*}}{kind}-decl"):
            extras.add_margin(kind.capitalize(), declaration.text or "")


def _gather_media(package: Package, content: Element, extras: Extras) -> None:
    for frame in content.iter(_DRAW + "frame"):
        # The children after the first are stand-ins for programs that cannot show it.
        shown = frame.find(_DRAW + "*")
        kind = "" if shown is None else local_name(shown)
        target = attribute(shown, "href").removeprefix("./").rstrip("/")
        if kind == "image" and target in package.parts:
            extras.pictures.append(package.parts[target])
        elif kind == "image":
            extras.unread["linked picture"] += 1
        elif kind == "plugin":
            extras.unread["recording"] += 1
        elif kind == "object-ole":
            extras.unread["embedded file"] += 1
        elif kind == "object" and target:
            _gather_object(package.xml(f"{target}/content.xml"), extras)


def _gather_object(root: Element, extras: Extras) -> None:
    if local_name(root) == "math":
        return  # anydoc writes it into the body.
    rows = [", ".join(filter(None, map(text_of, row))) for row in root.iter("{*}table-row")]
    etree.strip_elements(root, "{*}table")
    titles = [text_of(title) for title in root.iter("{*}title")]
    text = "; ".join(filter(None, [*titles, text_of(root), *rows]))
    extras.add("Embedded file" if root.find(".//{*}chart") is None else "Chart", text)
    extras.unread["embedded file"] += not text


def _show_formulas(content: Element) -> None:
    for cell in content.iter("{*}table-cell"):
        formula = attribute(cell, "formula")
        if formula and not attribute(cell, "value-type") and cell.find(_TEXT + "p") is None:
            etree.SubElement(cell, _TEXT + "p").text = "=" + formula.partition("=")[2]


def _show_controls(content: Element, extras: Extras) -> None:
    controls = {attribute(control, "id"): control for control in content.iterfind(".//{*}form/*")}
    for place in list(content.iter(_DRAW + "control")):
        control = controls.get(attribute(place, "control"))
        if control is not None:
            _write_at(place, f" {_shown_in(control)} ", extras)
    for mark in list(content.iter("{*}fieldmark")):
        settings = [(attribute(each, "name"), attribute(each, "value")) for each in mark]
        if attribute(mark, "type").endswith("FORMCHECKBOX"):
            _write_at(mark, tick(("Checkbox_Checked", "true") in settings), extras)
        entries = [value for name, value in settings if name == "Dropdown_ListEntry"]
        chosen = int(dict(settings).get("Dropdown_Selected", 0))
        if 0 <= chosen < len(entries):
            _write_at(mark, entries[chosen], extras)


def _shown_in(control: Element) -> str:
    kind = local_name(control)
    label = attribute(control, "label")
    if kind == "checkbox":
        return f"{tick(attribute(control, 'current-state') == 'checked')} {label}"
    if kind == "radio":
        return f"{tick(attribute(control, 'current-selected') == 'true')} {label}"
    chosen = [attribute(each, "label") for each in control if attribute(each, "current-selected") == "true"]
    return ", ".join(chosen) or attribute(control, "current-value") or label or attribute(control, "value")


def _write_at(element: Element, text: str, extras: Extras) -> None:
    """Puts the text in the element's place, or outside the body if that place cannot hold text."""
    parent = element.getparent()
    if local_name(parent) in ("p", "h", "span", "a"):
        tail = element.tail
        element.clear()
        element.tag = _TEXT + "span"
        element.text = text
        element.tail = tail
        return
    parent.remove(element)
    if local_name(parent) == "table-cell":
        etree.SubElement(parent, _TEXT + "p").text = text
    else:
        extras.add("Other text", text)
