"""Text, files and models reach the screen and the model as the person meant them."""

import base64
import json
import os

from playwright.sync_api import expect

from tests.documents.kit import docx
from tests.household.kit import Device
from tests.pictures.kit import noise, write_projector
from tests.tiny_models import write_tiny
from tests.web.tab import link
from tests.web.test_chats import import_file

LEFT_OF = """(node, words) => {
  const [walker, lefts] = [document.createTreeWalker(node, NodeFilter.SHOW_TEXT), {}];
  for (let text; (text = walker.nextNode()); )
    for (const word of words.filter((each) => text.data.includes(each))) {
      const [range, at] = [new Range(), text.data.indexOf(word)];
      range.setStart(text, at), range.setEnd(text, at + word.length);
      lefts[word] = range.getBoundingClientRect().left;
    }
  return words.toSorted((a, b) => lefts[a] - lefts[b]);
}"""


def file(name, data, kind="text/plain"):
    return {"name": name, "mimeType": kind, "buffer": data}


def test_code_and_phone_numbers_keep_their_direction_in_hebrew(scripted, open_tab):
    device, text = Device(scripted), "iPhone שלי כתוב `C#` התקשרו +972 50 123 4567 מחר"
    device.store("c", "Title", text.replace("`C#` ", ""), text)
    tab = open_tab(link(scripted, device))
    tab.chats.first.click()
    expect(tab.answers.locator("code")).to_have_text("C#")
    from_left = ["מחר", "+972", "50", "4567", "C", "#", "שלי", "iPhone"]
    assert tab.answers.evaluate(LEFT_OF, sorted(from_left)) == from_left
    from_left = [word for word in from_left if word not in "C#"]
    assert tab.questions.evaluate(LEFT_OF, sorted(from_left)) == from_left


def test_each_file_that_cannot_be_attached_is_named_when_it_is_picked(scripted, open_tab):
    device = Device(scripted)
    device.set("--storage", "100K")
    tab = open_tab(link(scripted, device))
    large = [file(f"large{number}.txt", b"x" * 200_000) for number in range(2)]
    tab.page.locator("#attach-input").set_input_files(
        large + [file(f"note{number}.txt", b"x") for number in range(64)]
    )
    expect(tab.notices).to_contain_text("Not attached: note62.txt, note63.txt.")
    expect(tab.page.locator("#attached .faulty")).to_contain_text(
        [f"large{at}.txtYour chats" for at in range(2)]
    )


def test_each_damaged_file_is_marked_on_its_chip_even_in_mid_answer(scripted, open_tab):
    scripted.say("word " * 300, delay=0.05)
    tab = open_tab(link(scripted))
    tab.send("hi")
    expect(tab.answers).to_contain_text("word")
    picked = [file("good.txt", b"Six"), file("cut.png", noise(1)[:200]), file("cut.pdf", b"%PDF-1.7 cut")]
    tab.page.locator("#attach-input").set_input_files([*picked, file("blank.docx", docx(""))])
    marked = tab.page.locator("#attached li:has(> small)")
    expect(marked).to_contain_text(["'cut.png' is damaged", "'cut.pdf' is damaged", "Not read: all of it"])
    tab.button("Stop").click()
    tab.send("What?")
    expect(tab.notices).to_contain_text("First remove cut.png, cut.pdf.")
    scripted.say("Yes.")
    for name in ("cut.png", "cut.pdf"):
        tab.button(f"Remove {name}").click()
    tab.ask("What?")
    expect(tab.answers.last).to_have_text("Yes.")


def export_of(*sizes):
    """As the Export button lays it out, with a file of each size in one chat."""
    files = [{"name": f"{size}.txt", "data": base64.b64encode(os.urandom(size)).decode()} for size in sizes]
    chat = {"id": "c", "title": "Title", "messages": [{"id": "q", "role": "user", "files": files}]}
    return f'{{"format": "hearthd-chats", "version": 2, "chats": [\n{json.dumps(chat)}\n]}}\n'.encode()


def test_an_import_that_is_cut_short_or_too_large_leaves_nothing(scripted, open_tab):
    device = Device(scripted)
    device.set("--storage", "300K")
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, export_of(100)[:-4], "damaged")
    import_file(tab, export_of(200_000, 200_001), "no room")
    assert device.get("/me")["storage"]["used"] < 1000
    import_file(tab, json.dumps(json.loads(export_of(100)), indent=1).encode()[:-30], "damaged")
    import_file(tab, export_of(200_000), "Imported 1 chat.")


def test_pictures_and_prompts_across_a_change_of_model(start_scripted, open_tab, tmp_path):
    (tmp_path / "seeing").mkdir()
    write_projector("gemma3", tmp_path / "seeing/mmproj.gguf")
    server = start_scripted("--ctx", 2048)
    server.say("Yes.")
    seeing = write_tiny("sliding", tmp_path / "seeing/m.gguf")
    server.cli("model", "add", seeing, "--name", "eyes", "--system-prompt", "x" * 300).check_returncode()
    device = Device(server)
    tab = open_tab(link(server, device))
    picker, blind = tab.page.locator("#model"), server.http.get("/v1/models").json()["data"][0]["id"]
    expect(picker.locator("[value=eyes]")).to_have_text("eyes · sees pictures")
    tab.configure(system="y" * 200)
    tab.page.locator("#attach-input").set_input_files(file("a.png", noise(1), "image/png"))
    expect(tab.page.locator("#attached .faulty")).to_contain_text("cannot see a picture")

    picker.select_option("eyes")
    expect(tab.page.locator("#attached .faulty")).to_have_count(0)
    tab.page.reload()
    expect(picker).to_have_value("eyes")
    tab.ask("What is this?")
    expect(tab.log.locator(".model").last).to_have_text("eyes")
    [chat] = device.get("/chats")["chats"]
    assert device.settled(chat["id"])["messages"][-1]["used"] > 500
    assert server.metric("encoded_tiles_total") > 0

    picker.select_option(blind)
    expect(tab.notices).to_contain_text("and gets at most the text in them. Pick eyes")
    device.set("--models", "eyes")
    expect(picker).to_have_value("eyes")
    expect(tab.notices).to_contain_text("tiny is not available here, so eyes answers.")
    tab.button("OK").click()
    expect(tab.notices).to_be_empty()
    device.set("--system-prompt", "z" * 100)
    assert device.ask("ruled", "Hi")["used"] > 400
