"""A web page as Markdown. For the decoder's process."""

import copy
import re
from types import MappingProxyType
from typing import Any

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from hearthd.documents.common import LOWERED, RAISED, SCRIPT

# The open elements that each start tag ends.
_ENDS = MappingProxyType(
    {"li": ("p", "li")}
    | dict.fromkeys(("dt", "dd"), ("p", "dt", "dd"))
    | dict.fromkeys(("td", "th"), ("p", "td", "th"))
    | dict.fromkeys(("tr", "tbody", "tfoot"), ("p", "td", "th", "tr", "caption", "colgroup"))
)
# markdownify would run these together with their neighbours.
_BLOCKS = "address, aside, center, details, fieldset, figure, footer, form, header, legend, summary"


class _Soup(BeautifulSoup):
    """HTML lets a cell or an item go without its end tag, but Python's parser would nest the next in it."""

    def handle_starttag(self, name: str, *args: Any, **options: Any) -> Tag | None:
        self.endData()
        while self.currentTag and self.currentTag.name in _ENDS.get(name, ()):
            self.popTag()
        return super().handle_starttag(name, *args, **options)


def to_markdown(text: str) -> str:
    soup = _Soup(text, "html.parser")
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
    """Markdown has no cell that spans rows, and without it the next row's would slide into wrong columns."""
    for column, cell in _cells(row):
        if (rows := _span(cell, "rowspan")) > 1 and (below := row.find_next_sibling("tr")):
            (again := copy.copy(cell))["rowspan"] = str(rows - 1)
            later = (below.index(other) for start, other in _cells(below) if start >= column)
            below.insert(next(later, len(below)), again)


def _cells(row: Tag) -> list[tuple[int, Tag]]:
    cells, column = [], 0
    for cell in row.find_all(("td", "th"), recursive=False):
        cells.append((column, cell))
        column += _span(cell, "colspan")
    return cells


def _span(cell: Tag, name: str) -> int:
    return int(value) if (value := str(cell.get(name))).isdecimal() else 1
