"""What the page of release 1.0 left in a browser, and the file that it exported."""

import json

from playwright.sync_api import expect

from tests.household.kit import Device
from tests.release_1_0.test_promises import HERE, recorded
from tests.web.tab import link
from tests.web.test_chats import import_file

TITLES = ["Holiday", "Don’t forget the crêpes"]
FILL = """async ({ localStorage: small, ...stores }) => {
    Object.assign(localStorage, small);
    const request = indexedDB.open("hearthd", 1);
    request.onupgradeneeded = () => {
        for (const [name, keyPath] of [["chats", "id"], ["messages", ["chat", "id"]]]) {
            const store = request.result.createObjectStore(name, { keyPath });
            stores[name].forEach((record) => store.put(record));
        }
    };
    await new Promise((resolve) => (request.onsuccess = resolve));
    request.result.close();
}"""


def assert_whole(device):
    for old in recorded("export")["chats"]:
        new = device.get(f"/chats/{old['id']}")
        assert (new["title"], new["leaf"], new["updated"]) == (old["title"], old["leaf"], old["updated"])
        assert new["messages"] == [
            {name: value for name, value in each.items() if value} for each in old["messages"]
        ]


def test_its_chats_stay_readable_and_move_only_when_asked(scripted, open_tab):
    device, old_key = Device(scripted), recorded("state")["secrets"]["phone"]
    stored = (HERE / "page.json").read_text().replace("SERVER", scripted.url).replace(old_key, device.key)
    tab = open_tab(f"{scripted.url}/health", ready=False)
    tab.page.evaluate(FILL, json.loads(stored))
    tab.page.goto(scripted.url)
    expect(tab.ready().chats).to_have_text(TITLES)
    tab.button("Not now").click()
    tab.page.get_by_role("searchbox").fill("don't crepes")
    tab.page.wait_for_function("() => document.querySelectorAll('#chats a').length === 1")
    tab.chats.click()
    expect(tab.log).to_contain_text("2/2")
    expect(tab.box).to_be_hidden()
    assert device.titles() == [] and device.get("/me")["preferences"]["system"] == ""

    tab.page.get_by_role("searchbox").fill("")
    tab.button("Move…").click()
    tab.page.get_by_label("Holiday").uncheck()
    tab.in_dialog("Move").click()
    expect(tab.box).to_be_visible()
    assert device.titles() == TITLES[1:]
    tab.page.reload()
    tab.ready().button("Move…").click()
    tab.page.get_by_label("system prompt").check()
    tab.in_dialog("Move").click()
    expect(tab.button("Move…")).to_have_count(0)
    expect(tab.chats).to_have_text(TITLES)
    assert_whole(device)
    assert {"system": "Be brief.", "length": 6}.items() <= device.get("/me")["preferences"].items()


def test_its_chats_are_named_by_export_and_leave_another_tab_when_they_are_moved(scripted, open_tab):
    tab = open_tab(link(scripted))
    tab.page.evaluate(FILL, recorded("page") | {"localStorage": {}})
    tab.page.reload()
    other = open_tab(scripted.url)
    other.chats.first.click()
    expect(other.box).to_be_hidden()
    tab.button("Settings").click()
    tab.button("Export").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text("It leaves out 2 chats")
    tab.in_dialog("Cancel").click()
    tab.button("Move…").click()
    tab.in_dialog("Move").click()
    expect(other.button("Move…")).to_have_count(0)
    expect(other.questions).to_have_count(0)


def test_its_export_file_imports_whole(scripted, open_tab):
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.button("Settings").click()
    import_file(tab, (HERE / "export.json").read_bytes(), "Imported 2 chats.")
    assert_whole(device)
