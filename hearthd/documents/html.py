"""A web page as Markdown. For the decoder's process."""

import copy
import re

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from hearthd.documents.common import LOWERED, RAISED, SCRIPT, Extras, one_line, tick
from hearthd.documents.inner_pictures import take_pasted

# markdownify would run these together with their neighbours.
_BLOCKS = "address, aside, center, details, fieldset, figure, footer, form, header, legend, summary"
_UNREAD = {
    "nav": "navigation menu",
    "iframe, embed, object, canvas": "embedded object",
    "video, audio": "recording",
}
_ICON_SIDE = 64  # In pixels.


def to_markdown(text: str, extras: Extras) -> str:
    # HTML lets a cell or an item go without its end tag. Python's own parser would nest the next one in it.
    soup = BeautifulSoup(text, "lxml")
    for unseen in soup.select("script, style, template, noscript, datalist, [hidden]"):
        unseen.extract()
    for selector, noun in _UNREAD.items():
        for tag in soup.select(selector):
            extras.unread[noun] += 1
            tag.extract()
    for picture in soup.select("img[src]"):
        _note_picture(picture, extras)
    for drawing in soup.select("svg"):
        drawing.replace_with(" ".join(label.get_text() for label in drawing.select("text, foreignobject")))
    for field in soup.select("input, select, textarea, button"):
        field.replace_with(f" {_shown_in(field)} ")
    for table in soup.select("table"):
        if table.table or table.get("role") == "presentation":
            _unwrap_layout(table)
    for tag in soup.select("sup, sub"):
        if re.fullmatch(SCRIPT, tag.get_text()):
            tag.replace_with(tag.get_text().translate(RAISED if tag.name == "sup" else LOWERED))
    for block in soup.select(_BLOCKS):
        block.name = "div"
    for row in soup.select("tr"):
        _repeat_below(row)
    converter = MarkdownConverter(
        heading_style="atx", strip=["a", "img"], escape_asterisks=False, escape_underscores=False
    )
    return re.sub(r"\n\s*\n", "\n\n", converter.convert_soup(soup)).strip()


def _note_picture(picture: Tag, extras: Extras) -> None:
    source = str(picture["src"])
    sides = [str(picture.get(side)).removesuffix("px") for side in ("width", "height")]
    is_icon = any(side.isdecimal() and int(side) <= _ICON_SIDE for side in sides)
    is_part_of_mail = source.startswith("cid:")  # The mail's reader meets it as an attachment.
    if source.startswith("data:"):
        take_pasted(source, extras)
    elif not is_icon and not is_part_of_mail:
        extras.unread["linked picture"] += 1


def _shown_in(field: Tag) -> str:
    """What a browser shows in a form's field."""
    kind = str(field.get("type")).lower()
    if field.name == "select":
        first = [] if field.has_attr("multiple") else field.select("option", limit=1)
        return ", ".join(one_line(option.get_text()) for option in field.select("option[selected]") or first)
    if field.name != "input":
        return field.get_text()
    if kind in ("checkbox", "radio"):
        return tick(field.has_attr("checked"))
    return "" if kind in ("hidden", "password") else str(field.get("value", ""))


def _unwrap_layout(table: Tag) -> None:
    """Mail is laid out with tables within tables, which Markdown cannot nest."""
    for part in table.select("thead, tbody, tfoot, tr, td, th"):
        if part.find_parent("table") is table:
            part.name = "div"
    table.name = "div"


def _repeat_below(row: Tag) -> None:
    """Markdown has no cell that spans rows, so such a cell is repeated to keep the columns aligned."""
    for column, cell in _cells(row):
        rows = _span(cell, "rowspan")
        if rows <= 1:
            continue
        if below := row.find_next_sibling("tr"):
            repeated = copy.copy(cell)
            repeated["rowspan"] = str(rows - 1)
            later = (below.index(other) for start, other in _cells(below) if start >= column)
            below.insert(next(later, len(below)), repeated)


def _cells(row: Tag) -> list[tuple[int, Tag]]:
    """The row's cells, each with the column where it starts."""
    cells = []
    column = 0
    for cell in row.find_all(("td", "th"), recursive=False):
        cells.append((column, cell))
        column += _span(cell, "colspan")
    return cells


def _span(cell: Tag, name: str) -> int:
    value = str(cell.get(name))
    return int(value) if value.isdecimal() else 1
