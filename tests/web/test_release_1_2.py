"""What release 1.2's page stored in a browser still opens."""

import json

from playwright.sync_api import expect

from tests.household.kit import Device
from tests.release_1_1.test_promises import within
from tests.release_1_2 import surface
from tests.release_1_2.test_promises import HERE, old_file, recorded
from tests.web.tab import link
from tests.web.test_chats import import_file
from tests.web.test_release_1_1 import FILL


def test_its_sign_ins_draft_and_pin_are_still_there(start_server, tiny_model, open_tab, tmp_path):
    old_file("hearthd.db", tmp_path / "home/state", tiny_model)
    server = start_server(None, name="home")
    tab = open_tab(f"{server.url}/health", ready=False)
    tab.page.evaluate(FILL, json.loads((HERE / "page.json").read_text().replace("SERVER", server.url)))
    tab.page.goto(server.url)
    expect(tab.ready().box).to_have_value("Half a thought")
    tab.page.locator("#person").click()
    tab.in_dialog("Switch").click()
    tab.page.get_by_label("PIN", exact=True).fill(surface.PIN)
    tab.in_dialog("Unlock").click()
    expect(tab.chats).to_have_text([chat["title"] for chat in recorded("state")["holdings"]["chats"]])


def test_its_export_file_imports_whole(scripted, open_tab):
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, (HERE / "export.json").read_bytes(), "Imported 1 chat.")
    assert within(recorded("state")["holdings"]["chats"], surface.holdings(scripted, device.headers)["chats"])
