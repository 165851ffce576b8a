"""PINs, assistants, sharing, and words that a child can read."""

import re

from playwright.sync_api import expect

from tests.household.kit import Device
from tests.web.tab import link

STORED = "JSON.stringify([localStorage, sessionStorage])"


def switch(tab):
    tab.page.locator("#person").click()
    tab.button("Switch").click()


def owners_view(server, open_tab, name="People", **options):
    tab = open_tab(link(server, Device(server, "--admin")), **options)
    tab.button("Owner’s view").click()
    tab.page.get_by_role("tab", name=name).click()
    return tab


def test_switching_to_a_person_takes_their_pin(scripted, open_tab):
    parent, child = Device(scripted), Device(scripted)
    parent.store("c", "Presents", "question")
    tab = open_tab(link(scripted, parent))
    tab.button("Settings").click()
    tab.button("Set a PIN").click()
    for label in ("A PIN of", "The same again"):
        tab.page.get_by_label(label).fill("2468")
    tab.in_dialog("Save").click()
    expect(tab.button("Change")).to_be_visible()
    tab.in_dialog("Cancel").click()
    tab.box.fill("a bicycle")
    other = open_tab(scripted.url)
    expect(other.chats).to_have_text(["Presents"])

    tab.page.goto(link(scripted, child))
    tab.in_dialog("Sign in").click()
    expect(tab.page.locator("#person")).to_contain_text(child.person)
    other.page.bring_to_front()
    expect(other.page.get_by_role("dialog")).to_contain_text("’s PIN")
    stored = tab.page.evaluate(STORED)
    assert parent.key not in stored and "bicycle" not in stored and not re.search(r"unlock\W+\w{64}", stored)
    switch(tab)
    tab.page.get_by_label("PIN", exact=True).fill("1111")
    tab.in_dialog("Unlock").click()
    expect(tab.page.get_by_role("alert")).to_have_text("That is not the PIN.")
    for each in (tab, other):
        expect(each.chats).to_have_count(0)
    tab.page.get_by_label("PIN", exact=True).fill("2468")
    tab.in_dialog("Unlock").click()
    for each in (tab, other):
        expect(each.chats).to_have_text(["Presents"])
        expect(each.page.get_by_role("dialog")).to_have_count(0)
    tab.page.locator("#person").click()
    tab.button("Lock").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text("If you forget it")


def test_a_parents_other_tab_leaves_no_way_in_and_no_draft(scripted, open_tab):
    parent, child = Device(scripted), open_tab(link(scripted))
    parent.call("POST", "/me/pin", {"new": "2468"}).raise_for_status()
    tab = open_tab(link(scripted, parent), ready=False)
    tab.in_dialog("Sign in").click()
    tab.page.get_by_label("PIN", exact=True).fill("2468")
    tab.in_dialog("Unlock").click()
    tab.ready().box.fill("a bicycle")
    tab.page.goto(f"{scripted.url}/health")
    child.page.bring_to_front()
    switch(child)
    expect(child.page.get_by_role("dialog")).to_contain_text("’s PIN")
    tab.page.route("**/me", lambda route: route.abort())
    tab.page.goto(scripted.url)
    expect(tab.notices).to_contain_text("Trying again")
    expect(tab.box).to_have_count(0)
    assert "bicycle" not in tab.page.evaluate(STORED)


def test_a_pin_that_is_set_elsewhere_locks_this_browser(scripted, open_tab):
    device = Device(scripted)
    device.store("c", "Presents", "question")
    tab = open_tab(link(scripted, device))
    tab.chats.first.click()
    Device(scripted, person=device.person).call("POST", "/me/pin", {"new": "2468"}).raise_for_status()
    expect(tab.page.get_by_role("dialog")).to_contain_text("’s PIN")
    expect(tab.page.locator("body")).not_to_contain_text(re.compile("Presents|question"))
    tab.until(lambda: device.key not in tab.page.evaluate(STORED))


def test_an_admin_makes_an_assistant_that_apps_can_ask_for_too(start_scripted, open_tab):
    server = start_scripted()
    child, tab = Device(server), owners_view(server, open_tab, "Models")
    tab.button("New assistant").click()
    tab.page.get_by_label("Its name").fill("Homework helper")
    tab.page.get_by_label("What it should do").fill("Give hints.")
    tab.in_dialog("Save").click()
    tab.button("Edit Homework helper").click()
    tab.page.get_by_label("What it should do").fill("Give only hints.")
    tab.in_dialog("Save").click()
    expect(tab.page.locator("#model option").last).to_have_text("Homework helper")
    tab.until(
        lambda: (
            child.call("POST", "/api/show", {"model": "homework helper"}).json()["system"]
            == "Give only hints."
        )
    )
    assert len(server.model_processes()) == 1
    child.set("--models", "Homework helper")
    tab.button("Remove Homework helper").click()
    expect(tab.page.get_by_role("dialog").last).to_contain_text(f"the only one that {child.person} may use")


def test_a_chat_stays_with_its_assistant_through_two_new_names(start_scripted, open_tab):
    server = start_scripted()
    server.say("Yes.")
    owner = Device(server, "--admin")
    assistant = {"name": "Tutor", "model": "tiny", "prompt": "Give hints."}
    owner.call("POST", "/admin/assistants", assistant).raise_for_status()
    owner.ask("homework", "Help?", model="Tutor")
    tab = open_tab(link(server, owner))
    tab.chats.first.click()
    picker = tab.page.locator("#model")
    expect(picker).to_have_value("Tutor")
    for was, name in (("Tutor", "Coach"), ("Coach", "Guide")):
        owner.call("POST", "/admin/assistants", assistant | {"was": was, "name": name}).raise_for_status()
        expect(picker).to_have_value(name)
    expect(tab.notices).to_be_empty()
    tab.ask("And now?")
    assert owner.settled("homework")["messages"][-1]["model"] == "Guide"
    owner.call("POST", "/admin/assistants", assistant).raise_for_status()
    assert owner.get("/v1/models/Guide")["former_names"] == ["Coach"]


def test_pin_save_and_send_a_chat(scripted, open_tab):
    giver, taker, full = Device(scripted), Device(scripted), Device(scripted)
    full.set("--storage", "2K")
    scripted.say("**Flour**\n```\nmix")
    file = giver.attach("c", "eggs.txt", b"Six " * 200).json()["id"]
    giver.ask("c", "Crêpes", files=[file])
    giver.ask("d", "Newer")
    full.store("own", "Own", "x" * 500)
    tab, other = open_tab(link(scripted, giver)), open_tab(link(scripted, taker), locale="en")

    def share():
        tab.chats.filter(has_text="Crêpes").hover()
        tab.page.locator(".chat", has_text="Crêpes").get_by_role("button", name="Pin or share").click()

    share()
    tab.button("Pin").click()
    expect(tab.chats).to_have_text(["Crêpes", "Newer"])
    share()
    with tab.page.expect_download() as saved:
        tab.in_dialog("Save").click()
    text = saved.value.path().read_text()
    assert text.startswith(f"# Crêpes\n\n## {giver.person}\n\nAttached: eggs.txt\n\nCrêpes\n\n## ")
    assert text.endswith("\n\n**Flour**\n```\nmix\n```\n")
    for whom, said in ((taker, "has a copy"), (full, "has no room"), (taker, "has a copy")):
        row = tab.page.get_by_role("listitem").filter(has=tab.page.get_by_text(whom.person, exact=True))
        row.get_by_role("button").click()
        expect(tab.page.get_by_role("dialog")).to_contain_text(f"{whom.person} {said}")
    expect(other.chats).to_have_text([f"Crêpes (from {giver.person})"])
    giver.call("DELETE", "/chats/c")
    [copy] = taker.get("/chats")["chats"]
    assert taker.call("GET", f"/chats/{copy['id']}/files/{file}").content == b"Six " * 200
    assert full.titles() == ["Own"] and full.get("/me")["storage"]["used"] < 1500


def test_a_child_sees_their_rules_early_and_no_flag_or_token(scripted, open_tab):
    scripted.say("<think>**Hm**</think>Yes.")
    child = Device(scripted)
    child.set("--tokens-per-day", 10)
    tab = open_tab(link(scripted, child))
    tab.ask("Hello")
    expect(tab.notices).to_have_text("You have used all of today’s share. There is more after midnight.")
    assert "token" not in tab.page.locator("main").inner_text()
    tab.button("Details").click()
    expect(tab.page.get_by_text("tokens of context")).to_be_visible()
    tab.log.locator("summary").click()
    expect(tab.log.locator("details strong")).to_have_text("Hm")
    child.set("--tokens-per-day", "none", "--hours", "03:00-03:01")
    expect(tab.notices).to_contain_text("You can ask from 03:00 to 03:01")
    tab.button("Settings").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text("Your hours")
    errors = [
        child.server.http.post("/v1/embeddings", json={"input": "a"}).json()["error"],
        {"message": "Give a working one with --chat-template-file.", "code": "bad_template"},
        {"message": "`--help`.pdf is damaged. Send another.", "code": "invalid_attachment"},
    ]
    words = tab.page.evaluate(
        "(errors) => import('/web/words.js').then((words) => errors.map((e) => words.inPlainWords(e)))",
        errors,
    )
    assert words == [
        "This server has no embedding model. Ask whoever runs this server.",
        "That model is not set up properly. Pick another at the top. Ask whoever runs this server.",
        "`--help`.pdf is damaged. Send another.",
    ]


def test_the_owners_forms_warn_and_put_errors_at_their_fields(start_scripted, open_tab):
    server = start_scripted("--trust-network", "192.0.2.0/24", "--time-zone", "UTC")
    child = Device(server, "--expires", "2031-01-31T00:00+00:00")
    child.store("c", "Title", "question")
    tab = owners_view(server, open_tab, timezone_id="America/New_York")
    card, dialog = tab.page.get_by_role("list", name=child.person), tab.page.get_by_role("dialog").last
    expect(card).to_contain_text("expires 2031-01-31")
    card.get_by_role("button", name="Rules").click()
    for said in ("whoever signs out there has no rules", "America/New_York under Set-up"):
        expect(dialog).to_contain_text(said)
    tab.page.get_by_label("Hours").fill("late")
    tab.in_dialog("Save").click()
    expect(dialog.locator("label:has([name=hours]) + [role=alert]")).to_have_text(
        re.compile("^'late' is not like")
    )
    tab.in_dialog("Cancel").click()
    tab.button(f"Revoke {child.name}").click()
    expect(dialog).to_contain_text("their last key")
    tab.in_dialog("Revoke").click()
    expect(card).to_contain_text(f"app.py key add 'device 1' --person {child.person} --state-dir /")
    tab.page.get_by_role("listitem").filter(has_text="this device").get_by_role("button").click()
    tab.page.get_by_label("Expires").fill("2031-01-31")
    tab.in_dialog("Save").click()
    expect(dialog).to_contain_text("Lock yourself out?")


def test_a_damaged_download_and_a_cancelled_one_are_mended_on_the_page(
    start_scripted, open_tab, hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # It remembers where earlier downloads are.
    server = start_scripted(name="home")
    server.cli("model", "add", "o/m-GGUF", "--name", "mine", "--top-k", 3).check_returncode()
    server.stop()
    [file] = (tmp_path / "hf").rglob("*.gguf")
    file.write_bytes(file.read_bytes()[:5000])
    (unfinished := file.resolve().with_name("0a.resume")).write_bytes(bytes(2048))
    server = start_scripted(name="home")
    server.say("Yes.")
    tab = owners_view(server, open_tab, "Models")
    tab.button("Download again").click()
    tab.in_dialog("Download").click()
    expect(tab.button("Download again")).to_have_count(0)
    assert server.chat("hi", model="mine").json()["model"] == "mine"
    assert "top_k" in server.cli("model", "list", "--json").stdout
    tab.button("Discard").click()
    expect(tab.button("Discard")).to_have_count(0)
    assert not unfinished.exists() and file.exists()
