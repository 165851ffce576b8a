"""A web page as Markdown. For the decoder's process."""

import copy
import re

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from hearthd.documents.common import LOWERED, RAISED, SCRIPT

# markdownify would run these together with their neighbours.
_BLOCKS = "address, aside, center, details, fieldset, figure, footer, form, header, legend, summary"


def to_markdown(text: str) -> str:
    # HTML lets a cell or an item go without its end tag. Python's own parser would nest the next one in it.
    soup = BeautifulSoup(text, "lxml")
    for unseen in soup.select("script, style, template, noscript, nav, svg, select, [hidden]"):
        unseen.extract()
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
    return re.sub(r"\n\s*\n", "\n\n", converter.convert_soup(soup.main or soup)).strip()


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
