"""What a .docx file shows beside the running text of its body."""

from lxml import etree

from hearthd.documents import office_charts
from hearthd.documents.common import Extras, comment, tick
from hearthd.documents.office_package import Element, Package, attribute, sibling_tag
from hearthd.documents.office_text import Paragraph, paragraphs, text_of

_OFF = ("0", "false", "off")
# By the last two digits of their codes.
_WINGDINGS = {"6F": "☐", "71": "☐", "A8": "☐", "78": "☒", "FD": "☒", "FE": "☒", "FB": "✗", "FC": "✓"}
_WINGDINGS_2 = {"A3": "☐", "2A": "☐", "51": "☒", "52": "☒", "53": "☒", "54": "☒", "4F": "✗", "50": "✓"}
_SYMBOL = {"61": "α", "62": "β", "6D": "μ", "70": "π", "A3": "≤", "B0": "°", "B1": "±", "B3": "≥", "B4": "×"}
_SYMBOL_FONTS = {"Wingdings": _WINGDINGS, "Wingdings 2": _WINGDINGS_2, "Symbol": _SYMBOL}


def prepare(package: Package, extras: Extras) -> list[Paragraph]:
    """Rewrites the package for anydoc, and returns the paragraphs that the body should then hold."""
    main = package.main_part("word/document.xml")
    comments = {
        attribute(each, "id"): comment(attribute(each, "author"), text_of(each))
        for name in package.related(main, "comments")
        for each in package.xml(name)
    }
    expected: list[Paragraph] = []
    for name in [main, *package.related(main, "footnotes", "endnotes")]:
        root = _spelt_out(package.xml(name), comments, extras)
        package.rewrite(name, root)
        expected += paragraphs(root)
        expected += office_charts.gather(package, name, extras, in_body=True)
        package.gather_media(name, extras)
    for kind in ("header", "footer"):
        for name in package.related(main, kind):
            extras.add_margin(kind.capitalize(), text_of(_spelt_out(package.xml(name), comments, extras)))
            package.gather_media(name, extras)
    return expected


def _spelt_out(root: Element, comments: dict[str, str], extras: Extras) -> Element:
    for field in list(root.iter("{*}ffData")):
        _write_before(field.getparent(), _answer(field))
    for reference in list(root.iter("{*}commentReference")):
        _write_before(reference, comments.get(attribute(reference, "id"), ""))
    for hyphen in list(root.iter("{*}noBreakHyphen")):
        _replace(hyphen, "-")
    for ruby in list(root.iter("{*}ruby")):
        base = "".join(ruby.find("{*}rubyBase").itertext())
        guide = "".join(ruby.find("{*}rt").itertext())
        _replace(ruby, f"{base}({guide})")
    for symbol in list(root.iter("{*}sym")):
        known = _SYMBOL_FONTS.get(attribute(symbol, "font"), {}).get(attribute(symbol, "char")[-2:].upper())
        if known:
            _replace(symbol, known)
        else:
            extras.unread["symbol"] += 1
    for art in root.iter("{*}textpath"):
        extras.add("Watermark or WordArt", art.get("string", ""))
    deletions = [each for each in root.iter("{*}del") if each.find(".//{*}delText") is not None]
    extras.unread["tracked deletion"] += len(deletions)
    return root


def _answer(field: Element) -> str:
    """A tick box or a list keeps its answer among its settings. A text field has it in the text."""
    box = field.find("{*}checkBox")
    if box is not None:
        states = [*box.iterfind("{*}checked"), *box.iterfind("{*}default")]
        return tick(bool(states) and attribute(states[0], "val") not in _OFF)
    entries = [attribute(entry, "val") for entry in field.iterfind("{*}ddList/{*}listEntry")]
    choices = [*field.iterfind("{*}ddList/{*}result"), *field.iterfind("{*}ddList/{*}default")]
    chosen = int(attribute(choices[0], "val", "0")) if choices else 0
    return entries[chosen] if chosen < len(entries) else ""


def _write_before(element: Element, text: str) -> None:
    if text:
        written = etree.Element(sibling_tag(element, "t"))
        written.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        written.text = text
        element.addprevious(written)


def _replace(element: Element, text: str) -> None:
    _write_before(element, text)
    element.getparent().remove(element)
