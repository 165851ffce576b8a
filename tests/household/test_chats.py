"""Stored chats, through their routes."""

import json
import re
import sqlite3
from contextlib import closing

import httpx
import pytest

from tests.harness import wait_until
from tests.household.kit import Device, new_id, on_disk
from tests.tiny_models import write_tiny


def test_a_chat_is_on_each_of_a_persons_devices_and_outlasts_their_keys(home):
    home.say("Try crêpes.")
    phone = Device(home)
    laptop = Device(home, person=phone.person.upper())
    file = phone.attach("c", "menu.txt", b"Eggs and flour").json()
    assert phone.ask("c", "Dinner?", files=[file["id"]])["content"] == "Try crêpes."
    phone.call("PATCH", "/me/preferences", {"system": "Be brief."})
    laptop.call("PATCH", "/me/preferences", {"length": 3})
    for device in (phone, laptop):
        home.cli("key", "revoke", device.name)

    new = Device(home, person=phone.person)
    question, answer = new.get("/chats/c")["messages"]
    assert (new.titles(), question["files"]) == (["Dinner?"], [file])
    assert new.call("GET", f"/chats/c/files/{file['id']}").content == b"Eggs and flour"
    assert new.get("/me")["preferences"] == {
        "system": "Be brief.",
        "length": 3,
        "temperature": None,
        "model": "",
        "language": "",
    }
    short = new.ask("c", "More?", parent=answer["id"])
    assert (short["content"], short["code"]) == ("Try", "own_length")
    assert short["used"] > answer["used"] + len("Be brief.")


def test_two_devices_add_versions_and_sending_twice_adds_nothing(home):
    home.say("Yes.")
    left = Device(home)
    right = Device(home, person=left.person)
    start = left.ask("c", "start")["id"]
    left.ask("c", "left", parent=start)
    for _ in range(2):
        right.ask("c", "right", parent=start, id="answer", question="question")
    messages = left.get("/chats/c")["messages"]
    assert [each["content"] for each in messages if each.get("parent") == start] == ["left", "right"]
    assert len(messages) == 6
    assert right.send("gone", "hi", parent="unknown").status_code == 404
    assert right.titles() == ["start"]


def test_an_answer_goes_on_with_no_connection_and_is_picked_up_where_it_stands(home):
    text = " ".join(map(str, range(60)))
    home.say(text, delay=0.008)
    phone = Device(home)
    laptop = Device(home, person=phone.person)
    phone.send("c", "Count")
    next(news for news in phone.events("c") if news.get("content"))
    assert laptop.send("c", "Me too").json()["error"]["code"] == "answer_running"

    events = laptop.events("c")
    seen = next(events)["chat"]["messages"][-1]["content"]
    assert 0 < len(seen) < len(text)
    for news in events:
        if "chat" in news:
            break
        seen += news.get("content", "")
    assert text.startswith(seen) and len(seen) > len(text) // 2
    assert laptop.settled("c")["messages"][-1]["content"] == text


def test_stop_keeps_the_text_and_continue_goes_on_from_it(home):
    home.say("word " * 300, delay=0.01)
    device = Device(home)
    answer = device.send("c", "Go").json()["id"]
    next(news for news in device.events("c") if news.get("content"))
    Device(home, person=device.person).call("POST", "/chats/c/stop")
    stopped = device.settled("c")["messages"][-1]
    assert stopped["state"] == "stopped" and 0 < len(stopped["content"]) < 1000
    home.wait_idle()
    home.say("end")
    device.call("POST", "/chats/c/answers", {"id": answer, "resume": True})
    _, whole = device.settled("c")["messages"]
    assert (whole["content"], whole.get("state", "done")) == (stopped["content"] + "end", "done")


def test_a_refused_message_does_not_take_the_earlier_ones_with_it(home):
    home.say("Yes.")
    device = Device(home)
    first = device.ask("c", "a" * 500)
    refused = device.ask("c", "b" * 3000, parent=first["id"])
    assert (refused["state"], refused["code"]) == ("failed", "context_length_exceeded")
    broken = device.attach("c", "broken.pdf", b"%PDF-1.4 cut short").json()
    damaged = device.ask("c", "Read it", parent=refused["id"], files=[broken["id"]])
    assert "broken.pdf" in damaged["error"]
    later = device.ask("c", "Well?", parent=damaged["id"])
    assert first["used"] < later["used"] < first["used"] + 200 and "dropped" not in later


def test_what_ended_an_answer_is_named(home):
    home.say("x" * 3000)
    device = Device(home)
    assert device.ask("alone", "a" * 1800)["code"] == "full"
    device.store("later", "Later", "a" * 600, "Yes.")
    crowded = device.ask("later", "b" * 600, parent="m1")
    assert crowded["code"] == "context"
    home.say("end")
    device.call("POST", "/chats/later/answers", {"id": crowded["id"], "resume": True})
    assert device.settled("later")["messages"][-1]["content"] == crowded["content"] + "end"


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("don't", ["English"]),
        ("DON’T crepe", ["English"]),
        ("english syrup", ["English"]),
        ("syrup 天气", []),
        ("天气", ["Chinese"]),
        ("气天", []),
        ("ПОГОД", ["Russian"]),
        ("мир 🦔", ["Russian"]),
        ("मौसम", ["Hindi"]),
        ('" OR * NEAR( - \x00', []),
        ("crêpes ?", ["English"]),
        ("lodz tromso", ["English"]),
    ],
)
def test_search(home, query, found):
    device = Device(home)
    device.store("a", "English", "I don’t like Crêpes", "Try syrup, in Łódź or Tromsø.")
    device.store("b", "Chinese", "今天的天气很好")
    device.store("c", "Russian", "Погода, мир🦔")
    device.store("d", "Hindi", "आज का मौसम")
    assert device.titles(query) == found


def test_importing_a_newer_copy_shows_what_it_adds_and_removes_nothing(home):
    device = Device(home)
    assert device.store("a&b", "Old", "one", "two").json()["gained"]
    chat = device.store("a&b", "New", "one", "two, and more", "three").json()["id"]
    assert not device.store("a&b", "Older", "one", "tw").json()["gained"]
    stored = device.get(f"/chats/{chat}")
    assert (stored["title"], stored["leaf"]) == ("Old", "m2")
    assert [each["content"] for each in stored["messages"]] == ["one", "two, and more", "three"]


def test_deleting_leaves_nothing_in_the_database_or_the_cache_and_keeps_other_chats(home):
    home.say("Noted.")
    device, secret, kept = Device(home), b"xylophonist" + new_id().encode(), b"keeper" + new_id().encode()
    file = device.attach("doomed", "a.txt", secret).json()
    # Twice, since one copy may lie across two of the cache's blocks.
    device.ask("doomed", secret.decode() * 2, files=[file["id"]])
    other = device.ask("kept", kept.decode() * 2)
    wait_until(lambda: on_disk(home, secret) == on_disk(home, kept) == {".db", ".kv"})
    assert device.call("DELETE", "/chats/doomed").status_code == 200
    assert on_disk(home, secret) == on_disk(home, secret[3:-3]) == set()
    assert device.titles() == [kept.decode() * 2]

    reused = home.metric("reused_tokens_total")
    device.ask("doomed", secret.decode())
    assert home.metric("reused_tokens_total") == reused
    device.ask("kept", "More", parent=other["id"])
    assert home.metric("reused_tokens_total") > reused


def test_a_temporary_chat_touches_no_file_and_a_removed_person_leaves_none(start_scripted):
    server = start_scripted(name="home")
    server.say("Noted.")
    device, leaving = Device(server), Device(server)
    file = device.attach("temp-1", "a.txt", b"fleeting words").json()
    first = device.ask("temp-1", "fleeting words", files=[file["id"]])
    device.ask("temp-1", "More", parent=first["id"])
    assert server.metric("reused_tokens_total") > 0 and device.titles() == []
    leaving.ask("c", "departed words")
    leaving.call("POST", "/v1/completions", {"prompt": "departed words"})
    device.ask("c", "lasting words" * 2)
    assert "1 chat" in server.cli("person", "remove", leaving.person).stdout
    server.stop()

    server = start_scripted(name="home")
    assert on_disk(server, b"lasting words") == {".db", ".kv"}
    assert on_disk(server, b"fleeting words") == on_disk(server, b"departed words") == set()
    assert server.chat("hi", leaving.headers).status_code == 401


def test_storage_has_a_limit_and_unsent_files_give_it_back(home):
    home.say("Yes.")
    device = Device(home)
    device.set("--storage", "100K")
    file = device.attach("c", "a.txt", b"a" * 90_000).json()
    for reply in (
        device.attach("c", "b.txt", b"b" * 20_000),
        device.send("c", "c" * 20_000),
        device.store("d", "D", "d" * 20_000),
    ):
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "storage_full")
    assert device.titles() == []
    device.call("DELETE", f"/chats/c/files/{file['id']}")
    assert device.store("d", "D", "d" * 20_000, "Begun").status_code == 200
    assert 20_000 < device.get("/me")["storage"]["used"] < 22_000
    device.set("--storage", "10K")
    wait_until(lambda: device.store(new_id(), "E", "e").status_code == 413)
    assert device.call("POST", "/chats/d/answers", {"id": "m1", "resume": True}).status_code == 413


def test_a_file_that_was_read_ahead_and_never_sent_leaves_nothing(home):
    device, secrets = Device(home), [new_id().encode() * 3 for _ in range(2)]
    files = [
        device.attach(chat, "a.txt", secret).json()["id"] for chat, secret in zip("ab", secrets, strict=True)
    ]
    for chat, file in zip("ab", files, strict=True):
        assert device.call("POST", f"/chats/{chat}/read-ahead", {"files": [file]}).json()["read"]
    wait_until(lambda: on_disk(home, secrets[0][:20]) == on_disk(home, secrets[1][:20]) == {".db", ".kv"})
    device.call("DELETE", f"/chats/a/files/{files[0]}")
    with closing(sqlite3.connect(home.state_dir / "hearthd.db")) as db, db:
        db.execute("UPDATE files SET added = added - 86401 WHERE id = ?", (files[1],))
    device.titles()
    assert on_disk(home, secrets[0][:20]) == on_disk(home, secrets[1][:20]) == set()


def test_reading_ahead_leaves_only_the_typed_words_to_compute(home, start_server, tmp_path):
    # A model with a sliding window or a recurrent state cannot go back to the middle of what it has read.
    hybrid = start_server(write_tiny("hybrid", tmp_path / "hybrid.gguf"), "--max-tokens", 2, "--ctx", 2048)
    home.say("Yes.")
    for server in (home, hybrid):
        device = Device(server, "--requests-per-minute", 1, "--max-parallel", 1)
        draft = {"files": [device.attach("c", "notes.txt", b"note " * 260).json()["id"]]}
        assert device.call("POST", "/chats/c/read-ahead", draft).json()["tokens"] > 1300
        assert device.titles() == []
        before = server.metric("prompt_tokens_total")
        assert device.ask("c", "What is it?", **draft)["used"] > 1300
        assert 11 <= server.metric("prompt_tokens_total") - before < 40


def test_no_route_reaches_another_persons_chat_and_admin_routes_refuse_other_keys(home):
    home.say("private answer " * 100, delay=0.02)
    victim, admin = Device(home), Device(home, "--admin")
    sent, unsent = (victim.attach("c", name, b"private file").json()["id"] for name in ("a.txt", "b.txt"))
    victim.send("c", "private question", id="answer", question="question", files=[sent])
    wait_until(lambda: "private" in victim.get("/chats/c")["messages"][1].get("content", ""))
    person = victim.get("/me")["id"]
    routes = [route.split() for route in home.http.get("/").json()["routes"]]
    body = {
        "id": "answer",
        "parent": "question",
        "resume": True,
        "files": [sent],
        "title": "Mine",
        "leaf": "answer",
        "person": admin.get("/me")["id"],
    }

    def walk(device, prefix):
        for method, pattern in [route for route in routes if route[1].startswith(prefix)]:
            for file in (sent, unsent):
                values = {
                    "chat": "c",
                    "file": file,
                    "person": person,
                    "name": victim.name,
                    "message": "answer",
                }
                path = re.sub(r"<(\w+)[^>]*>", lambda found, values=values: values[found[1]], pattern)
                with home.http.stream(
                    method, path, json=body if method != "GET" else None, headers=device.headers
                ) as reply:
                    text = next(reply.iter_lines())
                assert "private" not in text
                yield f"{method} {pattern}", reply.status_code, text

    refusals = {status for _, status, _ in walk(victim, "/admin")}
    assert refusals == {403} and sum(path.startswith("/admin") for _, path in routes) > 10
    for stranger in (admin, Device(home)):
        for route, status, text in walk(stranger, "/chats/"):
            if route.endswith("/events"):
                assert text == 'data: {"chat":null}'
            elif "/speech/" in route:  # This server has no voice. tests/speech has the case.
                assert status == 400
            elif route.startswith("POST") and route.endswith("/files"):  # It begins a chat of their own.
                stranger.call("DELETE", "/chats/c")
            else:
                assert status == 404, route
        assert stranger.titles() == stranger.titles("private") == []
        assert stranger.call("DELETE", f"/me/keys/{victim.name}").status_code == 404
    shown = [admin.get(path) for method, path in routes if method == "GET" and path.startswith("/admin")]
    assert "private" not in json.dumps(shown) and victim.person in json.dumps(admin.get("/admin/work"))

    # Nor can an admin make a key that would open them, even after revoking theirs.
    chat = victim.get("/chats/c")
    assert (chat["title"], chat["writing"]) == ("private question", "answer")
    assert victim.call("GET", f"/chats/c/files/{unsent}").status_code == 200
    for _ in range(2):
        assert admin.call("POST", "/admin/keys", {"name": "spy", "person": person}).status_code == 403
        admin.call("DELETE", f"/admin/keys/{victim.name}")
    assert admin.call("POST", "/admin/keys", {"name": victim.person}).status_code == 409
    home.wait_idle()


def test_a_trusted_address_has_only_temporary_chats_and_no_owners_view(start_scripted):
    limits = {"SCRIPT_LIMITS": '{"UNWATCHED_SECONDS": 0, "TEMPORARY_CHAT_SECONDS": 1}'}
    server = start_scripted("--trust-network", "127.0.0.1/32", "--trust-admin", env=limits)
    server.say("word " * 300, delay=0.02)
    with httpx.Client(base_url=server.url, trust_env=False) as guest:
        body = {"id": "a", "question": "q", "content": "hi"}
        for path in ("/chats/c/answers", "/me/keys", "/admin/keys"):
            assert guest.post(path, json=body | {"name": "x"}).status_code == 403
        assert guest.post("/chats/temp-c/answers", json=body).status_code == 200
        # Nobody watches it, so it is stopped, and then the chat expires.
        wait_until(lambda: guest.get("/chats/temp-c").status_code == 404, 20)
    assert " cancelled " in server.log


def test_what_was_shown_as_saved_survives_a_kill_and_an_answer_waits_for_the_disk(start_scripted):
    server = start_scripted(name="home")
    server.say("word " * 300, delay=0.02)
    device, database = Device(server), server.state_dir / "hearthd.db"
    device.send("waits", "first")
    # By its first word, the answer has read all that it needs from the database.
    wait_until(lambda: device.get("/chats/waits")["messages"][1].get("content"))
    database.rename(aside := database.with_suffix(".aside"))
    assert "deleted" in device.send("other", "refused").json()["error"]["message"]
    device.call("POST", "/chats/waits/stop").raise_for_status()
    wait_until(lambda: "not saved yet" in server.log)
    assert not database.exists()
    aside.rename(database)
    shown = device.get("/chats/waits")
    assert "deleted" in shown["unsaved"]
    wait_until(lambda: not device.get("/chats/waits")["unsaved"])
    device.send("cut", "second")
    server.process.kill()

    device.server = start_scripted(name="home")
    assert device.get("/chats/waits")["messages"] == shown["messages"]
    cut = device.get("/chats/cut")
    assert (cut["messages"][0]["content"], cut["messages"][1]["state"], cut["writing"]) == (
        "second",
        "writing",
        None,
    )
    with closing(sqlite3.connect(database)) as db:
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_an_answer_is_not_shown_as_finished_until_it_is_on_the_disk(home):
    home.say("word " * 20, delay=0.01)
    device = Device(home)
    device.send("c", "Go on")
    wait_until(lambda: device.get("/chats/c")["messages"][1].get("content"))
    with closing(sqlite3.connect(home.state_dir / "hearthd.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        wait_until(lambda: device.get("/chats/c")["messages"][1]["content"] == "word " * 20)
        home.wait_idle()
        shown = device.get("/chats/c")
        assert shown["writing"] and shown["messages"][1]["state"] == "writing"
        other.rollback()
        last = device.settled("c")["messages"][1]
        (saved,) = other.execute("SELECT json FROM messages WHERE id = ?", (last["id"],)).fetchone()
    assert json.loads(saved) == last and last["content"] == "word " * 20
    assert device.send("c", "More", parent=last["id"]).is_success


def test_removing_an_unsent_file_keeps_the_chats_cache_and_its_running_answer(home):
    home.say("Yes.")
    device, secret = Device(home), new_id().encode() * 3
    first = device.ask("c", "note " * 200)
    file = device.attach("c", "a.txt", secret).json()["id"]
    device.call("POST", "/chats/c/read-ahead", {"parent": first["id"], "files": [file]}).raise_for_status()
    wait_until(lambda: on_disk(home, secret[:20]) == {".db", ".kv"})
    home.say("word " * 20, delay=0.01)
    device.send("c", "Never mind", parent=first["id"]).raise_for_status()
    device.call("DELETE", f"/chats/c/files/{file}").raise_for_status()
    assert on_disk(home, secret[:20]) == set()
    second = device.settled("c")["messages"][-1]
    assert second["content"] == "word " * 20

    other = device.attach("c", "b.txt", b"More").json()["id"]
    device.call("POST", "/chats/c/read-ahead", {"parent": second["id"], "files": [other]}).raise_for_status()
    device.call("DELETE", f"/chats/c/files/{other}").raise_for_status()
    home.say("Yes.")
    before = home.metric("reused_tokens_total")
    device.ask("c", "And then?", parent=second["id"])
    assert home.metric("reused_tokens_total") - before > first["used"] - 128


def test_head_on_a_stream_gets_its_headers_and_nothing_fails(home):
    device = Device(home)
    device.store(chat := new_id(), "Title", "Text").raise_for_status()
    reply = device.call("HEAD", f"/chats/{chat}/events")
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream")
    assert device.titles() == ["Title"]
    assert "Traceback" not in home.log
