"""Libraries and sources on the page."""

import json

from playwright.sync_api import expect

from tests.documents.kit import WARRANTY, docx, manual
from tests.documents.search_engine import TIDES
from tests.household.kit import Device
from tests.web.tab import link


def upload(name, data):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": data}


def test_a_library_is_made_picked_and_cited(scripted, open_tab):
    scripted.say("In 2031.")
    tab = open_tab(link(scripted, device := Device(scripted)))
    page = tab.page
    expect(page.locator("#search-in")).to_be_hidden()
    assert not [each for each in tab.requests if each.url.endswith(("libraries.js", "sources.js"))]
    for name in ("Settings", "Open", "New library"):
        tab.button(name).click()
    page.get_by_label("Its name").fill("Manuals")
    tab.in_dialog("Save").click()
    page.locator("#library-files").set_input_files(
        [upload("boiler.pdf", manual()), upload("cut.docx", docx("x")[:99])]
    )
    expect(page.get_by_role("dialog", name="Manuals")).to_contain_text("It is damaged")
    expect(page.get_by_role("dialog", name="Manuals")).to_contain_text("1 file · 1 not read")
    page.reload()
    tab.button("Libraries").click()
    page.get_by_label("Manuals").check()
    tab.in_dialog("Use these").click()
    tab.ask("When does the warranty end?")
    page.reload()
    expect(tab.button("Manuals")).to_be_visible()
    tab.button("boiler.pdf page 41").click()
    expect(page.locator(".passage")).to_have_text(WARRANTY)
    page.evaluate("Object.defineProperty(navigator, 'pdfViewerEnabled', {value: false})")
    with page.expect_download() as saved:
        tab.in_dialog("Open the file").click()
    assert saved.value.suggested_filename == "boiler.pdf"
    tab.new_chat()
    expect(tab.button("Libraries")).to_be_visible()
    tab.button("Libraries").click()
    page.get_by_label("Manuals").check()
    tab.in_dialog("Use these").click()
    tab.ask("Who painted the Mona Lisa?")
    expect(tab.log).to_contain_text("No source fits")
    device.call("DELETE", f"/libraries/{device.get('/me')['libraries'][0]['id']}")
    expect(page.locator("#search-in")).to_be_hidden()
    expect(tab.notices).to_contain_text("Answers go without it")


def test_long_names_hide_no_page_number_and_fit_a_phone(scripted, open_tab):
    scripted.say("In 2031.")
    device, name = Device(scripted), "Manuals and letters for the house and for the garden shed"
    library = device.call("POST", "/libraries", {"name": name}).json()["id"]
    device.call("POST", f"/libraries/{library}/files", params={"name": f"{name}.pdf"}, content=manual())
    tab = open_tab(link(scripted, device), viewport={"width": 360, "height": 720})
    tab.until(lambda: device.get("/libraries")["libraries"][0]["passages"])
    tab.button("Libraries").click()
    tab.page.get_by_label(name).check()
    tab.in_dialog("Use these").click()
    tab.ask("When does the warranty end?")
    expect(tab.log.get_by_text("page 41")).to_be_in_viewport(ratio=0.99)
    expect(tab.button(name)).to_be_in_viewport(ratio=0.99)


def test_a_long_attachment_is_answered_from_passages_which_an_export_keeps(scripted, open_tab):
    scripted.say("In 2031.")
    tab = open_tab(link(scripted))
    tab.page.locator("#attach-input").set_input_files(upload("boiler.pdf", manual()))
    expect(tab.button("Remove boiler.pdf")).to_be_visible()
    tab.ask("When does the warranty end?")
    expect(tab.log).to_contain_text("The model read only 1 passage of boiler.pdf")
    tab.button("Settings").click()
    with tab.page.expect_download() as saved:
        tab.button("Export").click()
    other = open_tab(link(scripted), locale="en")
    other.button("Settings").click()
    other.page.locator("#import-file").set_input_files(saved.value.path())
    expect(other.chats).to_have_count(1)
    other.in_dialog("Cancel").click()
    other.chats.click()
    other.button("boiler.pdf page 41").click()
    expect(other.page.locator(".passage")).to_have_text(WARRANTY)
    other.page.go_back()
    expect(other.page.locator(".passage")).to_have_count(0)


def test_the_web_is_searched_only_with_the_switch_on_and_its_text_stays_text(
    start_scripted, open_tab, engine
):
    markup = "<img src=x onerror=alert(1)> **Noon**"
    engine.reply = 200, json.dumps({"results": [TIDES | {"content": markup}]}).encode(), 0
    server = start_scripted("--search-url", engine.url)
    server.say("At noon.")
    tab = open_tab(link(server))
    tab.ask("Hello")
    assert not engine.asked
    tab.button("Search the web").click()
    tab.ask("When is high tide?")
    tab.button("Tides example.org").click()
    expect(tab.page.locator(".passage")).to_have_text(markup)
    expect(tab.page.get_by_role("link", name=TIDES["url"])).to_have_attribute("rel", "noreferrer")
    tab.in_dialog("Done").click()
    tab.new_chat()
    expect(tab.button("Search the web")).to_have_attribute("aria-pressed", "false")


def test_a_switch_that_is_off_stays_off_for_try_again_and_for_another_version(
    start_scripted, open_tab, engine
):
    server = start_scripted("--search-url", engine.url)
    server.say("At noon.")
    device = Device(server)
    question = {"id": "q", "role": "user", "content": "When is high tide?"}
    failed = {"parent": "q", "role": "assistant", "state": "failed", "search": {"web": True, "done": True}}
    answers = [failed | {"id": "a", "created": 1}, failed | {"id": "b", "created": 2}]
    device.call(
        "POST", "/chats", {"id": "c", "leaf": "b", "messages": [question, *answers]}
    ).raise_for_status()
    tab = open_tab(link(server, device))
    tab.chats.click()
    switch = tab.button("Search the web")
    expect(switch).to_have_attribute("aria-pressed", "true")
    switch.click()
    tab.button("Previous version").click()
    expect(tab.log).to_contain_text("1/2")
    expect(switch).to_have_attribute("aria-pressed", "false")
    tab.button("Try again").click()
    expect(tab.answers).to_have_text("At noon.")
    assert not engine.asked
