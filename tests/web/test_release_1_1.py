"""What the page of release 1.1 left in a browser, and the file that it exported."""

import json

from playwright.sync_api import expect

from tests.household.kit import Device
from tests.release_1_1 import surface
from tests.release_1_1.test_promises import HERE, old_state, recorded, within
from tests.web.tab import link
from tests.web.test_chats import import_file

FILL = "(areas) => Object.entries(areas).forEach(([area, values]) => Object.assign(window[area], values))"


def test_its_sign_ins_and_draft_are_still_there(start_server, tiny_model, open_tab, tmp_path):
    old_state(tmp_path / "home", tiny_model)
    server = start_server(None, name="home")
    tab = open_tab(f"{server.url}/health", ready=False)
    tab.page.evaluate(FILL, json.loads((HERE / "page.json").read_text().replace("SERVER", server.url)))
    tab.page.goto(server.url)
    expect(tab.ready().chats).to_have_text([chat["title"] for chat in recorded("state")["holdings"]["chats"]])
    expect(tab.box).to_have_value("Half a thought")
    tab.page.locator("#person").click()
    tab.in_dialog("Switch").click()
    expect(tab.page.locator("#person")).to_contain_text("Child")
    expect(tab.ready().chats).to_have_count(0)


def test_its_export_file_imports_whole(scripted, open_tab):
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, (HERE / "export.json").read_bytes(), "Imported 2 chats.")
    old, new = recorded("state")["holdings"], surface.holdings(scripted, device.key)
    assert all(within(old[part], new[part]) for part in ("chats", "files", "found"))
