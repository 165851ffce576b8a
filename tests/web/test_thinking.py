"""The Think switch, Answer now and Remember."""

import pytest
from playwright.sync_api import expect

from tests.harness import SCRIPTED_APP, Server
from tests.household.kit import Device
from tests.web.tab import link

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "
    "{% if enable_thinking %}<think>{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("thinker")
    (folder / "template.jinja").write_text(TEMPLATE)
    flags = ("--ctx", 8192, "--chat-template-file", folder / "template.jinja")
    running = Server(folder, tiny_model, *flags, command=SCRIPTED_APP)
    yield running
    assert running.stop() == 0


def test_each_chat_has_its_own_switch_which_is_off_at_first_and_follows_it_to_other_devices(
    thinker, open_tab
):
    thinker.say("Yes.")
    device = Device(thinker)
    tab = open_tab(link(thinker, device))
    expect(tab.page.locator("#model")).to_contain_text("can think")
    expect(tab.button("Think")).to_have_attribute("aria-pressed", "false")
    tab.ask("One")
    assert thinker.last_prompt.endswith("assistant: ")

    thinker.say("Hm.</think>Yes.")
    tab.button("Think").click()
    tab.page.reload()
    expect(tab.ready().button("Think")).to_have_attribute("aria-pressed", "true")
    tab.ask("Two")
    expect(tab.log.locator("summary").last).to_have_text("Reasoning")

    other = open_tab(link(thinker, device), viewport={"width": 390, "height": 700})
    other.page.goto(tab.page.url)
    expect(other.button("Think")).to_have_attribute("aria-pressed", "true")
    tab.new_chat()
    expect(tab.button("Think")).to_have_attribute("aria-pressed", "false")


def test_a_model_that_cannot_switch_has_no_switch_and_no_label(scripted, open_tab):
    tab = open_tab(link(scripted))
    expect(tab.button("Think")).to_have_count(0)
    expect(tab.page.locator("#model")).not_to_contain_text("think")


def test_answer_now_is_there_only_while_the_model_thinks(thinker, open_tab):
    thinker.say("x " * 3000, delay=0.02)
    tab = open_tab(link(thinker))
    tab.button("Think").click()
    tab.send("Why?")
    tab.button("Answer now").click()
    expect(tab.answers).to_contain_text("x x")
    expect(tab.button("Answer now")).to_have_count(0)
    tab.button("Stop").click()
    tab.wait()


def test_remember_adds_an_edited_line_to_about_you_for_every_later_chat(thinker, open_tab):
    thinker.say("Yes.")
    device = Device(thinker)
    tab = open_tab(link(thinker, device))
    tab.ask("Remember that I like <b>tea</b>\nvery much")
    device.call("PATCH", "/me/preferences", {"system": "From another device."})
    expect(tab.button("Remember")).to_have_count(1)
    tab.button("Remember").click()
    line = tab.page.get_by_role("dialog").get_by_role("textbox")
    expect(line).to_have_value("I like <b>tea</b> very much")
    line.fill("I like <b>tea</b>.")
    tab.in_dialog("Save").click()
    expect(tab.page.locator("dialog")).to_have_count(0)
    tab.new_chat()
    tab.ask("Hello")
    assert "system: From another device.\nI like <b>tea</b>.\n" in thinker.last_prompt


def test_someone_whose_prompt_is_fixed_has_no_remember(thinker, open_tab):
    thinker.say("Yes.")
    child = Device(thinker)
    child.set("--system-prompt", "Be kind.")
    tab = open_tab(link(thinker, child))
    tab.ask("Remember this")
    expect(tab.button("Edit")).to_have_count(1)
    expect(tab.button("Remember")).to_have_count(0)
