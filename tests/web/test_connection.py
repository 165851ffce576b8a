"""Keys, links, and the message for each way that the server can be out of reach."""

import re
import signal

from playwright.sync_api import expect

from tests.harness import KEY, ROOT, user
from tests.web.tab import link


def keys_sent(tab, origin):
    return {r.headers.get("authorization") for r in tab.requests if r.url.startswith(origin)} - {None}


def test_a_missing_or_wrong_key_names_the_fix(scripted, open_tab):
    scripted.say("In.")
    tab = open_tab(scripted.url)
    expect(tab.notices).to_contain_text("needs a key")
    tab.page.goto(f"{scripted.url}/#key=wr+ong")
    expect(tab.notices).to_contain_text(re.compile("key is wrong.*Settings"))
    assert keys_sent(tab, scripted.url) == {"Bearer wr+ong"}
    tab.ask("hi")
    tab.log.get_by_role("button", name="Open settings").click()
    tab.page.get_by_label("Key").fill(f" {KEY} ")
    tab.button("Save").click()
    expect(tab.notices).to_be_empty()
    tab.button("Try again").click()
    expect(tab.answers).to_have_text(["In."])


def test_a_key_stays_with_its_server(scripted, open_tab, static_host):
    # The same server under another name stands in for a stranger's.
    other = scripted.url.replace("127.0.0.1", "other.test")
    tab = open_tab(link(scripted))
    for fragment in (f"server={other}", "key=another"):
        tab.page.goto(f"{scripted.url}/#{fragment}")
        tab.button("Cancel").click()
        expect(tab.page.locator("dialog")).to_have_count(1)
    assert not any(request.url.startswith(other) for request in tab.requests)

    tab.page.goto(f"{scripted.url}/#server={other}")
    tab.button("Connect").click()
    expect(tab.notices).to_contain_text("needs a key")
    tab.configure(server=scripted.url)
    expect(tab.notices).to_be_empty()
    tab.configure(server=other)
    expect(tab.notices).to_contain_text("needs a key")
    tab.page.goto(link(scripted))  # A link with only a key is for the server that it names.
    tab.button("Connect").click()
    expect(tab.notices).to_be_empty()
    assert keys_sent(tab, other) == set()
    assert keys_sent(tab, scripted.url) == {f"Bearer {KEY}"}

    tab.page.goto(f"{static_host.page('copy')}#key={KEY}")
    tab.page.get_by_label("Server URL").fill(scripted.url)
    tab.button("Save").click()
    expect(tab.page.locator("#model")).not_to_be_empty()
    assert not any(key for _, key in static_host.seen)


def test_a_loading_model_is_waited_for(scripted, open_tab):
    """The tiny model loads too fast to be seen loading, so the server's replies are stood in for."""
    scripted.say("Ready.")
    health = {"status": "loading", "stage": "loading tiny", "progress": 0.4}
    refusal = {"error": {"code": "loading", "message": "Not yet."}}
    tab = open_tab()
    tab.page.route("**/health", lambda route: route.fulfill(status=503, json=health))
    tab.page.route(
        "**/completions", lambda r: r.fulfill(status=503, json=refusal, headers={"retry-after": "1"})
    )
    tab.page.goto(link(scripted))
    expect(tab.notices).to_contain_text("still loading (loading tiny, 40%)")
    tab.send("hi")
    expect(tab.log).to_contain_text("still loading")
    tab.page.unroute_all()
    expect(tab.answers).to_have_text(["Ready."])
    expect(tab.notices).to_be_empty()


def test_a_busy_server_is_tried_again(scripted, open_tab):
    tab = open_tab(link(scripted))
    scripted.say("word " * 300, delay=0.05)
    with scripted.http.stream("POST", "/v1/chat/completions", json={"messages": user("hi"), "stream": True}):
        tab.send("hi")
        expect(tab.log).to_contain_text(re.compile("busy.*--queue"))
        scripted.say("Your turn.")
    expect(tab.answers).to_have_text(["Your turn."])


def test_an_https_page_explains_why_it_cannot_call_http(scripted, open_tab):
    def serve(route):
        route.fulfill(path=ROOT / "hearthd/web" / route.request.url.rpartition("/")[2])

    server = scripted.url.replace("127.0.0.1", "hearth.test")
    tab = open_tab()
    tab.page.route("https://secure.test/*", serve)
    tab.page.goto(f"https://secure.test/index.html#server={server}&key={KEY}")
    tab.button("Connect").click()
    expect(tab.notices).to_contain_text(re.compile(f"HTTPS.*Open {server} itself.*--tls-cert"))


def test_a_dropped_connection_keeps_the_partial_answer(start_scripted, open_tab):
    server = start_scripted()
    server.say("Some *first* words " * 50, delay=0.02)
    tab = open_tab(locale="en")  # A profile of its own, whose clock can be moved.
    tab.page.clock.install()
    tab.page.goto(link(server))
    tab.send("hi")
    tab.box.fill("a draft")
    expect(tab.answers.locator("em").first).to_be_visible()
    server.process.send_signal(signal.SIGSTOP)  # Silence, as when a phone leaves the network.
    lost = tab.log.get_by_role("alert").filter(has_text="connection to the server was lost")
    tab.until(lambda: tab.page.clock.fast_forward(5000) or lost.count())
    server.process.send_signal(signal.SIGCONT)

    tab.button("Continue").click()
    expect(tab.log.locator("[aria-busy=true] em").first).to_be_visible()
    server.process.kill()
    expect(lost).to_be_visible()
    tab.button("Continue").click()
    expect(tab.log.get_by_role("alert")).to_contain_text(f"Cannot reach {server.url}")
    expect(tab.answers).to_contain_text("first")
    expect(tab.box).to_have_value("a draft")
