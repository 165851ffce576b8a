"""The words and numbers of the charts and diagrams in Word, Excel and PowerPoint files."""

from hearthd.documents.common import Extras
from hearthd.documents.office_package import Element, Package
from hearthd.documents.office_text import Paragraph, paragraphs, text_of


def gather(package: Package, part: str, extras: Extras, in_body: bool) -> list[Paragraph]:
    """Gathers those of that part, and returns the paragraphs that the body should hold.

    With `in_body`, anydoc writes a chart's table of categories into the body, though not all its titles.
    """
    expected: list[Paragraph] = []
    for name in package.related(part, "chart", "chartEx"):
        chart = package.xml(name)
        titles = [text_of(title) or _values_of(title) for title in chart.iter("{*}title", "{*}dLbl")]
        titles += [text_of(package.xml(shapes)) for shapes in package.related(name, "chartUserShapes")]
        if in_body and chart.find(".//{*}cat//{*}v") is not None:
            expected += [[title] for title in titles]
            continue
        series = [_series(each) for each in chart.iter("{*}ser")]
        levels = [
            ", ".join(point.text or "" for point in level) for level in chart.iterfind(".//{*}data//{*}lvl")
        ]
        text = "; ".join(filter(None, [*titles, *series, *levels]))
        extras.add("Chart", text)
        extras.unread["chart"] += not text
    for name in package.related(part, "diagramData"):
        expected += paragraphs(package.xml(name))
    return expected


def _series(series: Element) -> str:
    labels = _points(series, "cat") or _points(series, "xVal")
    values = _points(series, "val") or _points(series, "yVal")
    points = [f"{labels[index]} = {value}" if index in labels else value for index, value in values.items()]
    # A chart that a script wrote may hold only the addresses of its cells.
    addresses = [address.text or "" for address in series.iter("{*}f")]
    name = _values_of(series.find("{*}tx"))
    return ": ".join(filter(None, [name, ", ".join(points or addresses)]))


def _points(series: Element, role: str) -> dict[str, str]:
    points: dict[str, str] = {}
    for point in series.iterfind(f"{{*}}{role}//{{*}}pt"):
        index = point.get("idx")
        points[index] = f"{_values_of(point)} {points.get(index, '')}".strip()  # Categories have levels.
    return points


def _values_of(element: Element | None) -> str:
    return "" if element is None else " ".join(value.text or "" for value in element.iter("{*}v"))
