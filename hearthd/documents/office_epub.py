"""What an EPUB shows beside the running text of its chapters."""

import posixpath
from urllib.parse import unquote

from hearthd.documents.common import Extras
from hearthd.documents.office_package import Package, attribute
from hearthd.documents.office_text import Paragraph


def prepare(package: Package, extras: Extras) -> list[Paragraph]:
    """Returns the paragraphs that the body should hold."""
    main = attribute(package.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    expected: list[Paragraph] = []
    for item in package.xml(main).iter("{*}item"):
        kind = item.get("media-type", "")
        name = posixpath.normpath(posixpath.join(posixpath.dirname(main), unquote(item.get("href", ""))))
        if kind.startswith("image/") and name in package.parts:
            extras.pictures.append(package.parts[name])
        elif kind.startswith(("audio/", "video/")):
            extras.unread["recording"] += 1
        elif kind == "application/xhtml+xml" and "nav" not in item.get("properties", "").split():
            chapter = package.xml(name)
            # anydoc would run a drawing's labels together.
            package.parts[name] = package.parts.get(name, b"").replace(b"</text>", b"</text> ")
            expected += [list(label.itertext()) for label in chapter.iterfind(".//{*}svg//{*}text")]
            fields = chapter.iter("{*}input", "{*}select")
            extras.unread["form field"] += sum(field.get("type") != "hidden" for field in fields)
    return expected
