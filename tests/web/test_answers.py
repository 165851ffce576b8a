"""How answers are shown and asked for, with scripted text."""

import re

from playwright.sync_api import expect

from tests.harness import KEY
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
    scripted.say(RICH + " More" * 40, delay=0.008)
    scripted.http.post("/markdown", json={"text": RICH})  # The renderer's start could outlast the answer.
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
    tab.page.reload()
    expect(tab.log.locator("table")).to_be_visible()
    assert tab.answers.inner_text() == shown


def test_without_the_markdown_route_the_text_is_plain_until_it_is_back(scripted, open_tab):
    scripted.say(RICH, delay=0.003)
    tab = open_tab(link(scripted))
    tab.page.route("**/markdown", lambda route: route.fulfill(status=503))
    tab.ask("hi")
    assert tab.answers.inner_text() == RICH
    tab.page.unroute_all()
    expect(tab.log.locator("table")).to_be_visible()


def test_maths_lists_and_directions(scripted, open_tab):
    scripted.say(
        "2*3*4 is \\( \\pi r^2 \\)\n\n- مرحبا\n\n  عالم\n\n> مرحبا\n\n|مرحبا|\n|-|\n|a<br>b|\n\n1. [x] done"
    )
    tab = open_tab(link(scripted))
    tab.ask("hi")
    expect(tab.log.locator("math msup")).to_have_text("r2")
    expect(tab.answers).to_contain_text("2*3*4 is")
    for block in ("ul", "blockquote", "table"):
        expect(tab.log.locator(block)).to_have_css("direction", "rtl")
    expect(tab.log.locator("td br")).to_have_count(1)
    expect(tab.log.locator(".task-done")).to_have_text("1. done")


def hostile(origin):
    return f"""<script>window.ran = 1</script><img src="{origin}/leak" onerror="window.ran = 1">

![picture]({origin}/leak) [a](javascript:window.ran=1) [b](data:image/png;base64,AAAA) [c](#key=other)

<a href="javascript:window.ran=1">d</a><meta http-equiv="refresh" content="0;{origin}/leak">
<iframe src="{origin}/leak"></iframe><style>@import "{origin}/leak";</style><svg onload="window.ran=1"></svg>
<math><mi href="javascript:window.ran=1" onclick="window.ran=1">m</mi><mglyph src="{origin}/leak"/></math>
<p id="text" class="offscreen" style="position:fixed" onclick="window.ran=1">e</p><form><input></form>

```"><img/src={origin}/leak>
</code><script>window.ran = 1</script>
```
The end"""


def assert_harmless(tab, static_host):
    expect(tab.answers.last).to_contain_text("The end")
    forbidden = (
        "script, img, iframe, style, meta, form, input, [style], [id], [onclick], [onload], mi[href], "
        "mglyph, .offscreen"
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
    tab = open_tab(f"{static_host.page('copy')}index.html#server={scripted.url}&key={KEY}", ready=False)
    reply = {"settled": "", "lines": 0, "rest": hostile(remote) + "<p>The end</p>"}
    tab.page.route("**/markdown", lambda route: route.fulfill(json=reply))
    tab.button("Connect").click()
    tab.ready().ask("hi")
    assert_harmless(tab, static_host)

    blocked = """(url) => new Promise((resolve) => {
        document.onsecuritypolicyviolation = (e) => e.blockedURI === url && resolve(e.effectiveDirective);
        new Image().src = url;
    })"""
    assert tab.page.evaluate(blocked, f"{remote}/leak") == "img-src"
    tab.until(lambda: any("img-src" in error for error in tab.errors))
    tab.errors[:] = [error for error in tab.errors if "Content Security" not in error]


def test_reasoning_folds_away(scripted, open_tab):
    scripted.say("<think>Let me see" + "." * 60 + "</think>Four.", delay=0.015)
    tab = open_tab(link(scripted))
    tab.send("2+2?")
    expect(tab.log).to_contain_text("Thinking…")
    tab.wait()
    expect(tab.answers).to_have_text("Four.")
    expect(tab.log.get_by_text("Let me see")).to_be_hidden()
    tab.log.get_by_text("Reasoning").click()
    expect(tab.log.get_by_text("Let me see")).to_be_visible()


def test_reasoning_that_was_stopped_is_kept_and_continued(scripted, open_tab):
    scripted.say("<think>Let me see" + "." * 600, delay=0.02)
    tab = open_tab(link(scripted))
    tab.send("2+2?")
    expect(tab.log).to_contain_text("Let me see")
    tab.button("Stop").click()
    scripted.say("!</think>Four.")
    tab.button("Continue").click()
    expect(tab.answers).to_have_text("Four.")
    expect(tab.log.locator("details")).to_contain_text(re.compile(r"Let me see\.*!"))


def test_regenerating_and_editing_keep_the_earlier_versions(scripted, open_tab):
    scripted.say("One.")
    tab = open_tab(link(scripted))
    tab.ask("first")
    scripted.say("Two.")
    tab.button("Regenerate").click()
    expect(tab.answers).to_have_text(["Two."])
    tab.button("Previous version").click()
    expect(tab.answers).to_have_text(["One."])
    scripted.say("More.")
    tab.ask("go on")

    scripted.say("Three.")
    tab.button("Edit").first.click()
    tab.page.get_by_label("Your text").fill("second")
    tab.page.keyboard.press("Enter")
    expect(tab.answers).to_have_text(["Three."])
    tab.button("Previous version").click()
    expect(tab.questions).to_have_text(["first", "go on"])
    expect(tab.answers).to_have_text(["One.", "More."])


def test_it_says_when_turns_are_left_out_and_when_one_cannot_fit(scripted, open_tab):
    scripted.say("Noted.")
    tab = open_tab(link(scripted))
    tab.ask("a" * 1200)
    expect(tab.log).not_to_contain_text("left out")
    tab.ask("b" * 1200)
    expect(tab.log).to_contain_text("The oldest 2 messages were left out")
    tab.ask("c" * 23_000)
    expect(tab.log.get_by_role("alert")).to_contain_text("too long for this model")
    expect(tab.button("Try again")).to_have_count(0)
    assert tab.questions.last.bounding_box()["height"] < 400
    tab.button("Show all").click()
    assert tab.questions.last.bounding_box()["height"] > 4000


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
    scripted.say("Short.\n\n" * 60)
    tab.button("Regenerate").tap()
    expect(tab.answers).to_contain_text("Short.")
    tab.wait()
    tab.page.locator("#scroller").evaluate("node => node.scrollTo(0, 100)")
    place = tab.button("Previous version").bounding_box()
    tab.button("Previous version").tap()
    expect(tab.log.locator("table")).to_be_visible()
    assert tab.button("Previous version").bounding_box() == place
    tab.button("Chat list").tap()
    tab.chats.tap()
    expect(tab.chats).to_be_hidden()


def test_a_second_tap_neither_stops_nor_sends_and_code_stays_scrolled(scripted, open_tab):
    scripted.say("```\n" + f"{'x' * 150}\n" * 12, delay=0.004)
    tab = open_tab(link(scripted).replace("127.0.0.1", "hearth.test"))
    tab.box.fill("hi")
    tab.button("Send").dblclick(delay=80)
    expect(tab.log.locator("pre")).to_contain_text("x" * 150)
    # Found and scrolled in one step, since the block is replaced as it grows.
    tab.page.evaluate("document.querySelector('#log pre').scrollLeft = 90")
    expect(tab.log.locator("pre")).to_contain_text(re.compile("(x{150}\\s+){4}"))
    tab.box.fill("a draft")
    tab.button("Stop").dblclick(delay=120)
    expect(tab.log).to_contain_text("You stopped this answer.")
    expect(tab.button("Send")).to_be_enabled()
    expect(tab.box).to_have_value("a draft")
    assert len(tab.posted("/answers")) == 1
    assert tab.page.evaluate("document.querySelector('#log pre').scrollLeft") == 90


def test_files_are_attached_pasted_dropped_and_read_ahead(scripted, open_tab):
    scripted.say("Read.")
    tab = open_tab(link(scripted))
    tab.page.locator("#attach-input").set_input_files(
        {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a" * 300}
    )
    give = """([kind, name, type]) => {
        const data = new DataTransfer();
        data.items.add(new File([name], name, { type }));
        const options = { bubbles: true, clipboardData: data, dataTransfer: data };
        const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options);
        document.querySelector("#text").dispatchEvent(event);
    }"""
    tab.page.evaluate(give, ["paste", "b.txt", "text/plain"])
    tab.page.evaluate(give, ["drop", "c.png", "image/png"])
    expect(tab.page.locator("#attached .faulty")).to_contain_text("c.png")
    tab.button("Remove c.png").click()
    with tab.page.expect_response(lambda reply: reply.url.endswith("/read-ahead") and reply.ok):
        tab.page.reload()
    expect(tab.page.locator("#attached li")).to_contain_text(["a.txt", "b.txt"])
    tab.ask("What?")
    expect(tab.page.locator("#attached li")).to_have_count(0)
    with tab.page.expect_download() as download:
        tab.log.get_by_role("button", name="a.txt").click()
    assert download.value.path().read_bytes() == b"a" * 300
    tab.until(lambda: re.search(r"answers stop prompt=[45]\d\d cached=(4[4-9]|5\d)\d", scripted.log))


def test_editing_a_question_can_drop_its_unreadable_file(scripted, open_tab):
    scripted.say("Fine.")
    tab = open_tab(link(scripted))
    tab.page.route("**/check", lambda route: route.fulfill(json={"unread": []}))  # As if it took too long.
    tab.page.locator("#attach-input").set_input_files(
        {"name": "bad.pdf", "mimeType": "application/pdf", "buffer": b"%PDF-1.7 cut"}
    )
    expect(tab.button("Remove bad.pdf")).to_be_visible()
    tab.ask("What?")
    expect(tab.log).to_contain_text("damaged")
    tab.button("Edit").click()
    tab.button("Remove bad.pdf").click()
    held = []
    tab.page.route("**/answers", lambda route: held.append((route, route.fetch())))
    tab.button("Submit").click()
    expect(tab.log).to_contain_text("Fine.")  # Though the answer has come before the reply to Submit.
    tab.until(lambda: held)
    [(route, reply)] = held
    route.fulfill(response=reply)
