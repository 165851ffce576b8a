"""How answers are shown and asked for, with scripted text."""

import re

from playwright.sync_api import expect

from tests.harness import KEY, user
from tests.web.tab import link

CODE = 'def greet():\n    return "<hi>"'
RICH = f"""# First

Some **bold** words, and http://site.test/a.

| Name | Count |
|---|--:|
| Ada | 12 |

```python
{CODE}
```

3. three
4. four

Last words here."""


def test_markdown_is_rendered_as_it_streams_and_copied_over_plain_http(scripted, open_tab):
    scripted.say(RICH + " More" * 40, delay=0.006)
    tab = open_tab(link(scripted).replace("127.0.0.1", "hearth.test"))
    assert tab.page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
    tab.send("hi")
    expect(tab.log.locator("[aria-busy=true] strong")).to_have_text("bold")
    tab.wait()
    expect(tab.log.get_by_role("cell", name="12")).to_have_css("text-align", "right")
    expect(tab.log.locator(".t-k").first).to_have_text("def")
    expect(tab.log.locator("ol")).to_have_attribute("start", "3")
    expect(tab.log.get_by_role("link")).to_have_attribute("href", "http://site.test/a")
    tab.button("Copy code").click()
    assert tab.pasted() == CODE
    tab.button("Copy").last.click()
    assert tab.pasted() == RICH + " More" * 40

    *partial, whole = (body["text"] for body in tab.posted("/markdown"))
    assert whole.startswith(RICH) and "First" not in partial[-1]
    assert len(partial) < 15
    shown = tab.answers.inner_text()
    tab.requests.clear()
    tab.page.reload()
    expect(tab.log.locator("table")).to_be_visible()
    assert tab.answers.inner_text() == shown
    assert tab.posted("/markdown") == []


def test_without_the_markdown_route_the_text_is_shown_plain(scripted, open_tab):
    scripted.say(RICH, delay=0.003)
    tab = open_tab(link(scripted))
    tab.page.route("**/markdown", lambda route: route.fulfill(status=503))
    tab.ask("hi")
    assert tab.answers.inner_text() == RICH


def hostile(origin):
    return f"""<script>window.ran = 1</script><img src="{origin}/leak" onerror="window.ran = 1">

![picture]({origin}/leak) [a](javascript:window.ran=1) [b](data:image/png;base64,AAAA) [c](#key=other)

<a href="javascript:window.ran=1">d</a><meta http-equiv="refresh" content="0;{origin}/leak">
<iframe src="{origin}/leak"></iframe><style>@import "{origin}/leak";</style><svg onload="window.ran=1"></svg>
<p id="text" class="offscreen" style="position:fixed" onclick="window.ran=1">e</p><form><input></form>

```"><img/src={origin}/leak>
</code><script>window.ran = 1</script>
```
The end"""


def assert_harmless(tab, static_host):
    expect(tab.answers.last).to_contain_text("The end")
    forbidden = (
        "script, img, iframe, style, meta, form, input, [style], [id], [onclick], [onload], .offscreen"
    )
    expect(tab.log.locator(forbidden)).to_have_count(0)
    assert all(a.get_attribute("href").startswith("http://") for a in tab.log.locator("a").all())
    assert tab.page.evaluate("window.ran") is None
    assert not any("leak" in path for path, _ in static_host.seen)


def test_hostile_text_runs_nothing_and_loads_nothing(scripted, open_tab, static_host):
    text = hostile(static_host.origin("remote"))
    scripted.say(text)
    tab = open_tab(link(scripted))
    tab.ask(text)
    expect(tab.log.get_by_role("link", name="picture")).to_have_attribute("rel", "noopener noreferrer")
    assert tab.questions.inner_text() == text
    expect(tab.chats).to_contain_text("<script>")
    assert_harmless(tab, static_host)


def test_a_static_copy_distrusts_the_servers_html_and_keeps_its_policy(scripted, open_tab, static_host):
    remote = static_host.origin("remote")
    scripted.say("plain")
    tab = open_tab(f"{static_host.page('copy')}index.html#server={scripted.url}&key={KEY}")
    reply = {"settled": "", "lines": 0, "rest": hostile(remote) + "<p>The end</p>"}
    tab.page.route("**/markdown", lambda route: route.fulfill(json=reply))
    tab.button("Connect").click()
    tab.ask("hi")
    assert_harmless(tab, static_host)

    blocked = """(url) => new Promise((resolve) => {
        document.onsecuritypolicyviolation = (e) => e.blockedURI === url && resolve(e.effectiveDirective);
        new Image().src = url;
    })"""
    assert tab.page.evaluate(blocked, f"{remote}/leak") == "img-src"
    tab.until(lambda: any("img-src" in error for error in tab.errors))
    tab.errors[:] = [error for error in tab.errors if "Content Security" not in error]


def test_reasoning_folds_away_and_is_not_sent_back(scripted, open_tab):
    scripted.say("<think>Let me see" + "." * 60 + "</think>Four.", delay=0.015)
    tab = open_tab(link(scripted))
    tab.send("2+2?")
    expect(tab.log).to_contain_text("Thinking…")
    tab.wait()
    expect(tab.answers).to_have_text("Four.")
    expect(tab.log.get_by_text("Let me see")).to_be_hidden()
    tab.log.get_by_text("Reasoning").click()
    expect(tab.log.get_by_text("Let me see")).to_be_visible()
    scripted.say("Yes.")
    tab.ask("Sure?")
    assert tab.posted("/v1/chat/completions")[1]["messages"][1] == {"role": "assistant", "content": "Four."}


def test_regenerating_and_editing_keep_the_earlier_versions(scripted, open_tab):
    scripted.say("One.")
    tab = open_tab(link(scripted))
    tab.ask("first")
    scripted.say("Two.")
    tab.button("Regenerate").click()
    expect(tab.answers).to_have_text(["Two."])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["One."])

    scripted.say("Three.")
    tab.button("Edit").click()
    tab.page.get_by_label("Your text").fill("second")
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["Three."])
    asked = [body["messages"] for body in tab.posted("/v1/chat/completions")]
    assert asked == [user("first"), user("first"), user("second")]
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["first"])
    expect(tab.answers).to_have_text(["Two."])


def test_it_says_when_turns_are_left_out_and_when_one_cannot_fit(scripted, open_tab):
    scripted.say("Noted.")
    tab = open_tab(link(scripted))
    tab.ask("a" * 1200)
    expect(tab.log).not_to_contain_text("left out")
    tab.ask("b" * 1200)
    expect(tab.log).to_contain_text("The oldest 2 messages were left out")
    tab.ask("c" * 3000)
    expect(tab.log.get_by_role("alert")).to_contain_text(re.compile("too long.*2048.*--ctx"))


def test_it_follows_the_answer_until_the_reader_scrolls_up(scripted, open_tab):
    scripted.say("a\n\n" * 600, delay=0.012)
    tab = open_tab(link(scripted).replace("127.0.0.1", "hearth.test"))
    tab.page.set_viewport_size({"width": 900, "height": 400})
    scroller = tab.page.locator("#scroller")

    def top():
        return scroller.evaluate("node => node.scrollTop")

    tab.send("hi")
    tab.until(lambda: top() > 300)
    tab.page.mouse.move(600, 150)
    tab.page.mouse.wheel(0, -5000)
    tab.until(lambda: top() == 0)
    lines = tab.answers.locator("p").count()
    tab.until(lambda: tab.answers.locator("p").count() > lines)
    assert top() == 0
    tab.button("Go to the end").click()
    reached = top()
    tab.until(lambda: top() > reached > 300)
    tab.button("Stop").click()
    scripted.wait_idle()


def test_enter_does_not_send_with_shift_or_while_composing(scripted, open_tab):
    tab = open_tab(link(scripted))
    tab.box.fill("one")
    tab.box.press("Shift+Enter")
    tab.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    tab.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(tab.box).to_have_value("one\n")
    scripted.say("Hello.")
    tab.box.dispatch_event("keydown", {"key": "Enter"})
    expect(tab.answers).to_have_text(["Hello."])


def test_on_a_phone(scripted, open_tab):
    scripted.say(f"{'w' * 120}\n\n```\n{'x' * 120}\n```\n\n{'|head' * 12}\n{'|-' * 12}")
    tab = open_tab(link(scripted), viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True)
    tab.box.fill("one")
    tab.box.press("Enter")
    expect(tab.box).to_have_value("one\n")
    tab.ask("y" * 120)
    expect(tab.log.locator("table")).to_be_visible()
    assert tab.page.locator("#scroller").evaluate("node => node.scrollWidth") == 390
    expect(tab.chats).to_be_hidden()
    tab.button("Chat list").tap()
    tab.chats.tap()
    expect(tab.chats).to_be_hidden()
