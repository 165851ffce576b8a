"""Scans and photos of paper, read by the real OCR models."""

import pytest
from PIL import Image, ImageDraw, ImageFont

from hearthd import extras
from hearthd.documents import index, indexer, ocr
from tests.documents.kit import found, library_named, places
from tests.documents.test_libraries import follow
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


def test_a_script_that_cannot_be_read_is_named_and_not_guessed():
    image = Image.new("RGB", (900, 300), "white")
    font = ImageFont.truetype("DejaVuSans.ttf", 30)
    lines = "Договор аренды квартиры\nЖилец платит ежемесячно\nЗалог возвращается при выезде"
    ImageDraw.Draw(image).multiline_text((40, 40), lines, "black", font, spacing=30)
    text, unread = ocr.read(saved(image, "JPEG"))
    assert not text
    assert "script" in unread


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
