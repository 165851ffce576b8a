"""What one person leaves on a device that others use, and a page that must not go stale."""

import pytest
from playwright.sync_api import expect

from tests.household.kit import Device
from tests.web.tab import link


def sign_out(tab):
    tab.page.locator("#person").click()
    tab.button("Sign out").click()
    tab.in_dialog("Sign out").click()
    expect(tab.notices).to_contain_text("Open your link")


def test_back_does_not_give_a_draft_to_the_next_person(scripted, open_tab):
    tab = open_tab(link(scripted))
    tab.page.get_by_role("link", name="Temporary chat").click()
    tab.box.press_sequentially("a private draft")
    tab.page.goto(f"{scripted.url}/health")
    tab.page.goto(scripted.url)
    sign_out(tab.ready())
    tab.button("Sign in").click()
    tab.page.get_by_label("link or key").fill(link(scripted, second := Device(scripted)))
    tab.in_dialog("Sign in").click()
    expect(tab.page.locator("#person")).to_contain_text(second.person)
    tab.page.go_back()
    tab.page.go_back()
    expect(tab.page.locator("#person")).to_contain_text(second.person)
    assert tab.ready().box.input_value() == ""


def test_a_page_that_back_brings_out_of_memory_holds_nobody(scripted, open_tab):
    """Playwright switches that memory off, so the test sends the events that come with it."""
    tab = open_tab(link(scripted))
    tab.box.fill("a private draft")
    tab.page.evaluate("dispatchEvent(new PageTransitionEvent('pagehide', { persisted: true }))")
    expect(tab.box).to_have_count(0)
    sign_out(open_tab(scripted.url))
    tab.page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true }))")
    expect(tab.notices).to_contain_text("Open your link")
    assert "private" not in tab.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_link_opens_nothing_from_the_history_and_says_what_to_do(scripted, open_tab):
    admin = open_tab(link(scripted, Device(scripted, "--admin")))
    admin.button("Owner’s view").click()
    admin.page.get_by_role("tab", name="People").click()
    admin.button("Add a person").click()
    admin.page.get_by_label("Their name").fill("Invited")
    admin.button("Add").click()
    first = admin.page.get_by_label("link", exact=True).inner_text()
    admin.button("Done").click()
    admin.page.get_by_role("list", name="Invited").get_by_role("button", name="Replace link").click()
    admin.button("Add").click()
    second = admin.page.get_by_label("link", exact=True).inner_text()
    assert first != second and "hd-" not in admin.page.content()

    tab = open_tab(second, locale="en")
    tab.page.goto(second)  # While it is signed in, the old link is only a way to the page.
    expect(tab.ready().page.locator("#person")).to_contain_text("Invited")
    expect(tab.notices).to_be_empty()
    sign_out(tab)
    tab.page.goto(second)
    expect(tab.notices).to_contain_text("A link works only once. For a new one, choose Add a device")
    expect(admin.page.get_by_role("list", name="Invited")).to_have_count(0)


def test_a_sign_out_with_no_network_reaches_the_server_later(scripted, open_tab):
    tab = open_tab(link(scripted), locale="en")
    secret = tab.page.evaluate("JSON.parse(localStorage['hearthd.accounts']).list[0].key")
    tab.page.context.set_offline(True)
    tab.page.locator("#person").click()
    tab.button("Sign out").click()
    tab.in_dialog("Sign out").click()
    expect(tab.box).to_have_count(0)
    assert secret not in tab.page.evaluate("JSON.stringify(localStorage)")
    tab.page.context.set_offline(False)
    tab.until(lambda: scripted.http.get("/me", headers={"authorization": f"Bearer {secret}"}).is_error)


@pytest.mark.parametrize(
    ("what", "said"), [("key revoke", "Your chats are kept"), ("person remove", "holds no chats of yours")]
)
def test_a_device_that_is_locked_out_shows_no_chat_and_the_true_reason(scripted, open_tab, what, said):
    device = Device(scripted)
    device.store("c", "A private title", "a private question", "an answer")
    tab = open_tab(link(scripted, device))
    tab.chats.first.click()
    expect(tab.log).to_contain_text("a private question")
    scripted.cli(*what.split(), device.name if "key" in what else device.person).check_returncode()
    expect(tab.notices).to_contain_text(said)
    expect(tab.page.locator("body")).not_to_contain_text("private")


def test_the_page_follows_a_key_that_is_given_to_another_person(scripted, open_tab):
    device, other = Device(scripted), Device(scripted)
    device.store("c", "Before", "question")
    other.store("d", "After", "question")
    tab = open_tab(link(scripted, device))
    tab.chats.first.click()
    expect(tab.questions).to_have_count(1)
    scripted.cli("key", "set", device.name, "--person", other.person).check_returncode()
    expect(tab.page.locator("#person")).to_contain_text(other.person)
    expect(tab.chats).to_have_text(["After"])
    expect(tab.questions).to_have_count(0)
    expect(tab.notices).to_be_empty()


def test_a_link_for_ones_own_other_device_asks_first(scripted, open_tab):
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.page.goto(link(scripted, Device(scripted, person=device.person)))
    expect(tab.page.get_by_role("dialog")).to_contain_text("signed in as you already")
    tab.in_dialog("Cancel").click()
    tab.ready().button("Settings").click()
    expect(tab.page.get_by_role("listitem").filter(has_text="this device")).to_contain_text(device.name)


def test_a_search_with_no_server_says_so(scripted, open_tab):
    device = Device(scripted)
    device.store("c", "Herons", "question")
    tab = open_tab(link(scripted, device))
    expect(tab.chats).to_have_count(1)
    tab.page.route("**/chats?q=*", lambda route: route.abort())
    tab.page.get_by_label("Search chats").fill("pike")
    expect(tab.page.locator("#chats")).to_have_text(
        "Your chats cannot be searched while the server is out of reach."
    )
    tab.page.get_by_label("Search chats").fill("")
    expect(tab.chats).to_have_count(1)
