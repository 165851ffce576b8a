"""Each way that the server can be out of reach, and what the page does about it."""

import re
import signal

from playwright.sync_api import expect

from tests.harness import KEY, ROOT, user
from tests.household.kit import Device
from tests.web.tab import link


def keys_sent(tab, origin):
    return {r.headers.get("authorization") for r in tab.requests if r.url.startswith(origin)} - {None}


def test_a_key_stays_with_its_server(scripted, open_tab, static_host):
    # The same server under another name stands in for a stranger's.
    other, device = scripted.url.replace("127.0.0.1", "other.test"), Device(scripted)
    tab = open_tab(link(scripted, device))
    tab.page.goto(f"{scripted.url}/#server={other}")
    tab.button("Cancel").click()
    assert not any(request.url.startswith(other) for request in tab.requests)
    tab.page.goto(f"{scripted.url}/#server={other}")
    tab.button("Connect").click()
    expect(tab.notices).to_contain_text("does not work")
    assert not keys_sent(tab, other) and f"Bearer {device.key}" in keys_sent(tab, scripted.url)

    tab.page.goto(f"{static_host.page('copy')}#key={KEY}")
    tab.page.get_by_label("Server URL").fill(scripted.url)
    tab.in_dialog("Sign in").click()
    tab.ready()
    assert not any(key for _, key in static_host.seen)


def test_a_loading_model_is_waited_for(scripted, open_tab):
    """The tiny model loads too fast to be seen loading, so the server's replies are stood in for."""
    scripted.say("Ready.")
    health = {"status": "loading", "stage": "loading tiny", "progress": 0.4}
    refusal = {"error": {"code": "loading", "message": "Not yet."}}
    tab = open_tab()
    tab.page.route("**/health", lambda route: route.fulfill(status=503, json=health))
    tab.page.route(
        re.compile("/(answers|models)$"),
        lambda r: r.fulfill(status=503, json=refusal, headers={"retry-after": "1"}),
    )
    tab.page.goto(link(scripted))
    expect(tab.notices).to_contain_text("still loading (loading tiny, 40%)")
    tab.send("hi")
    expect(tab.notices).to_contain_text("Not sent yet")
    tab.page.unroute_all()
    expect(tab.answers).to_have_text(["Ready."])
    expect(tab.notices).to_be_empty()


def test_a_busy_server_is_tried_again(scripted, open_tab):
    device = Device(scripted)
    tab = open_tab(link(scripted, device))
    scripted.say("word " * 300, delay=0.05)
    body = {"messages": user("hi"), "stream": True, "n": 2}
    with scripted.http.stream("POST", "/v1/chat/completions", json=body, headers=device.headers):
        tab.send("hi")
        expect(tab.notices).to_contain_text("busy")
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


def test_an_answer_outlives_a_cut_connection_a_silent_server_and_a_closed_tab(start_scripted, open_tab):
    server = start_scripted()
    text = " ".join(f"w{number}" for number in range(120))
    server.say(text, delay=0.025)
    device = Device(server)
    tab = open_tab(locale="en")  # A profile of its own, whose clock can be moved.
    tab.page.clock.install()
    tab.page.goto(link(server, device))
    tab.ready().send("hi")
    expect(tab.answers).to_contain_text("w3 ")
    tab.box.fill("a draft")

    tab.page.context.set_offline(True)
    server.process.send_signal(signal.SIGSTOP)  # Silence, as when a phone leaves the network.
    tab.until(lambda: tab.page.clock.fast_forward(5000) or "offline" in tab.notices.inner_text())
    tab.page.context.set_offline(False)
    tab.until(lambda: tab.page.clock.fast_forward(5000) or "not answering" in tab.notices.inner_text())
    server.process.send_signal(signal.SIGCONT)
    expect(tab.notices).to_be_empty()
    expect(tab.answers).to_contain_text("w20 ")
    expect(tab.box).to_have_value("a draft")
    tab.page.close()

    laptop = open_tab(link(server, Device(server, person=device.person)))
    laptop.chats.click()
    laptop.wait()
    expect(laptop.answers).to_have_text(text)
    server.process.kill()
    expect(laptop.notices).to_contain_text(f"Cannot reach {server.url}")


def test_a_blink_loses_no_file_no_stop_and_no_history(scripted, open_tab):
    device = Device(scripted)
    device.store("old", "Old", "First", "Second")
    scripted.say("word " * 300, delay=0.05)
    tab = open_tab(link(scripted, device), viewport={"width": 1280, "height": 800})
    offline = tab.page.context.set_offline
    expect(tab.chats).to_have_count(1)
    offline(True)
    tab.chats.click()
    tab.send("Third")
    expect(tab.notices).to_contain_text("has not loaded yet")
    tab.page.set_input_files("#attach-input", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"Kept"})
    expect(tab.button("Stop sending a.txt")).to_be_visible()
    offline(False)
    expect(tab.button("Remove a.txt")).to_be_visible()
    expect(tab.questions).to_have_count(1)
    tab.button("Send").click()
    expect(tab.answers.nth(1)).to_contain_text("word")

    offline(True)
    tab.button("Stop").click()
    offline(False)
    *_, question, answer = device.settled("old")["messages"]
    assert (question["parent"], len(question["files"]), answer["state"]) == ("m1", 1, "stopped")

    tab.box.fill("Unsent")
    device.call("DELETE", "/chats/old")
    expect(tab.notices).to_contain_text("has been deleted")
    expect(tab.box).to_have_value("Unsent")


def test_a_message_whose_reply_is_lost_leaves_the_box(scripted, open_tab):
    scripted.say("Got it.")
    tab = open_tab(link(scripted, Device(scripted, "--requests-per-minute", 1)))
    tab.page.route("**/answers", lambda route: (route.fetch(), route.abort()), times=1)
    tab.send("Once")
    tab.wait()
    expect(tab.questions).to_have_text(["Once"])
    expect(tab.box).to_have_value("")
    expect(tab.notices).to_be_empty()
