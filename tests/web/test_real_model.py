"""The main flows, in Chromium against SmolLM2."""

import re

from playwright.sync_api import expect

from tests.harness import KEY
from tests.web.tab import link

QUESTION = "What is the capital of France?"
STORY = "Write a very long story about a dragon."
SOME_WORDS = re.compile(r"(\S+\s+){4}")


def test_the_printed_link_gives_a_working_chat(real, open_tab):
    tab = open_tab(link(real))
    assert tab.page.url == f"{real.url}/"
    expect(tab.page.locator("#model")).to_contain_text("SmolLM2")
    tab.configure(temperature=0, most=12, system="Be brief.")
    tab.box.fill(QUESTION)
    tab.box.press("Enter")
    tab.wait()
    expect(tab.answers).to_contain_text("Paris")
    expect(tab.log).to_contain_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
    expect(tab.page.locator("#context")).to_contain_text(re.compile(r"\d+ of 2,048 tokens"))
    assert all(request.url.startswith(real.url) and "hd-" not in request.url for request in tab.requests)


def test_a_copy_on_another_origin_works_only_if_that_origin_is_listed(real, open_tab, static_host):
    tab = open_tab(static_host.page("allowed"), ready=False)
    tab.notices.get_by_role("button", name="Sign in").click()
    tab.page.get_by_label("Server URL").fill(f"{real.url}/v1/")
    tab.page.get_by_label("link or key").fill(KEY)
    tab.in_dialog("Sign in").click()
    tab.ready().configure(temperature=0, most=12)
    tab.ask(QUESTION)
    expect(tab.answers).to_contain_text("Paris")
    expect(tab.notices).to_be_empty()

    tab.page.goto(f"{static_host.page('other')}#server={real.url}&key={KEY}")
    tab.button("Connect").click()
    fix = f"--cors-origin {static_host.origin('other')}"
    expect(tab.notices).to_contain_text(fix)
    assert not any(key for _, key in static_host.seen)


def test_stop_frees_the_engine_for_whoever_is_queued(start_scripted, open_tab):
    """A trained model could finish the story before the second question came, so the story is scripted."""
    server = start_scripted("--parallel", 1, "--ctx", 4096)
    server.say("a b c " * 600, delay=0.05)
    tab = open_tab(link(server))
    tab.send(STORY)
    expect(tab.answers).to_contain_text(SOME_WORDS)
    story = tab.page.url
    server.say("Paris.")
    tab.new_chat()
    tab.send(QUESTION)
    expect(tab.log).to_contain_text("Waiting in the queue: number 1")

    tab.page.goto(story)
    expect(tab.questions).to_have_text(STORY)
    tab.button("Stop").click()
    expect(tab.log).to_contain_text("You stopped this answer.")
    expect(tab.answers).to_contain_text(SOME_WORDS)
    tab.chats.filter(has_text=QUESTION).click()
    expect(tab.answers).to_contain_text("Paris")
    assert server.metric("requests_total", outcome="cancelled") == 1
    tab.page.keyboard.press("Escape")
    tab.wait()
    server.wait_idle()


def test_a_long_prompt_shows_its_progress(real, open_tab):
    tab = open_tab(link(real))
    tab.send(" ".join(map(str, range(400))))
    expect(tab.log).to_contain_text(re.compile(r"Reading: [1-9]\d?%"))
    expect(tab.log.get_by_role("progressbar")).to_be_visible()
    tab.button("Stop").click()
    real.wait_idle()
