"""Several people on one device, and the owner's view."""

from playwright.sync_api import expect

from tests.household.kit import Device
from tests.web.tab import link


def test_two_people_on_one_tablet(scripted, open_tab):
    scripted.say("Yes.")
    first, second = Device(scripted), Device(scripted)
    tab = open_tab(link(scripted, first))
    tab.configure(system="The first one's.")
    tab.ask("Private")
    tab.box.fill("a private draft")

    other = open_tab(link(scripted, second), ready=False)
    other.in_dialog("Sign in").click()
    expect(other.page.locator("#person")).to_contain_text(second.person)
    other.ready().ask("Other")
    expect(other.chats).to_have_text(["Other"])
    assert second.get("/me")["preferences"]["system"] == ""
    tab.page.reload()
    expect(tab.chats).to_have_text(["Private"])

    other.page.locator("#person").click()
    other.button("Switch").click()
    expect(other.chats).to_have_text(["Private"])
    other.page.locator("#person").click()
    other.button("Sign out").click()
    expect(other.page.locator("dialog[open]").last).to_contain_text("your only key")
    other.page.get_by_label("Revoke the key").check()
    other.in_dialog("Sign out").click()
    for each in (other, tab):
        expect(each.notices).to_contain_text("Open your link")
        expect(each.chats).to_have_count(0)
        stored = each.page.evaluate("JSON.stringify([localStorage, sessionStorage])")
        assert first.key not in stored and "private" not in stored
    assert first.call("GET", "/me").status_code in (401, 429)  # Other tests' wrong keys count here too.
    assert second.call("GET", "/me").status_code == 200


def test_old_chats_can_be_read_when_no_new_ones_are_kept(scripted, open_tab):
    device = Device(scripted)
    device.store("old", "Old", "question", "the old answer").raise_for_status()
    device.set("--storage", 0)
    tab = open_tab(link(scripted, device))
    expect(tab.page.locator("#title")).to_have_text("Temporary chat")
    tab.chats.first.click()
    expect(tab.log).to_contain_text("the old answer")
    tab.box.fill("More")
    tab.box.press("Enter")
    expect(tab.notices).to_contain_text("Use a temporary chat")


def test_a_bad_link_costs_nothing_and_a_revoked_key_is_explained(scripted, open_tab):
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.page.goto(link(scripted)[:-5])
    expect(tab.notices).to_contain_text("cut short")
    tab.page.reload()
    tab.ready().box.fill("kept")
    device.call("DELETE", f"/me/keys/{device.name}")
    expect(tab.notices).to_contain_text("no longer works. Ask whoever runs this server")
    tab.notices.get_by_role("button", name="Sign in").click()
    tab.page.get_by_label("link or key").fill(f" {link(scripted, Device(scripted, person=device.person))} ")
    tab.in_dialog("Sign in").click()
    expect(tab.notices).to_be_empty()


def test_the_owners_view_on_a_phone(start_scripted, open_tab, hub):
    server = start_scripted()
    server.say("secret " * 200, delay=0.03)
    guest = open_tab(link(server))
    expect(guest.button("Owner’s view")).to_be_hidden()
    assert not any("admin" in request.url for request in guest.requests)
    guest.send("secret")

    phone = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}
    tab = open_tab(link(server, Device(server, "--admin")), **phone)
    view = tab.page.locator("#admin")
    tab.button("Chat list").tap()
    tab.button("Owner’s view").tap()
    view.get_by_role("tab", name="People").tap()
    tab.button("Add a person").tap()
    tab.page.get_by_label("Their name").fill("<Kid>")
    tab.page.get_by_label("It is an app").check()
    tab.button("Add").tap()
    expect(tab.page.get_by_role("alert").last).to_contain_text("cannot name")
    tab.page.get_by_label("Their name").fill("Kid")
    tab.button("Add").tap()
    kid = {"authorization": "Bearer " + tab.page.get_by_label("key", exact=True).inner_text()}
    tab.button("Done").tap()
    view.get_by_role("list", name="Kid").get_by_role("button", name="Rules").tap()
    tab.page.get_by_label("Tokens a day").fill("10")
    tab.button("Save").tap()
    expect(view).to_contain_text("10 tokens a day")
    assert [server.chat("hi", kid).status_code for _ in range(2)] == [200, 429]
    tab.button("Revoke Kid").tap()
    tab.in_dialog("Revoke").tap()
    expect(tab.button("Revoke Kid")).to_have_count(0)

    view.get_by_role("tab", name="Now").tap()
    expect(view).to_contain_text("Writing:")
    expect(view).not_to_contain_text("secret")
    guest.button("Stop").click()
    view.get_by_role("tab", name="Models").tap()
    tab.button("Add a model").tap()
    tab.button("Another, by its name").tap()
    tab.page.get_by_label("Hugging Face").fill("o/m-GGUF")
    tab.button("Download").tap()
    added = view.get_by_role("listitem").filter(has_text="o/m-GGUF")
    added.get_by_role("button", name="Load").tap()
    expect(added).to_contain_text("of RAM")
    tab.button("Remove o/m-GGUF").tap()
    tab.in_dialog("Remove").tap()
    expect(added).to_have_count(0)
    view.get_by_role("tab", name="Usage").tap()
    expect(view.get_by_role("row", name="Kid")).to_contain_text("25")
    assert view.locator("section").evaluate("node => node.scrollWidth") == 390
