"""Files as people send them, through the real child process."""

import io
import struct
import zlib

import numpy as np
import pypdf
import pytest
from PIL import Image
from pypdf.annotations import FreeText
from pypdf.generic import NameObject, TextStringObject

from hearthd.errors import HearthError
from hearthd.protocol.attachments import Attachment
from hearthd.runtime.attachments.decoder import Order
from hearthd.runtime.attachments.reader import _Decoding
from tests.pictures.kit import pdf, saved, word

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@pytest.fixture(scope="module")
def decode():
    decoding = _Decoding()
    decoding._deadline = float("inf")  # It stands for many requests.
    yield lambda data, name="", pixels=10**6: decoding.decode(Order(Attachment(data, not name, name), pixels))
    decoding.close()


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
        (pdf("secret", user_password="1"), "a.pdf", "'a.pdf' is locked"),
        (pdf("cut")[:300], "a.pdf", "damaged"),
        (pdf(*"x" * 1001), "a.pdf", "over 1000 pages"),
        (bytes(range(256)) * 20, "a.bin", "neither a PDF nor text"),
        (b"word " * 500_000, "a.txt", "over 2,000,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(decode, data, name, cause):
    with pytest.raises(HearthError, match=cause):
        decode(data, name)


def test_a_document_keeps_its_name_and_page_numbers_even_if_only_printing_is_locked(decode):
    for data in (
        pdf("Rent 900", "Gas 40"),
        pdf("Rent 900", "Gas 40", user_password="", owner_password="bank"),
    ):
        assert (
            "".join(decode(data, "bills.pdf"))
            == "[File: bills.pdf]\n[Page 1]\nRent 900\n[Page 2]\nGas 40\n[End of file]"
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_in_the_encodings_that_editors_write(decode, encoding):
    text = "Le café coûte très cher à Paris, mais la crème brûlée est délicieuse.\r\n"
    assert decode(text.encode(encoding), "a.txt")[1] == text


def test_a_scan_becomes_pictures_or_is_refused(decode):
    scan = saved(halves(), "PDF", save_all=True, append_images=[halves(BLUE, RED)])
    assert [corners(part)[1] for part in decode(scan, "scan.pdf") if not isinstance(part, str)] == [RED, BLUE]
    with pytest.raises(HearthError, match="use a model that can see"):
        decode(scan, "scan.pdf", pixels=0)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("½ cup\n¼ tsp", "utf-8"),
        ("£1 £2 £3 £4", "utf-8"),
        ("", "utf-8"),
        ("Rent,£900", "cp1252"),
        ("21°C", "cp1252"),
        ("Miete;900 €\nGebühr;4 €", "cp1252"),
        ("Привет, как дела?", "cp1251"),
        ("Such files start with %PDF-1.7", "utf-8"),
    ],
)
def test_short_texts_are_not_misread(decode, text, encoding):
    assert decode(text.encode(encoding), "a.txt")[1] == text


def written(writer):
    writer.write(out := io.BytesIO())
    return out.getvalue()


def test_a_scan_is_shown_as_it_looks_though_it_is_stamped_turned_and_in_strips(decode):
    writer = pypdf.PdfWriter(io.BytesIO(pdf("Scanned with a phone")))
    for colour, bottom in ((RED, 400), (BLUE, 0)):
        strip = pypdf.PdfReader(io.BytesIO(saved(Image.new("RGB", (600, 400), colour), "PDF"))).pages[0]
        writer.pages[0].merge_translated_page(strip, 0, bottom)
    writer.pages[0].rotate(180)
    _, text, picture, _ = decode(written(writer), "scan.pdf")
    assert (text, corners(picture)[1:]) == ("[Page 1]\nScanned with a phone", (BLUE, RED))
    assert "is a scan" in "".join(decode(written(writer), "scan.pdf", pixels=0))


def test_a_form_keeps_its_answers(decode):
    writer = pypdf.PdfWriter(io.BytesIO(pdf("Order")))
    writer.add_annotation(0, FreeText(text="Urgent", rect=(0, 0, 50, 50)))
    field = writer.add_annotation(0, {"/Subtype": "/Widget", "/Rect": [0, 0, 9, 9]})
    field.update({NameObject("/T"): TextStringObject("Colour"), NameObject("/V"): TextStringObject("Green")})
    assert decode(written(writer), "form.pdf")[1] == "[Page 1]\nOrder\nUrgent\nColour: Green"


def test_a_large_phone_photo_with_faulty_exif_is_upright(decode):
    entries = struct.pack(">HHIHH", 274, 3, 1, 6, 0) + struct.pack(">HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)
    [picture] = decode(saved(halves(size=(9248, 6936)), "JPEG", exif=exif))
    assert corners(picture) == ((866, 1154), RED, BLUE)
