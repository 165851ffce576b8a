"""Scans and photos of paper, read by the real OCR models."""

import io
from email.message import EmailMessage

import pypdf
import pytest
from PIL import Image, ImageDraw, ImageFont
from pypdf.annotations import Text

from hearthd import extras
from hearthd.documents import index, indexer, ocr
from tests.documents.kit import found, indexed, library_named, places
from tests.documents.test_libraries import follow
from tests.harness import wait_until
from tests.household.kit import Device, new_id
from tests.pictures.kit import asking, b64, file_part, noise, picture_part, saved

RECEIPT = (("Corner Hardware Store", ""), ("Hammer", "12.50"), ("Garden hose", "31.99"), ("Total", "44.49"))


def receipt(turn=0):
    image = Image.new("RGB", (640, 360), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(30)
    for row, (item, amount) in enumerate(RECEIPT):
        draw.text((40, 40 + 70 * row), item, "black", font)
        draw.text((600, 40 + 70 * row), amount, "black", font, anchor="ra")
    return image.rotate(turn, Image.Resampling.BICUBIC, expand=True, fillcolor="white")


@pytest.mark.parametrize("turn", [7, 90, 180])
def test_a_turned_receipts_lines_keep_their_amounts(turn):
    text, unread = ocr.read(saved(receipt(turn), "JPEG"))
    lines = [line.replace("|", " ").split() for line in text.splitlines() if "---" not in line]
    assert list(filter(None, lines)) == [f"{item} {amount}".split() for item, amount in RECEIPT]
    assert not unread


def printed(*lines):
    image = Image.new("RGB", (1000, 80 + 60 * len(lines)), "white")
    font = ImageFont.truetype("DejaVuSans.ttf", 30)
    ImageDraw.Draw(image).multiline_text((40, 40), "\n".join(lines), "black", font, spacing=30)
    return saved(image, "JPEG")


ENGLISH = [f"Clause {number} is about the garden." for number in range(1, 9)]


@pytest.mark.parametrize(
    ("lines", "clauses"),
    [
        (["Договор аренды квартиры", "Жилец платит ежемесячно", "Залог возвращается при выезде"], 0),
        (["Thời hạn hợp đồng là một năm", "Tiền thuê được trả hàng tháng"], 0),
        ([*ENGLISH, "Жилец платит ежемесячно до пятого числа"], 8),
    ],
)
def test_a_script_that_cannot_be_read_is_named_and_not_guessed(lines, clauses):
    text, unread = ocr.read(printed(*lines))
    assert [line[:6] for line in text.splitlines() if line] == ["Clause"] * clauses
    assert "script" in unread


def test_a_mails_scans_keep_their_names_and_comments_and_a_short_photo_is_read(home):
    scan = pypdf.PdfWriter(clone_from=io.BytesIO(saved(receipt(), "PDF")))
    scan.add_annotation(0, Text(rect=(0, 0, 20, 20), text="Already paid"))
    scan.write(annotated := io.BytesIO())
    mail = EmailMessage()
    mail["From"] = "shop@example.org"
    mail["Subject"] = "Papers"
    mail.set_content("See these.")
    mail.add_attachment(annotated.getvalue(), "application", "pdf", filename="scan.pdf")
    mail.add_attachment(printed("WiFi: Home5G"), "image", "jpeg", filename="photo.jpg")
    home.chat(asking(file_part(mail.as_bytes(), "a.eml"), "What is here?")).raise_for_status()
    expected = ["Attachment: scan.pdf", "44.49", "Already paid", "Attachment: photo.jpg", "WiFi: Home5G"]
    assert sorted(expected, key=home.last_prompt.index) == expected


def test_a_long_scan_holds_up_no_other_change_and_stops_when_it_is_deleted(home, tmp_path):
    (tmp_path / "old.txt").write_text("The plumber comes on Monday.")
    ann = Device(home)
    library = follow(home, ann, tmp_path, files=1)
    receipt().save(tmp_path / ".long.pdf", save_all=True, append_images=[receipt()] * 200)
    (tmp_path / ".long.pdf").rename(tmp_path / "long.pdf")
    wait_until(lambda: library_named(ann, library["name"])["files"] == 2)
    (tmp_path / "old.txt").unlink()
    (tmp_path / "new.txt").write_text("The roofer comes on Friday.")
    wait_until(lambda: found(ann, library, "roofer") and not found(ann, library, "plumber"))
    assert not found(ann, library, "hammer")
    (tmp_path / "long.pdf").unlink()
    assert indexed(ann, library["name"], 1)["passages"] == 1


def test_a_library_reads_scans_and_photos_and_passes_over_other_pictures(home, tmp_path):
    receipt().save(tmp_path / "scan.pdf")
    receipt(90).save(tmp_path / "photo.jpg")
    (tmp_path / "holiday.png").write_bytes(noise(1))
    ann = Device(home)
    library = follow(home, ann, tmp_path)
    assert not library_named(ann, library["name"])["problems"]
    assert set(found(ann, library, "garden hose")) == {("scan.pdf", 1), ("photo.jpg", None)}
    answer = ann.ask(new_id(), "What did the hammer cost?", libraries=[library["id"]])
    assert places(answer)
    assert "12.50" in answer["search"]["sources"][0]["text"]


def test_without_the_extra_a_scan_names_the_command_and_is_read_once_it_is_there(tmp_path, monkeypatch):
    (folder := tmp_path / "papers").mkdir()
    receipt().save(folder / "scan.pdf")
    path = tmp_path / "index.db"
    with monkeypatch.context() as without:
        without.setattr(extras, "is_installed", lambda extra: False)
        waiting = indexer.scan(path, bytes(folder), ()).waiting
        indexer.add(path, [indexer.File(bytes(folder), *waiting[0])])
        assert not indexer.scan(path, bytes(folder), ()).waiting
    with index.reading(path) as library:
        [(problem,)] = library.db.execute("SELECT problem FROM files")
    assert extras.install_command("ocr") in problem
    assert indexer.scan(path, bytes(folder), ()).waiting == waiting


def test_a_model_that_cannot_see_answers_from_a_picture_in_every_dialect(start_server, real_model):
    server = start_server(real_model, "--ctx", 2048)
    photo = saved(receipt())
    question = "What is the total on this receipt?"
    source = {"type": "base64", "media_type": "image/png", "data": b64(photo)}
    data_url = f"data:image/png;base64,{b64(photo)}"
    responses_parts = [
        {"type": "input_image", "image_url": data_url},
        {"type": "input_text", "text": question},
    ]
    ollama = {"stream": False, "options": {"temperature": 0, "num_predict": 40}}
    greedy = {"temperature": 0, "max_tokens": 40}
    scan = file_part(saved(receipt(), "PDF"), "scan.pdf")
    for path, body in (
        ("/v1/chat/completions", {"messages": asking(picture_part(photo), question), **greedy}),
        ("/v1/chat/completions", {"messages": asking(scan, question), **greedy}),
        ("/v1/messages", {"messages": asking({"type": "image", "source": source}, question), **greedy}),
        ("/v1/responses", {"input": asking(*responses_parts), "temperature": 0, "max_output_tokens": 40}),
        (
            "/api/chat",
            {"messages": [{"role": "user", "content": question, "images": [b64(photo)]}], **ollama},
        ),
    ):
        assert "44.49" in server.http.post(path, json={"model": "any", **body}).text, path
    ann = Device(server)
    ann.call("PATCH", "/me/preferences", {"temperature": 0, "length": 40})
    chat = new_id()
    file = ann.attach(chat, "receipt.png", photo).json()
    answer = ann.ask(chat, question, files=[file["id"]])
    assert "44.49" in answer["content"]
    assert "cannot see" in answer["search"]["unread"][0]
