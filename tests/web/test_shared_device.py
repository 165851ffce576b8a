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
    tab.page.locator("#person").click()
    tab.page.get_by_label("link or key").fill(link(scripted, second := Device(scripted)))
    tab.in_dialog("Sign in").click()
    expect(tab.page.locator("#person")).to_contain_text(second.person)
    tab.page.go_back()
    tab.page.go_back()
    expect(tab.page.locator("#person")).to_contain_text(second.person)
    assert tab.ready().box.input_value() == ""


def test_text_typed_before_a_sign_in_goes_to_that_person_and_nobody_after(scripted, open_tab):
    tab = open_tab(link(scripted)[:-5], ready=False)
    expect(tab.notices).to_contain_text("cut short")
    tab.send("typed early")
    expect(tab.notices).to_contain_text("Not sent.")
    tab.page.goto(link(scripted))
    expect(tab.ready().box).to_have_value("typed early")
    sign_out(tab)
    expect(tab.box).to_have_value("")
    assert "typed early" not in tab.page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_text_typed_while_the_scripts_load_is_kept(scripted, open_tab):
    tab, held = open_tab(link(scripted)), []
    tab.page.route("**/main.js", lambda route: held.append(route))
    tab.page.reload(wait_until="commit")
    tab.box.fill("on a slow network")
    tab.until(lambda: held)
    held[0].continue_()
    expect(tab.ready().box).to_have_value("on a slow network")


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
    assert device.key in tab.page.evaluate("JSON.stringify(localStorage)")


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
