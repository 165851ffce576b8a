"""A person's chats: listed, searched, exported, and shared between devices."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.household.kit import Device
from tests.web.tab import link


def import_file(tab, content, result):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": data}
    tab.page.locator("#import-file").set_input_files(file)
    expect(tab.page.get_by_role("dialog").get_by_role("status")).to_contain_text(result)


def test_list_search_rename_delete_export_and_import(scripted, open_tab):
    tab = open_tab(link(scripted))
    scripted.say("Try **crêpes**.")
    tab.page.locator("#attach-input").set_input_files(
        {"name": "eggs.txt", "mimeType": "text/plain", "buffer": b"Six"}
    )
    tab.ask("Dinner")
    tab.box.fill("a draft")
    tab.new_chat()
    expect(tab.box).to_have_value("")
    scripted.say("Go north.")
    tab.ask("Holiday")
    expect(tab.chats).to_have_text(["Holiday", "Dinner"])
    tab.page.keyboard.press("Control+k")
    tab.page.keyboard.type("CREPES")
    tab.page.keyboard.press("Enter")
    expect(tab.chats).to_have_text(["Dinner"])
    expect(tab.box).to_have_value("a draft")

    tab.chats.hover()
    tab.button("Rename").click()
    tab.page.keyboard.type("Supper\n")
    expect(tab.page.locator("#title")).to_have_text("Supper")
    assert tab.page.title() == "hearthd"
    expect(tab.chats).to_be_focused()
    tab.page.get_by_role("searchbox").fill("")
    tab.button("Settings").click()
    with tab.page.expect_download() as download:
        tab.button("Export").click()
    exported = download.value.path().read_bytes()
    assert json.loads(exported)["version"] == 2 and not re.search(rb"hd-[0-9a-f]{48}", exported)
    tab.button("Cancel").click()

    tab.chats.last.hover()
    tab.button("Delete").click()
    tab.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(tab.questions).to_have_count(0)
    tab.page.reload()
    expect(tab.chats).to_have_text(["Holiday"])

    tab.button("Settings").click()
    import_file(tab, exported, "Imported 1 chat.")
    import_file(tab, exported, "already here")
    tab.button("Cancel").click()
    expect(tab.chats).to_have_text(["Holiday", "Supper"])
    tab.chats.last.click()
    expect(tab.answers.locator("strong")).to_have_text("crêpes")
    expect(tab.log).to_contain_text("eggs.txt")


def test_bad_files_import_nothing_and_no_file_brings_its_own_html(scripted, open_tab):
    def export(*messages, version=1):
        good = {"id": "good", "title": "Good", "messages": [{"id": "q", "role": "user", "content": "hi"}]}
        chats = [good, {"id": "a&b", "title": "Other", "updated": 1, "messages": list(messages)}]
        return {"format": "hearthd-chats", "version": version, "chats": chats}

    answer = {"id": "a", "role": "assistant", "content": "*true*", "html": "<p>forged</p>"}
    tab = open_tab(link(scripted))
    tab.button("Settings").click()
    import_file(tab, b"\xff not JSON", "not an export of hearthd")
    import_file(tab, export(answer | {"parent": "a"}), "damaged")
    import_file(tab, export(answer, version=3), "newer version")
    import_file(tab, export(None), "damaged")
    question = {"id": "z", "role": "user", "content": "no time, and an id that sorts last"}
    import_file(tab, export(question, answer | {"parent": "z"}), "Imported 2 chats.")
    tab.button("Cancel").click()
    tab.chats.filter(has_text="Other").click()
    expect(tab.answers.locator("em")).to_have_text("true")


def test_two_devices_follow_each_other_and_keep_each_others_settings(scripted, open_tab):
    scripted.say("Yes.")
    person = Device(scripted)
    left = open_tab(link(scripted, person))
    left.button("Settings").click()
    left.button("Add a device").click()
    left.button("Add").click()
    expect(left.page.get_by_role("img", name="QR code")).to_be_visible()
    right = open_tab(left.page.get_by_label("link", exact=True).inner_text(), locale="en")
    left.button("Done").click()
    right.configure(most=50)
    left.page.get_by_label("About you").fill("Be brief.")
    left.button("Save").click()
    left.ask("start")
    assert {"system": "Be brief.", "length": 50}.items() <= person.get("/me")["preferences"].items()

    right.chats.click()
    right.box.fill("right's draft")
    right.button("Edit").click()
    right.page.get_by_label("Your text").fill("half an edit")
    left.ask("from the left")
    expect(right.page.get_by_label("Your text")).to_have_value("half an edit")
    right.button("Cancel").click()
    right.page.reload()
    expect(right.questions).to_have_text(["start", "from the left"])
    expect(right.box).to_have_value("right's draft")
    left.chats.hover()
    left.button("Delete").click()
    left.in_dialog("Delete").click()
    expect(right.questions).to_have_count(0)


def test_a_temporary_chat_is_not_listed_and_ends_when_it_is_left(scripted, open_tab):
    scripted.say("Yes.")
    person = Device(scripted)
    tab = open_tab(link(scripted, person))
    tab.page.get_by_role("link", name="Temporary chat").click()
    expect(tab.page.get_by_text("not saved anywhere")).to_be_visible()
    tab.ask("fleeting")
    tab.box.fill("fleeting draft")
    assert "fleeting" not in tab.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    path = "/chats/" + tab.page.url.partition("#chat=")[2]
    assert person.get(path)["title"] == "fleeting" and person.titles() == []
    tab.new_chat()
    tab.until(lambda: person.call("GET", path).status_code == 404)


def test_deleting_a_chat_stops_its_answer_for_good(scripted, open_tab):
    scripted.say("word " * 300, delay=0.05)
    tab = open_tab(link(scripted))
    tab.send("hi")
    expect(tab.answers).to_contain_text("word")
    tab.chats.hover()
    tab.button("Delete").click()
    tab.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(tab.questions).to_have_count(0)
    scripted.wait_idle()
    assert " cancelled " in [line for line in scripted.log.splitlines() if "/answers" in line][-1]
    tab.page.reload()
    expect(tab.page.locator("#chats")).to_have_text("Your chats will appear here.")


@pytest.mark.slow
def test_a_chat_keeps_the_model_that_was_picked_for_it(start_scripted, open_tab):
    server = start_scripted()
    server.say("Yes.")
    tab = open_tab(link(server))
    picker = tab.page.get_by_role("combobox", name="Model")
    expect(picker).to_be_disabled()
    tab.ask("First")
    server.cli("model", "add", "tiny", "--name", "second", "--ctx", 300)
    expect(picker.locator("option")).to_have_text(["tiny", "second"])
    tab.new_chat()
    picker.select_option("second")
    tab.ask("Second")
    expect(tab.page.locator("#context")).to_contain_text("of 300 tokens")
    assert [body["model"] for body in tab.posted("/answers")] == ["tiny", "second"]
    tab.page.reload()
    tab.chats.last.click()
    expect(picker).to_have_value("tiny")
    tab.new_chat()
    expect(picker).to_have_value("second")


def test_a_long_chat_opens_at_its_end_and_all_of_it_can_be_shown(scripted, open_tab):
    device = Device(scripted)
    device.store("long", "Long", *(f"text {number}" for number in range(100)))
    tab = open_tab(link(scripted, device))
    tab.chats.click()
    expect(tab.answers.last).to_be_in_viewport()
    expect(tab.questions.first).to_have_text("text 40")
    tab.button("Show earlier messages").click()
    expect(tab.questions).to_have_text([f"text {number}" for number in range(0, 100, 2)])
    expect(tab.button("Show earlier messages")).to_be_hidden()


def test_the_first_load_is_small(scripted, open_tab):
    tab = open_tab(link(scripted), locale="en")
    files = {request.url: request for request in tab.requests if request.resource_type != "fetch"}
    sent = sum(request.sizes()["responseBodySize"] for request in files.values())
    unpacked = sum(len(request.response().body()) for request in files.values())
    assert 20_000 < sent < 100_000 and unpacked < 200_000
