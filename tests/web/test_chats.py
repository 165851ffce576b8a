"""Conversations in the browser's storage."""

import json

from playwright.sync_api import expect

from tests.harness import KEY
from tests.web.tab import link


def import_file(tab, content, result):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    file = {"name": "chats.json", "mimeType": "application/json", "buffer": data}
    tab.page.locator("#import-file").set_input_files(file)
    expect(tab.page.locator("#backup-result")).to_contain_text(result)


def test_list_search_rename_delete_export_and_import(scripted, open_tab):
    tab = open_tab(link(scripted))
    scripted.say("Try **crêpes**.")
    tab.ask("Dinner")
    tab.box.fill("a draft")
    tab.new_chat()
    expect(tab.box).to_have_value("")
    scripted.say("Go north.")
    tab.ask("Holiday")
    expect(tab.chats).to_have_text(["Holiday", "Dinner"])
    tab.page.keyboard.press("Control+k")
    tab.page.keyboard.type("CREPES")
    expect(tab.chats).to_have_text(["Dinner"])
    tab.chats.click()
    expect(tab.box).to_have_value("a draft")

    tab.chats.hover()
    tab.button("Rename").click()
    tab.page.keyboard.type("Supper\n")
    expect(tab.page).to_have_title("Supper · hearthd")
    expect(tab.chats).to_be_focused()
    tab.page.get_by_role("searchbox").fill("")
    tab.button("Settings").click()
    with tab.page.expect_download() as download:
        tab.button("Export").click()
    exported = download.value.path().read_bytes()
    assert json.loads(exported)["version"] == 1 and KEY.encode() not in exported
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


def test_bad_files_import_nothing_and_no_file_brings_its_own_html(scripted, open_tab):
    def export(*messages, version=1):
        good = {"id": "good", "title": "Good", "messages": [{"id": "q", "role": "user", "content": "hi"}]}
        chats = [good, {"id": "a&b", "title": "Other", "updated": 1, "messages": list(messages)}]
        return {"format": "hearthd-chats", "version": version, "chats": chats}

    answer = {"id": "a", "role": "assistant", "content": "*true*", "html": "<p>forged</p>"}
    tab = open_tab(link(scripted))
    tab.button("Settings").click()
    import_file(tab, b"\xff not JSON", "not a hearthd export")
    import_file(tab, export(answer | {"parent": "a"}), "damaged")
    import_file(tab, export(answer, version=2), "newer version")
    import_file(tab, export(None), "damaged")
    question = {"id": "z", "role": "user", "content": "no time, and an id that sorts last"}
    import_file(tab, export(question, answer | {"parent": "z"}), "Imported 2 chats.")

    # Neither that nor a message whose parent was never saved may spoil the next export.
    orphan = answer | {"chat": "good", "parent": "unsaved", "created": 5}
    tab.page.evaluate("(message) => import('/web/store.js').then((s) => s.saveMessage(message))", orphan)
    with tab.page.expect_download() as download:
        tab.button("Export").click()
    chats = json.loads(download.value.path().read_bytes())["chats"]
    parents = [[(message["id"], message["parent"]) for message in chat["messages"]] for chat in chats]
    assert parents == [[("z", None), ("a", "z")], [("q", None), ("a", None)]]
    tab.button("Cancel").click()
    tab.chats.filter(has_text="Other").click()
    expect(tab.answers.locator("em")).to_have_text("true")


def test_two_tabs_do_not_overwrite_each_other(scripted, open_tab):
    scripted.say("Yes.")
    left = open_tab(link(scripted))
    left.ask("start")
    right = open_tab(left.page.url)
    expect(right.answers).to_have_text(["Yes."])
    right.box.fill("right's draft")
    left.ask("from the left")
    expect(right.questions).to_have_text(["start", "from the left"])
    right.page.reload()
    expect(right.box).to_have_value("right's draft")

    # A frozen tab hears nothing, and writes from what it last knew.
    right.page.evaluate("import('/web/store.js').then((store) => { store.otherTabs.onmessage = null })")
    expect(right.answers).to_have_count(2)
    left.ask("left again")
    right.ask("right, unaware")
    left.page.reload()
    expect(left.questions.last).to_have_text("right, unaware")
    left.button("Previous version").click()
    expect(left.questions).to_have_text(["start", "from the left", "left again"])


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
    assert " cancelled " in [line for line in scripted.log.splitlines() if "completions" in line][-1]
    tab.page.reload()
    expect(tab.page.locator("#chats")).to_have_text("Your chats will appear here.")


def test_a_newer_database_is_left_alone_and_chatting_goes_on(scripted, open_tab):
    scripted.say("Still here.")
    tab = open_tab(link(scripted))
    tab.page.evaluate(
        "new Promise((resolve) => { indexedDB.open('hearthd', 2).onsuccess = () => resolve() })"
    )
    tab.ask("hi")
    expect(tab.answers).to_have_text(["Still here."])
    expect(tab.notices).to_contain_text("newer version")


def test_a_chat_keeps_the_model_that_was_picked_for_it(start_server, tiny_model, embedding_model, open_tab):
    server = start_server(tiny_model, "--embedding-model", embedding_model, "--max-tokens", 5)
    tab = open_tab(link(server))
    picker = tab.page.get_by_role("combobox", name="Model")
    expect(picker).to_be_disabled()
    tab.ask("First")
    server.cli("model", "add", "tiny", "--name", "second", "--ctx", 300)
    tab.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(picker.locator("option")).to_have_text(["tiny", "second"])
    tab.new_chat()
    picker.select_option("second")
    tab.ask("Second")
    expect(tab.page.locator("#context")).to_contain_text("of 300 tokens")
    assert [body["model"] for body in tab.posted("/v1/chat/completions")] == ["tiny", "second"]
    tab.page.reload()
    tab.chats.last.click()
    expect(picker).to_have_value("tiny")
    tab.new_chat()
    expect(picker).to_have_value("second")
