"""Documents as people have them, and the passages that they become."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hearthd.documents import decoder
from hearthd.documents.passages import PASSAGE_BYTES, passages_of
from hearthd.documents.terms import terms_of
from hearthd.helper import BlockingHelper
from hearthd.protocol.attachments import Document, Page
from tests.documents.kit import docx, epub, odt, pptx, xlsx, zipped
from tests.pictures.kit import asking, file_part
from tests.web.conftest import browser, chromium  # noqa: F401


@pytest.fixture(scope="module")
def read():
    helper = BlockingHelper(decoder.__name__, 120)
    yield lambda data, name="file": helper.run(decoder.read_document, data, name)
    helper.close()


def text_of(document):
    assert not document.problem
    return "".join(page.text for page in document.pages).strip()


RAISED, SHIFTED = '<w:vertAlign w:val="superscript"/>', '<w:position w:val="-4"/>'
PAGE = (
    b"<!DOCTYPE html><style>p{}</style><nav>Menu</nav><p>3<sup>2</sup> is <b>nine</b></p><script>x()</script>"
)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (docx("3", (RAISED, "2"), " and H", (SHIFTED, "2"), "O"), "3² and H₂O"),
        (pptx("Sports day"), "Sports day"),
        (odt('10<text:span text:style-name="T1">3</text:span> litres'), "10³ litres"),
        (epub("<p>3<sup>2</sup> pigs</p>"), "3² pigs"),
        (rb"{\rtf1\ansi Caf\'e9 bill}", "Café bill"),
        (PAGE, "3² is **nine**"),
    ],
    ids=["Word", "PowerPoint", "OpenDocument", "EPUB", "RTF", "HTML"],
)
def test_a_file_becomes_its_text_whatever_its_name(read, data, text):
    assert text_of(read(data)) == text


@pytest.mark.parametrize(
    ("html", "ending"),
    [
        ("<table><tr><th>Item<th>Cost<tr><td><p>Gas<td>102</table>", "| --- | --- |\n| Gas | 102 |"),
        ("<ol><li>One<ul><li>Half</ul><li>Two</ol>", "1. One\n   * Half\n2. Two"),
        (
            "<table><tr><td colspan=2>9<td rowspan=3>Art<td>A<tr><td>1<td>0<td>B<tr><td>1<td>1</table>",
            "| 1 | 0 | Art | B |\n| 1 | 1 | Art |",
        ),
        ("<header>12</header><address>34</address>", "12\n\n34"),
    ],
    ids=["open cells", "open items", "spanned rows", "blocks"],
)
def test_a_web_page_is_read_as_a_browser_shows_it(read, html, ending):
    assert text_of(read(html.encode(), "page.html")).endswith(ending)


def test_a_workbook_keeps_its_sheets(read):
    pages = read(xlsx(March=["Rent", 900], April=["Gas", 40])).pages
    assert [(page.heading, re.findall("Rent|Gas", page.text)) for page in pages] == [
        ("March", ["Rent"]),
        ("April", ["Gas"]),
    ]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: docx("Cut short")[:200], "damaged"),
        (lambda: zipped({"notes.txt": "hello"}), "is an archive"),
        (lambda: zipped({"word/document.xml": bytes(300 << 20)}), "swells"),
    ],
    ids=["cut", "zip", "bomb"],
)
def test_a_bad_office_file_is_refused_with_its_cause(read, make, cause):
    assert cause in read(make()).problem


def test_what_a_browser_prints_is_read_as_it_looks(read, browser):  # noqa: F811
    rows = [
        ["", "Monday", "Tuesday", "Friday"],
        ["Morning", "Maths", "Art", "Music"],
        ["Afternoon", "", "Swimming", ""],
    ]
    table = "".join("<tr>" + "".join(f"<td style='padding:4px 20px'>{c}" for c in row) for row in rows)
    page = browser.new_page()
    page.set_content(
        "<p dir=rtl>שכר הדירה 900 שקלים לחודש</p><p>3<sup>2</sup> + 10<sup>3</sup> = ?</p>"
        f"<table>{table}</table>"
    )
    lines = text_of(read(page.pdf())).splitlines()
    assert {"שכר הדירה 900 שקלים לחודש", "3² + 10³ = ?", "| Afternoon |  | Swimming |  |"} <= set(lines)


def test_an_apps_file_is_read_once_and_never_in_the_models_process(home):
    def prompt(data):
        reply = home.http.post(
            "/apply-template", json={"messages": asking(file_part(data, "trip.docx"), "When?")}
        )
        return reply.json()

    assert "[File: trip.docx]\nOn Tuesday.\n[End of file]" in prompt(data := docx("On Tuesday."))["prompt"]
    [process] = home.children(decoder.__name__)
    process.kill()
    assert "On Tuesday." in prompt(data)["prompt"]
    assert not home.children(decoder.__name__) and not home.model_processes()[0].children()
    assert "'trip.docx' is damaged" in prompt(data[:200])["error"]["message"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["word ", "End. ", "\n", "\n\n", "語", "x", "# Head\n"]), st.integers(1, 400)
        ),
        max_size=12,
    )
)
def test_passages_lose_no_word_and_stay_small(runs):
    text = "".join(piece * count for piece, count in runs)
    passages = list(passages_of(Document((Page(text, 3),))))
    assert "".join("".join(each.text for each in passages).split()) == "".join(text.split())
    assert all(each.page == 3 and len(each.text.encode()) <= PASSAGE_BYTES * 1.5 for each in passages)


def test_each_passage_of_a_long_table_has_its_first_row():
    table = "Bills\n\n| Month | Rent |\n" + "".join(f"| month {at} | {at} |\n" for at in range(200))
    passages = list(passages_of(Document((Page(table),))))
    assert len(passages) > 3 and all(each.text.count("| Month | Rent |") == 1 for each in passages)


def test_terms_match_across_case_accents_and_scripts_without_spaces():
    assert terms_of("ŁÓDŹ's 保証期間") == ["lodz", "lodz0", "保証", "証期", "期間"]
