"""What was sent goes once, and what was typed stays."""

import pytest
from playwright.sync_api import expect

from tests.household.kit import Device
from tests.web.tab import link

STORED = "JSON.stringify([localStorage, sessionStorage])"


@pytest.fixture
def device(scripted):
    scripted.say("Yes.")
    return Device(scripted)


def waiting_tab(server, device, open_tab, text):
    tab = open_tab(link(server, device))
    tab.page.route("**/answers", lambda route: route.abort())
    tab.send(text)
    expect(tab.notices).to_contain_text("Not sent yet")
    return tab


def test_a_message_outlasts_its_tab_and_takes_nothing_that_was_typed_after_it(scripted, device, open_tab):
    tab = waiting_tab(scripted, device, open_tab, "Hello")
    tab.box.fill("and half a")
    tab.page.close()
    tab = open_tab(scripted.url)
    expect(tab.box).to_have_value("")
    tab.until(lambda: device.titles() == ["Hello"])
    tab.chats.click()
    expect(tab.questions).to_have_text(["Hello"])
    expect(tab.box).to_have_value("and half a")


def test_stop_takes_a_waiting_message_back_and_new_chat_is_still_new(scripted, device, open_tab):
    tab = waiting_tab(scripted, device, open_tab, "Helo")
    tab.button("Stop").click()
    expect(tab.box).to_have_value("Helo")
    tab.page.unroute_all()
    tab.new_chat()
    expect(tab.box).to_have_value("")
    expect(tab.page.locator("#chats")).to_have_text("Not sentHelo")
    tab.chats.click()
    expect(tab.box).to_have_value("Helo")
    tab.ask("Hello")
    assert device.titles() == ["Hello"]


def test_a_refused_message_comes_back_with_its_reason(scripted, device, open_tab):
    tab = waiting_tab(scripted, device, open_tab, "First")
    tab.box.fill("Second")
    device.set("--hours", "none")
    tab.page.reload()
    tab.page.unroute_all()
    expect(tab.notices).to_contain_text("Not sent. The server's owner has given you no hours")
    expect(tab.box).to_have_value("First\n\nSecond")
    assert device.titles() == []


def test_a_rename_and_a_pin_show_at_once_and_reach_the_server_later(scripted, device, open_tab):
    device.store("c", "Old", "question")
    tab = open_tab(link(scripted, device))
    tab.page.route("**/chats/c", lambda route: route.abort())
    tab.chats.hover()
    tab.button("Rename").click()
    tab.page.keyboard.type("New\n")
    tab.button("Pin or share").click()
    tab.button("Pin").click()
    tab.page.reload()
    expect(tab.page.locator("#chats")).to_have_text("PinnedNew")
    tab.page.unroute_all()
    tab.until(lambda: device.get("/chats/c")["pinned"])
    assert device.titles() == ["New"]


def test_an_edit_outlasts_a_reload_and_leaves_nothing_behind(scripted, device, open_tab):
    tab = open_tab(link(scripted, device))
    tab.ask("Hello")
    tab.button("Edit").click()
    tab.page.get_by_label("Your text").fill("Hello all")
    tab.page.reload()
    expect(tab.page.get_by_label("Your text")).to_have_value("Hello all")
    tab.button("Cancel").click()
    assert "Hello" not in tab.page.evaluate(STORED)


def test_send_stays_in_reach_on_a_short_screen_with_notices(scripted, device, open_tab):
    device.set("--hours", "none")
    tab = open_tab(link(scripted, device), viewport={"width": 195, "height": 340})
    tab.send("Hello\n" * 8)
    expect(tab.notices.locator(".notice")).to_have_count(2)
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)


def test_messages_that_are_sent_beside_an_open_edit_follow_each_other(scripted, device, open_tab):
    tab = open_tab(link(scripted, device))
    tab.ask("One")
    tab.button("Edit").click()
    tab.ask("Two")
    tab.ask("Three")
    tab.button("Cancel").click()
    tab.page.reload()
    expect(tab.questions).to_have_text(["One", "Two", "Three"])


def test_a_stopped_message_that_had_arrived_is_not_left_in_the_box_too(scripted, device, open_tab):
    tab = open_tab(link(scripted, device))
    tab.page.route("**/chats/**", lambda route: route.abort())
    tab.page.reload()
    tab.page.route("**/answers", lambda route: (route.fetch(), route.abort()))
    tab.send("Once")
    expect(tab.notices).to_contain_text("Not sent yet")
    tab.button("Stop").click()
    expect(tab.box).to_have_value("Once")
    expect(tab.notices).not_to_contain_text("Not sent yet")
    tab.page.unroute_all()
    expect(tab.questions).to_have_text(["Once"])
    expect(tab.box).to_have_value("")


def test_a_link_that_is_declined_leaves_a_temporary_chat_as_it_was(scripted, device, open_tab):
    tab = open_tab(link(scripted, device))
    tab.page.get_by_role("link", name="Temporary chat").click()
    expect(tab.page.locator("#title")).to_have_text("Temporary chat")
    tab.box.fill("Fleeting")
    tab.page.goto(link(scripted))
    tab.in_dialog("Cancel").click()
    expect(tab.box).to_have_value("Fleeting")
