"""Whatever a reader of a file sees is in its text, is a scan, or is named as unread."""

import base64
import io
from email.message import EmailMessage

import pytest
from PIL import Image

from hearthd import limits
from hearthd.documents import decoder
from hearthd.documents.passages import passages_of
from hearthd.errors import HearthError
from hearthd.helper import BlockingHelper
from hearthd.protocol.attachments import Attachment, Page, Scan
from tests.documents import marked_kit as marked
from tests.documents.binary_kit import compound
from tests.documents.marked_kit import MARK, marks_in, picture
from tests.pictures.kit import pdf, saved

MAKERS = [
    marked.word,
    marked.excel,
    marked.powerpoint,
    marked.open_text,
    marked.open_spreadsheet,
    marked.open_slides,
    marked.rtf,
    marked.book,
    marked.web_page,
    marked.old_word,
    marked.old_excel,
    marked.outlook,
    marked.contact,
    marked.calendar,
]


@pytest.fixture(scope="module")
def helper():
    helper = BlockingHelper(decoder.__name__, 120)
    yield helper
    helper.close()


@pytest.fixture
def read(helper):
    return lambda data, name="file": helper.run(decoder.read_document, data, name)


def text_of(document):
    assert not document.problem
    return "".join(page.text for page in document.pages)


def mail_with(*attachments):
    mail = EmailMessage()
    mail["Subject"] = "Réservation"
    mail.set_content("Total: 90 €", cte="base64")
    for name, data in attachments:
        mail.add_attachment(data, "application", "octet-stream", filename=name)
    return mail


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("is_attached", [False, True], ids=["alone", "in a mail"])
def test_every_marked_word_is_given(read, make, is_attached):
    data = make()
    marks = marks_in(data)
    document = read(mail_with(("file", data)).as_bytes() if is_attached else data)
    text = text_of(document)
    assert len(marks) > 2
    assert set(MARK.findall(text)) == marks
    assert not document.unread
    if "zqticked" in marks:
        assert "☒zqticked" in text.replace(" ", "")
        assert "☐zqunticked" in text.replace(" ", "")
    if "zqspan" in marks:
        assert "| zqspan | zqlower |" in text


@pytest.mark.parametrize("make", [marked.old_word, marked.rtf])
def test_old_formats_keep_raised_digits(read, make):
    assert "10⁴" in text_of(read(make()))


def test_a_mail_gives_the_words_of_each_part_and_no_encoding(read):
    mail = EmailMessage()
    for header in ("From", "To", "Cc", "Subject"):
        mail[header] = f"Zoë zq{header.lower()} <a@example.com>"
    mail.set_content("Open this mail in a browser.")
    mail.add_alternative("<p>zqbody café</p>", "html", charset="cp1252", cte="quoted-printable")
    mail.add_alternative(marked.calendar().decode(), "calendar", cte="base64")
    mail.add_attachment(mail_with(("inner.pdf", pdf("zqdeep"))))
    document = read(mail.as_bytes())
    text = text_of(document)
    expected = {"zqfrom", "zqto", "zqcc", "zqsubject", "zqbody", "zqdeep"} | marks_in(marked.calendar())
    assert set(MARK.findall(text)) == expected
    assert all(words in text for words in ("Zoë zqfrom", "café", "Réservation", "90 €"))
    assert "=" not in text
    assert not any(page.number for page in document.pages)


def test_a_mails_photos_and_scans_are_handed_on_and_bad_attachments_are_named(read):
    photo = picture(kind="JPEG")
    scan = saved(Image.new("RGB", (600, 800)), "PDF")
    mail = mail_with(
        ("photo.jpg", photo),
        ("pixel.png", picture(1, 1)),
        ("logo.png", picture(200, 80)),
        ("scan.pdf", scan),
        ("cut.pdf", scan[:100]),
        ("locked.pdf", pdf("secret", user_password="1")),
        ("tool.bin", bytes(range(256)) * 20),
    )
    document = read(mail.as_bytes())
    assert "90 €" in text_of(document)
    assert [page.inner for page in document.pages if page.scan] == [Scan(photo), Scan(scan, 1)]
    assert document.unread == [
        "a picture, in 2 places",  # Until OCR has read them.
        "the picture logo.png",
        "the attachment cut.pdf",
        "the locked attachment locked.pdf",
        "the attachment tool.bin",
    ]


def test_a_memo_is_not_taken_for_a_mail(read):
    memo = "From: Ada\nTo: Ben\nRoom: 4\n\nHello"
    assert text_of(read(memo.encode(), "memo.txt")) == memo


def test_a_phones_contact_is_decoded(read):
    card = b"BEGIN:VCARD\nVERSION:2.1\nFN;CHARSET=UTF-8;ENCODING=QUOTED-PRINTABLE:=5A=6F=\n=C3=AB\n"
    card += b"TEL;CELL:123\nPHOTO;ENCODING=BASE64;JPEG:AAAA\n BBBB\n\nnonsense\nEND:VCARD\n"
    document = read(card)
    assert text_of(document).strip() == "Contact\nName: Zoë\nPhone (cell): 123"
    assert set(document.unread) == {"1 picture", "1 damaged line"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("DTSTART;TZID=Europe/Paris:20260302T093000", "Starts: Monday 2 March 2026 09:30 Europe/Paris"),
        ("DTEND;VALUE=DATE:20260303", "Ends: Monday 2 March 2026"),
        ("RRULE:FREQ=MONTHLY;BYDAY=-1FR", "Repeats: monthly, on the last Friday"),
        ("DESCRIPTION:Bring sho\n es\\, socks", "Description: Bring shoes, socks"),
    ],
)
def test_an_event_is_given_in_words(read, line, words):
    calendar = f"BEGIN:VCALENDAR\nBEGIN:VEVENT\n{line}\nEND:VEVENT\nEND:VCALENDAR"
    assert words in text_of(read(calendar.encode())).splitlines()


def pasted(text, data):
    return f"{text} ![](data:image/png;base64,{base64.b64encode(data).decode()})".encode()


def in_word(text, data):
    return marked.word_file(marked.paragraph(text), {("image", "picture.png"): data})


@pytest.mark.parametrize("make", [pasted, in_word])
def test_a_picture_is_a_scan_without_text_and_is_counted_with_it(read, make):
    alone = read(make("Receipt", picture()))
    assert [page.inner for page in alone.pages if page.scan] == [Scan(picture())]
    illustrated = read(make("The stopcock is under the sink. " * 9, picture()))
    assert illustrated.unread == ["1 picture"]
    assert not illustrated.scans
    assert "base64" not in text_of(illustrated)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP"])
def test_a_file_that_is_a_picture_is_one_scan(read, kind):
    assert read(picture(40, 40, kind)).pages == (Page("", scan=True),)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_end(helper, progressive):
    Image.effect_noise((320, 240), 60).convert("RGB").save(
        file := io.BytesIO(), "JPEG", progressive=progressive
    )
    whole = file.getvalue()

    def pixels(data):
        return helper.run(decoder.read_picture, Attachment(data, True), 10**6)

    assert pixels(whole[:-2]) == pixels(whole)
    with pytest.raises(HearthError, match="damaged"):
        pixels(whole[: len(whole) // 2])


def test_a_locked_workbook_is_called_locked(read):
    assert "is locked" in read(compound({"EncryptionInfo": b"\4", "EncryptedPackage": b"\1"})).problem


def test_a_huge_sheet_is_refused_for_its_cells(read):
    rows = ("<row>" + "<c><v>1</v></c>" * 8 + "</row>") * 100_000
    problem = read(marked.workbook(f"<sheetData>{rows}</sheetData>")).problem
    assert f"over {limits.SPREADSHEET_CELLS:,} cells" in problem


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("title", ["", "Spending, 2026\n\n", "Account{0}123{0}{0}\n"])
def test_each_passage_of_a_csv_has_the_columns_names(read, delimiter, title):
    amount = '"1,50"' if delimiter == "," else "1,50"
    rows = [["Date", "Payee", "Out", "In"], *[["2 March", "Grocer", amount, ""]] * 100]
    text = title.format(delimiter) + "\r\n".join(map(delimiter.join, rows))
    document = read(text.encode(), "spending.csv")
    passages = [each.text for each in passages_of(document) if "Grocer" in each.text]
    assert len(passages) > 2
    assert all("| Date | Payee | Out | In |" in passage for passage in passages)
    assert text_of(document).count("| 2 March | Grocer | 1,50 |  |") == 100
