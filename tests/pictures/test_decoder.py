"""Files as people send them, through the real child process."""

import io
import struct
import zlib

import numpy as np
import pypdf
import pytest
from PIL import Image
from pypdf.annotations import FreeText
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject, RectangleObject, TextStringObject

from hearthd.api.common.attachments import checked_attachment
from hearthd.documents import decoder
from hearthd.errors import HearthError
from hearthd.helper import BlockingHelper
from hearthd.protocol.attachments import Attachment
from tests.pictures.kit import pdf, saved, word

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@pytest.fixture(scope="module")
def decode():
    """A picture gives its pixels. A document gives each page's text, and then its pixels if it is a scan."""
    helper = BlockingHelper(decoder.__name__, 120)

    def decode(data, name=""):
        if not name:
            return [helper.run(decoder.read_picture, Attachment(data, True), 10**6)]
        document, parts = helper.run(decoder.read_document, data, name), []
        if document.problem:
            raise HearthError(document.problem)
        for page in document.pages:
            scan = Attachment(data, True, page=page.number)
            parts += [page.text, helper.run(decoder.read_picture, scan, 10**6)] if page.scan else [page.text]
        return parts

    yield decode
    helper.close()


def halves(left=RED, right=BLUE, mode="RGB", size=(200, 100)):
    image = Image.new(mode, size, right)
    image.paste(left, (0, 0, size[0] // 2, size[1]))
    return image


def corners(pixels):
    rows = np.frombuffer(pixels.rgb, np.uint8).reshape(pixels.height, pixels.width, 3)
    return (pixels.width, pixels.height), *(
        tuple(int(c) for c in np.round(rows[at] / 255) * 255) for at in ((5, 5), (-5, -5))
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "HEIF"])
def test_a_photo_is_turned_upright(decode, kind):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif").register_heif_opener()
    (exif := Image.Exif())[274] = 6
    [picture] = decode(saved(halves(), kind, exif=exif.tobytes()))
    assert corners(picture) == ((100, 200), RED, BLUE)


@pytest.mark.parametrize(
    ("image", "kind", "colours"),
    [
        (halves((0, 0, 0, 0), (*BLUE, 255), "RGBA"), "PNG", (WHITE, BLUE)),
        (halves((0, 0, 0, 0), (*BLUE, 255), "RGBA"), "GIF", (WHITE, BLUE)),
        (halves().convert("CMYK"), "JPEG", (RED, BLUE)),
        (
            Image.fromarray(np.tile(np.array([60000, 9000], np.uint16).repeat(100), (100, 1))),
            "PNG",
            (WHITE, (0, 0, 0)),
        ),
        (halves(1, 0, "1"), "PNG", (WHITE, (0, 0, 0))),
    ],
)
def test_every_colour_mode_comes_out_as_it_looks(decode, image, kind, colours):
    assert corners(*decode(saved(image, kind))) == ((200, 100), *colours)


def test_a_picture_is_scaled_to_the_budget_and_a_sliver_is_padded(decode):
    assert corners(*decode(saved(halves(size=(4000, 3000)), "JPEG"))) == ((1154, 866), RED, BLUE)
    assert [(each.width, each.height) for each in decode(saved(halves(size=(1000, 1))))] == [(1000, 20)]


def claiming(width, height):
    data = saved(halves())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "name", "cause"),
    [
        (word("cut")[:3000], "", "damaged"),
        (b"<svg/>", "", "not JPEG, PNG"),
        (claiming(30000, 30000), "", "over 64 megapixels"),
        (pdf("secret", user_password="1"), "a.pdf", "is locked"),
        (pdf("cut")[:300], "a.pdf", "damaged"),
        (pdf(*"x" * 1001), "a.pdf", "over 1000 pages"),
        (bytes(range(256)) * 20, "a.bin", "neither a document nor text"),
        (b"word " * 500_000, "a.txt", "over 2,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(decode, data, name, cause):
    with pytest.raises(HearthError, match=cause):
        decode(data, name)


def test_a_document_keeps_its_pages_even_if_only_printing_is_locked(decode):
    assert decode(pdf("Rent 900", "Gas 40", user_password="", owner_password="bank"), "a.pdf") == [
        "Rent 900",
        "Gas 40",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_in_the_encodings_that_editors_write(decode, encoding):
    text = "Le café coûte très cher à Paris, mais la crème brûlée est délicieuse.\r\n"
    assert decode(text.encode(encoding), "a.txt") == [text]


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
def test_each_page_of_a_scan_becomes_a_picture(decode, kind):
    scan = saved(halves(), kind, save_all=True, append_images=[halves(BLUE, RED)])
    assert [corners(part)[1] for part in decode(scan, "scan") if not isinstance(part, str)] == [RED, BLUE]


@pytest.mark.parametrize("kind", ["AVIF", "BMP"])
def test_what_browsers_and_scanners_save_is_read(decode, kind):
    assert corners(*decode(saved(halves(), kind))) == ((200, 100), RED, BLUE)


def test_white_writing_on_a_clear_ground_is_laid_on_black(decode):
    assert corners(*decode(saved(halves((*WHITE, 255), (0, 0, 0, 0), "RGBA"))))[1:] == (WHITE, (0, 0, 0))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("½ cup\n¼ tsp", "utf-8"),
        ("£1 £2 £3 £4", "utf-8"),
        ("", "utf-8"),
        ("\x1b[31mERROR\x1b[0m Küche\n\x1b[32mINFO\x1b[0m ready", "utf-8"),
        ("Rent,£900", "cp1252"),
        ("21°C", "cp1252"),
        ("Miete;900 €\nGebühr;4 €", "cp1252"),
        ("Привет, как дела?", "cp1251"),
        ("Položka;Částka\nNájemné za březen;12 500 Kč", "cp1250"),
        ("Opłata za mieszkanie;Źródło ciepła i światło", "cp1250"),
        ("Şubat ayı kirası ödendi, doğalgaz faturası bekliyor", "cp1254"),
        ("Ενοίκιο Μαρτίου;Λογαριασμός ρεύματος", "cp1253"),
        ("שכר דירה לחודש מרץ;חשבון חשמל", "cp1255"),
        ("Such files start with %PDF-1.7", "utf-8"),
    ],
)
def test_short_texts_are_not_misread(decode, text, encoding):
    assert decode(text.encode(encoding), "a.txt") == [text]


def written(writer):
    writer.write(out := io.BytesIO())
    return out.getvalue()


def test_a_scan_is_shown_as_it_looks_though_it_is_stamped_turned_and_in_strips(decode):
    writer = pypdf.PdfWriter(io.BytesIO(pdf("Scanned with a phone")))
    for colour, bottom in ((RED, 400), (BLUE, 0)):
        strip = pypdf.PdfReader(io.BytesIO(saved(Image.new("RGB", (600, 400), colour), "PDF"))).pages[0]
        writer.pages[0].merge_translated_page(strip, 0, bottom)
    writer.pages[0].rotate(180)
    text, picture = decode(written(writer), "scan.pdf")
    assert (text, corners(picture)[1:]) == ("Scanned with a phone", (BLUE, RED))


def drawn(writer, content):
    (stream := DecodedStreamObject()).set_data(content.encode())
    writer.pages[0].replace_contents(stream)
    return written(writer)


def placed(*cells):
    content = "\n".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in cells)
    return drawn(pypdf.PdfWriter(io.BytesIO(pdf(""))), content)


def test_amounts_stay_under_their_headings_and_columns_of_prose_stay_apart(decode):
    table = placed(
        *((50, 700, "Date"), (200, 700, "Out"), (350, 700, "In")),
        *((50, 680, "Monday"), (200, 680, "900.00"), (50, 660, "Friday"), (350, 660, "250.00")),
    )
    rows = ["| Date | Out | In |", "| Monday | 900.00 |  |", "| Friday |  | 250.00 |"]
    assert decode(table, "statement.pdf")[0].splitlines() == rows
    lines = ["The rent was raised", "in the spring of 2020", "The roof was mended", "in the autumn"]
    prose = placed(*((50 + 250 * (at // 2), 700 - 12 * (at % 2), line) for at, line in enumerate(lines)))
    assert decode(prose, "report.pdf")[0].split() == " ".join(lines).split()


def test_a_scan_that_was_fitted_to_the_paper_is_still_one(decode):
    writer = pypdf.PdfWriter(io.BytesIO(pdf("")))
    scan = pypdf.PdfReader(io.BytesIO(saved(halves(size=(150, 200)), "PDF"))).pages[0]
    (form := DecodedStreamObject()).set_data(scan.get_contents().get_data())
    form[NameObject("/Subtype")] = NameObject("/Form")
    form[NameObject("/BBox")] = RectangleObject((0, 0, 150, 200))
    form[NameObject("/Resources")] = scan["/Resources"].clone(writer)
    forms = DictionaryObject({NameObject("/Scan"): writer._add_object(form)})
    writer.pages[0]["/Resources"][NameObject("/XObject")] = forms
    data = drawn(writer, "q 4 0 0 4 0 0 cm /Scan Do Q BT /F 9 Tf 280 30 Td (1 of 1) Tj ET")
    assert corners(decode(data, "scan.pdf")[1])[1:] == (RED, BLUE)


@pytest.mark.parametrize(
    ("data", "label", "is_picture"),
    [
        (word("hi"), {"name": "upload", "media_type": "application/octet-stream"}, True),
        (pdf("hi"), {"picture": True}, False),
        (pdf("hi"), {"name": "IMG_1.jpg"}, False),
    ],
    ids=["unlabelled", "in a picture's place", "misnamed"],
)
def test_a_files_first_bytes_count_for_more_than_its_label(data, label, is_picture):
    assert checked_attachment(data, **label).is_picture == is_picture


def test_a_form_keeps_its_answers(decode):
    writer = pypdf.PdfWriter(io.BytesIO(pdf("Order")))
    writer.add_annotation(0, FreeText(text="Urgent", rect=(0, 0, 50, 50)))
    field = writer.add_annotation(0, {"/Subtype": "/Widget", "/Rect": [0, 0, 9, 9]})
    field.update({NameObject("/T"): TextStringObject("Colour"), NameObject("/V"): TextStringObject("Green")})
    assert decode(written(writer), "form.pdf") == ["Order\nUrgent\nColour: Green"]


def test_a_large_phone_photo_with_faulty_exif_is_upright(decode):
    entries = struct.pack(">HHIHH", 274, 3, 1, 6, 0) + struct.pack(">HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)
    [picture] = decode(saved(halves(size=(9248, 6936)), "JPEG", exif=exif))
    assert corners(picture) == ((866, 1154), RED, BLUE)
