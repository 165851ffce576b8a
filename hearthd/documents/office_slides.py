"""What a .pptx file shows beside the shapes and the notes of its slides."""

from collections.abc import Iterator

from hearthd.documents import office_charts
from hearthd.documents.common import Extras
from hearthd.documents.office_package import Element, Package, attribute, relation_id
from hearthd.documents.office_text import Paragraph, paragraphs, text_of

_MARGINS = {"hdr": "Header", "ftr": "Footer", "dt": "Date on slides"}


def prepare(package: Package, extras: Extras) -> list[Paragraph]:
    """Returns the paragraphs that the body should hold."""
    main = package.main_part("ppt/presentation.xml")
    targets = {key: target for key, _, target in package.relations(main)}
    slides = [targets.get(relation_id(slide), "") for slide in package.xml(main).iter("{*}sldId")]
    expected: list[Paragraph] = []
    layouts: list[str] = []
    for number, slide in enumerate(slides, 1):
        for name in [slide, *package.related(slide, "notesSlide")]:
            expected += paragraphs(_without_margins(package.xml(name), extras))
        for name in package.related(slide, "comments"):
            for remark in package.xml(name):
                extras.add(f"Comment on slide {number}", remark.findtext("{*}text") or text_of(remark))
        expected += office_charts.gather(package, slide, extras, in_body=True)
        package.gather_media(slide, extras)
        layouts += package.related(slide, "slideLayout")
    for text in _fixed_texts(package, layouts):
        extras.add_margin("On the slides' background", text)
    return expected


def _without_margins(slide: Element, extras: Extras) -> Element:
    for shape in list(slide.iter("{*}sp")):
        role = attribute(shape.find(".//{*}ph"), "type")
        if role in _MARGINS:
            extras.add_margin(_MARGINS[role], text_of(shape))
        if role in _MARGINS or role == "sldNum":
            shape.getparent().remove(shape)
    return slide


def _fixed_texts(package: Package, layouts: list[str]) -> Iterator[str]:
    """A slide shows the shapes of its layout and its master, apart from their placeholders."""
    layouts = list(dict.fromkeys(layouts))
    masters = [master for layout in layouts for master in package.related(layout, "slideMaster")]
    for name in dict.fromkeys([*layouts, *masters]):
        for shape in package.xml(name).iter("{*}sp"):
            if shape.find(".//{*}ph") is None:
                yield text_of(shape)
