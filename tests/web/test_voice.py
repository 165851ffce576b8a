"""Chromium plays a file into its microphone."""

import pytest
from playwright.sync_api import expect

from bench.page import FLAGS
from tests.household.kit import Device
from tests.speech.kit import COMMAND, port_of, said, silence, wav, words
from tests.web.tab import link
from tests.web.test_shared_device import sign_out


@pytest.fixture(scope="module")
def browser(browser, chromium, tmp_path_factory):
    (sound := tmp_path_factory.mktemp("microphone") / "sound.wav").write_bytes(
        wav(silence(1) + said(COMMAND) + silence(1.5))  # It is played over and over.
    )
    fake = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags = [*FLAGS, *fake, f"--use-file-for-fake-audio-capture={sound}"]
    return browser.browser_type.launch(executable_path=chromium, args=flags)


def signed_in(server):
    (device := Device(server)).call("PATCH", "/me/preferences", {"language": "en"}).raise_for_status()
    return link(server, device)


def expose_microphone(tab):
    tab.page.evaluate("""() => {
        const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
        navigator.mediaDevices.getUserMedia = async (wanted) => (window.stream = await open(wanted));
    }""")


def switch_microphone(tab, *, on):
    tab.page.evaluate("(on) => { stream.getTracks()[0].enabled = on }", on)


def test_without_the_models_there_are_no_buttons_and_no_code(scripted, open_tab):
    scripted.say("Hi.")
    tab = open_tab(link(scripted))
    tab.ask("Hello")
    for name in ("Dictate", "Talk", "Read aloud"):
        expect(tab.button(name)).to_have_count(0)
    assert not [each for each in tab.requests if each.url.endswith(("voice.js", "microphone.js"))]


def test_dictation_adds_to_what_was_typed(voices, open_tab):
    tab = open_tab(signed_in(voices))
    tab.box.fill("Please")
    tab.button("Dictate").click()
    tab.until(lambda: tab.box.input_value() != "Please")
    tab.button("Done").click()
    assert words(tab.box.input_value()).startswith(f"please {COMMAND}")
    expect(tab.questions).to_have_count(0)


def test_dictation_outlasts_a_restart_and_stays_with_its_chat(voices, open_tab):
    tab = open_tab(signed_in(voices))
    tab.page.route("**/voice/transcript*", lambda route: route.abort())
    tab.button("Dictate").click()
    expect(tab.notices).to_contain_text("Writing it down…")
    tab.button("Done").click()
    expect(tab.notices).to_have_text("Writing it down…")
    tab.page.get_by_role("link", name="Temporary chat").click()
    with tab.page.expect_response("**/voice/transcript*"):
        starting = {"status": 503, "json": {"error": {"code": "loading"}}}
        tab.page.route("**/voice/transcript*", lambda route: route.fulfill(**starting))
    tab.page.unroute("**/voice/transcript*")
    expect(tab.page.locator("#notice-voice")).to_have_count(0, timeout=90_000)
    expect(tab.box).to_have_value("")
    tab.page.go_back()
    tab.until(lambda: COMMAND in words(tab.box.input_value()))


def test_the_button_is_lit_until_the_microphone_is_unplugged(voices, open_tab):
    tab = open_tab(signed_in(voices))
    expose_microphone(tab)
    accent = tab.button("Send").evaluate("(button) => getComputedStyle(button).backgroundColor")
    tab.button("Dictate").click()
    expect(tab.notices).to_contain_text("Listening…")
    expect(tab.button("Dictate")).to_have_css("background-color", accent)  # Though the pointer is on it.
    tab.page.evaluate("stream.getTracks()[0].dispatchEvent(new Event('ended'))")
    expect(tab.notices).to_contain_text("The microphone was unplugged")
    expect(tab.button("Dictate")).to_have_attribute("aria-pressed", "false")


def test_reading_aloud_again_takes_the_last_failure_away(voices, open_tab):
    voices.say("The garden needs water. " * 5)
    tab = open_tab(signed_in(voices))
    tab.ask("Well?")
    tab.page.route("**/speech/*", lambda route: route.abort(), times=1)
    tab.button("Read aloud").click()
    expect(tab.notices).to_contain_text("Reading aloud has stopped")
    tab.button("Read aloud").click()
    expect(tab.page.locator("#notice-error")).to_have_count(0)


def test_a_conversation_is_spoken_and_the_page_does_not_hear_itself(voices, open_tab):
    voices.say("Very well. " + "The lights in the kitchen are now off. " * 20)
    tab = open_tab(signed_in(voices))
    expose_microphone(tab)
    with tab.page.expect_request("**/voice/transcript*"):
        tab.button("Talk").click()
    switch_microphone(tab, on=False)  # On a slow machine, the command's repeat would join the question.
    expect(tab.notices).to_contain_text("Speaking…", timeout=90_000)
    switch_microphone(tab, on=True)
    tab.page.wait_for_timeout(6000)  # The microphone plays the whole command again.
    assert [words(each) for each in tab.questions.all_inner_texts()] == [COMMAND]
    assert [body["spoken"] for body in tab.posted("/answers")] == [True]
    tab.button("Interrupt").click()
    expect(tab.questions).to_have_count(2)
    tab.button("End").click()
    expect(tab.page.locator("#notice-voice")).to_have_count(0)


def test_words_after_a_pause_join_the_question(voices, open_tab):
    voices.say("Very well. " * 20)
    tab = open_tab(signed_in(voices))
    expose_microphone(tab)
    tab.page.route("**/speech/*", lambda route: None, times=1)  # The first answer is slow to make a sound.
    tab.button("Talk").click()
    expect(tab.notices).to_contain_text("Thinking…", timeout=90_000)
    tab.page.wait_for_event("request", lambda request: "/voice/transcript" in request.url)
    switch_microphone(tab, on=False)
    expect(tab.notices).to_contain_text("Speaking…", timeout=90_000)
    [question] = tab.questions.all_inner_texts()
    assert words(question).count(COMMAND) >= 2


def test_plain_http_reads_aloud_and_leads_to_https_for_the_microphone(voices, open_tab):
    voices.say("The garden needs water. " * 20)
    plain = signed_in(voices).replace("127.0.0.1", "home.test")
    tab = open_tab(plain, ignore_https_errors=True)
    tab.ask("Well?")
    tab.button("Read aloud").click()
    expect(tab.notices).to_contain_text("Speaking…")
    tab.button("Stop reading").click()
    expect(tab.page.locator("#notice-voice")).to_have_count(0)
    tab.box.fill("And then")
    tab.button("Dictate").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text("may warn you once")
    tab.in_dialog("Open the secure page").click()
    tab.page.wait_for_url(f"https://home.test:{port_of(voices, 'HTTPS')}/**")
    expect(tab.ready().chats).to_have_count(1)
    assert tab.page.evaluate("isSecureContext")
    expect(tab.box).to_have_value("And then")
    expect(tab.questions).to_have_text(["Well?"])
    tab.page.goto(plain.partition("#")[0])
    sign_out(tab.ready())
    tab.page.goto(f"https://home.test:{port_of(voices, 'HTTPS')}/")
    expect(tab.notices).to_contain_text("You have signed out")


def test_send_waits_for_what_is_still_being_written_down(voices, open_tab):
    voices.say("Yes.")
    tab = open_tab(signed_in(voices))
    held = []
    tab.page.route("**/voice/transcript*", lambda route: held.append(route))
    tab.box.fill("Please")
    tab.button("Dictate").click()
    expect(tab.notices).to_contain_text("Writing it down…")
    tab.button("Send").click()
    tab.page.unroute_all()
    expect(tab.questions).to_have_count(1)
    assert words(tab.questions.inner_text()).startswith(f"please {COMMAND}")


def test_someone_with_one_chat_model_can_still_speak(voices, open_tab):
    child = Device(voices)
    child.set("--models", "tiny")
    expect(open_tab(link(voices, child)).button("Talk")).to_be_visible()
