"""A PDF's words come out where a reader sees them, and a page that has none to give is a scan."""

import io

import pypdf
import pytest
from PIL import Image
from pypdf.annotations import Text
from pypdf.generic import ArrayObject, DecodedStreamObject, DictionaryObject, NameObject, TextStringObject

from hearthd.documents.formats import pages_of
from tests.pictures.kit import pdf, saved

PROSE = "The boiler must be serviced once a year by an engineer."


def stream_of(content):
    stream = DecodedStreamObject()
    stream.set_data(content.encode())
    return stream


def page_with(*cells, before=""):
    """A cell is its place and its text. `before` is drawn first."""
    writer = pypdf.PdfWriter(io.BytesIO(pdf("")))
    texts = [f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in cells]
    writer.pages[0].replace_contents(stream_of("\n".join([before, *texts])))
    return writer


def read(writer):
    file = io.BytesIO()
    writer.write(file)
    [page] = pages_of(file.getvalue(), "file.pdf")
    return page


def lines_at(top, *lines):
    return [(50, top - 12 * number, line) for number, line in enumerate(lines)]


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", ["1 0 0 1 0 0", "0 1 -1 0 600 0", "-1 0 0 -1 600 800", "0 -1 1 0 0 800"])
def test_lines_and_tables_keep_their_order_however_they_are_turned(rotation, matrix):
    table = [(50, 400, "Date"), (200, 400, "Out"), (50, 380, "Monday"), (200, 380, "900")]
    writer = page_with(*lines_at(500, "First close it.", "Then drain it."), *table, before=f"{matrix} cm")
    writer.pages[0].rotate(rotation)
    assert read(writer).text == "First close it.\nThen drain it.\n\n| Date | Out |\n| Monday | 900 |"


@pytest.mark.parametrize("rule", ["{} 650 0.5 70 re f", "{0} 650 m {0} 720 l S"], ids=["filled", "stroked"])
def test_rules_part_columns_and_keep_amounts_under_their_headings(rule):
    rules = " ".join(rule.format(x) for x in (48, 150, 250, 350))
    header = [(50, 700, "Date"), (152, 700, "Paid out"), (252, 700, "Paid in")]
    rows = [(50, 680, "Monday"), (223, 680, "45.10"), (50, 660, "Friday"), (323, 660, "20.00")]
    text = read(page_with(*header, *rows, before=rules)).text
    assert text.splitlines() == [
        "| Date | Paid out | Paid in |",
        "| Monday | 45.10 |  |",
        "| Friday |  | 20.00 |",
    ]


@pytest.mark.parametrize(
    ("head", "tail", "word"),
    [
        ("reim-", "bursement", "reimbursement"),
        ("WF-", "2210", "WF-2210"),
        ("mother-in-", "law", "mother-in-law"),
    ],
)
def test_a_hyphen_at_a_lines_end_stays_if_it_is_the_words_own(head, tail, word):
    assert word in read(page_with(*lines_at(700, f"See the {head}", f"{tail} now"))).text.split()


def add_field(writer, left, bottom, width, **entries):
    field = writer.add_annotation(
        0, {"/Subtype": "/Widget", "/Rect": [left, bottom, left + width, bottom + 12]}
    )
    for key, value in entries.items():
        field[NameObject(f"/{key}")] = NameObject(value) if value[0] == "/" else TextStringObject(value)
    form = writer.root_object.setdefault(NameObject("/AcroForm"), DictionaryObject())
    form.setdefault(NameObject("/Fields"), ArrayObject()).append(field.indirect_reference)


def test_each_answer_is_by_its_label_and_comments_are_given():
    writer = page_with((50, 700, "Name"), (65, 600, "Nuts"), (125, 600, "Asthma"), (50, 500, "Town"))
    add_field(writer, 90, 698, 100, FT="/Tx", T="f1", V="Ada")
    add_field(writer, 50, 598, 12, FT="/Btn", T="c1", AS="/Off")
    add_field(writer, 110, 598, 12, FT="/Btn", T="c2", AS="/Yes", V="/Yes")
    add_field(writer, 50, 484, 100, FT="/Tx", T="f2", V="Leeds")
    writer.add_annotation(0, Text(text="Ask Ben", rect=(300, 300, 320, 320)))
    words = read(writer).text.replace("|", "").split()
    assert " ".join(words) == "Name Ada ☐ Nuts ☒ Asthma Town Leeds Comment: Ask Ben"


def with_font(writer, **entries):
    font = writer.pages[0]["/Resources"]["/Font"]["/F"]
    for key, value in entries.items():
        font[NameObject(f"/{key}")] = writer._add_object(value)
    return writer


def test_a_font_that_does_not_say_what_its_glyphs_are_makes_a_scan():
    names = [pypdf.generic.NumberObject(65), *(NameObject(f"/glyph{code}x") for code in range(26))]
    encoding = DictionaryObject({NameObject("/Differences"): ArrayObject(names)})
    page = read(with_font(page_with((50, 700, "WKH ERLOHU PXVW EH VHUYLFHG")), Encoding=encoding))
    assert page.scan
    assert not page.text


def test_lam_and_alef_in_one_glyph_keep_their_order():
    glyphs = "3 beginbfchar <41> <0645> <42> <06440627> <43> <0633> endbfchar"
    mapping = stream_of(f"begincmap 1 begincodespacerange <00> <FF> endcodespacerange {glyphs} endcmap")
    assert read(with_font(page_with((50, 700, "ABC")), ToUnicode=mapping)).text == "سلام"


@pytest.mark.parametrize(
    ("top", "height", "is_scan", "unread"),
    [(70, 800, True, ""), (700, 300, False, "pictures"), (500, 800, False, "pictures")],
    ids=["a long stamp in the margin", "text beside a picture", "text over a picture"],
)
def test_a_large_picture_is_a_scan_or_is_named(top, height, is_scan, unread):
    writer = page_with(*lines_at(top, *(f"{number}. {PROSE}" for number in range(5))))
    picture = pypdf.PdfReader(io.BytesIO(saved(Image.new("RGB", (600, height)), "PDF")))
    writer.pages[0].merge_page(picture.pages[0], over=False)
    page = read(writer)
    assert page.scan == is_scan
    assert page.unread == unread
