"""Backups, damage, and what else can happen to the state folder."""

import io
import json
import os
import signal
import sqlite3
import stat
from contextlib import closing

import pytest

from hearthd.store import backup
from hearthd.store.chat_parts import StoredMessage
from hearthd.store.chats import ChatStore
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.repair import rescue
from tests.harness import run_cli, sse_data, user, wait_until
from tests.household.kit import Device


def zero_a_page_of(path, table, leaf=0):
    with closing(sqlite3.connect(path)) as db:
        (page,), (size,) = (
            db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone(),
            db.execute("PRAGMA page_size").fetchone(),
        )
    with path.open("r+b") as file:
        if leaf:  # An interior page's header ends with its last child. Each cell begins with another.
            file.seek((page - 1) * size + 12 + 2 * leaf)
            file.seek((page - 1) * size + int.from_bytes(file.read(2)))
            page = int.from_bytes(file.read(4))
        file.seek((page - 1) * size)
        file.write(bytes(size))


def test_a_backup_moves_a_household_and_both_commands_are_safe_while_serving(home, start_scripted, tmp_path):
    home.say("word " * 100, delay=0.01)
    device, file = Device(home), tmp_path / "copy of it.db"
    device.store("old", "Old", "remember the heron")
    device.send("busy", "Go on")
    assert "Wrote" in home.cli("backup", file).stdout
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert device.settled("busy")["messages"][1]["content"] == "word " * 100

    device.server = new = start_scripted()
    earlier = Device(new)
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "Nothing was changed" in new.cli("restore", notes).stderr
    assert "no earlier backup" in new.cli("backup", notes).stderr
    assert "Restored" in new.cli("restore", file).stdout
    assert device.titles("heron") == ["Old"]
    assert earlier.call("GET", "/me").status_code == 401
    back = new.cli("restore", *new.state_dir.glob("backups/*before-restore.db")).stdout
    assert f"These keys now work here: {earlier.name}." in back
    assert "no earlier backup" in new.cli("backup", home.state_dir / "hearthd.db").stderr
    assert earlier.call("GET", "/me").status_code == 200


@pytest.mark.slow
def test_a_damaged_usage_page_is_found_and_the_keys_are_rescued(start_scripted):
    server = start_scripted(name="home")
    server.say("Yes.")
    device = Device(server)
    device.ask("c", "kept")
    server.stop()
    zero_a_page_of(server.state_dir / "hearthd.db", "usage")
    device.server = server = start_scripted(name="home")
    assert device.titles() == ["kept"]
    (problem,) = [line for line in server.cli("doctor", "--port", 0).stdout.splitlines() if "PROBLEM" in line]
    assert "is damaged" in problem and "repair" in problem and "repair" in server.log
    assert "Rescued 1 key and 1 chat. Some rows of usage" in server.cli("repair").stdout
    assert device.titles("kept") == ["kept"]
    assert "sound" in server.cli("repair").stdout


def test_repair_keeps_the_messages_on_both_sides_of_a_damaged_page(tmp_path):
    database = Database(tmp_path).prepare()
    store = ChatStore(database, KeyStore(database).add("one").person.id, None)
    messages = [
        StoredMessage(
            id=f"m{at}", parent=f"m{at - 1}" if at else None, role="user", content=f"word{at} " * 50
        )
        for at in range(200)
    ]
    messages[0].files = [store.add_file("c", "invoice.txt", b"Rent", picture=False)]
    store.add("c", messages)
    zero_a_page_of(database.path, "messages", leaf=3)
    assert rescue(database).harmed == ["messages"]
    chat = store.read("c")
    path = [message.id for message in chat.path(chat.leaf)]
    assert 180 < len(path) < 200 and (path[0], path[-1]) == ("m0", "m199")
    assert store.listing("word199") and store.listing("invoice") and not backup.damage(database.path)


def test_an_answer_that_a_restore_overtakes_leaves_the_chat_as_it_was(tmp_path):
    database = Database(tmp_path).prepare()
    store = ChatStore(database, KeyStore(database).add("one").person.id, None)
    store.add("c", [StoredMessage(id="old", role="user", content="Hi")])
    backup.write_backup(database, file := tmp_path / "backup.db")
    answer = StoredMessage(id="answer", parent="new", role="assistant")
    store.add("c", [StoredMessage(id="new", parent="old", role="user", content="More"), answer])
    backup.restore(database, io.BytesIO(file.read_bytes()), "file")
    store.save("c", answer)
    assert list(store.read("c").messages) == ["old"]


def test_repair_names_the_people_who_lost_their_rules(tmp_path):
    database = Database(tmp_path).prepare()
    KeyStore(database).add("phone", "Child")
    zero_a_page_of(database.path, "people")
    assert "and their PIN: phone." in run_cli("repair", "--state-dir", tmp_path).stdout


def test_a_missing_file_is_not_taken_for_a_first_start_in_silence(tmp_path):
    database = Database(tmp_path / "state").prepare()
    run_cli("backup", tmp_path / "last.db", "--state-dir", tmp_path / "state")
    database.path.unlink()
    for command in (("doctor", "--port", 0), ("key", "list")):
        result = run_cli(*command, "--state-dir", tmp_path / "state")
        assert "is missing" in result.stderr and f"restore {tmp_path / 'last.db'}" in result.stderr


def test_an_empty_file_is_no_first_start_and_the_last_backup_is_offered(tmp_path):
    def cli(*args):
        return run_cli(*args, "--state-dir", tmp_path / "state")

    cli("key", "add", "phone")
    cli("backup", tmp_path / "last.db")
    (tmp_path / "state/hearthd.db").write_bytes(b"")
    start = cli("--host", "127.0.0.1", "--port", 0)
    assert (
        start.returncode == 1
        and "is empty" in start.stderr
        and f"restore {tmp_path / 'last.db'}" in start.stderr
    )
    cli("restore", tmp_path / "last.db")
    assert json.loads(cli("key", "list", "--json").stdout)[0]["name"] == "phone"


@pytest.mark.slow
def test_sighup_ends_streams_and_saves_usage_as_sigterm_does(start_scripted):
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    server = start_scripted()
    signal.signal(signal.SIGHUP, handler)
    server.say("x" * 1000, delay=0.01)
    device = Device(server)
    device.send("c", "stored")
    wait_until(lambda: "xx" in device.get("/chats/c")["messages"][1].get("content", ""))
    with server.http.stream(
        "POST", "/v1/chat/completions", json={"messages": user("hi"), "stream": True}
    ) as reply:
        events = sse_data(reply)
        next(event for event in events if event["choices"][0]["delta"].get("content"))
        os.kill(server.process.pid, signal.SIGHUP)
        assert list(events)[-1]["error"]["code"] == "shutting_down"
    assert server.process.wait(30) == 0
    assert len(json.loads(server.cli("usage", "--json").stdout)) == 2
    with closing(sqlite3.connect(server.state_dir / "hearthd.db")) as db:
        assert "xx" in db.execute("SELECT json FROM messages WHERE number = 2").fetchone()[0]


@pytest.mark.slow
def test_a_second_server_on_one_folder_is_warned_and_budgets_hold(home, start_scripted):
    home.say("x" * 200)
    second = start_scripted("--state-dir", home.state_dir)
    second.say("x" * 200)
    assert "Another hearthd" in second.log and "Another hearthd" not in home.log
    device = Device(home, "--tokens-per-day", 100)
    assert second.chat("hi", device.headers, max_tokens=200).status_code == 200
    wait_until(lambda: device.name in home.cli("usage").stdout)
    assert home.chat("hi", device.headers).status_code == 429
    assert second.metric("disk_cache_bytes") == 0
    assert json.loads(home.cli("key", "add", "linked", "--json").stdout)["link"].startswith(home.url)


def test_the_log_gives_a_refusals_cause_and_path_and_no_text(home):
    home.chat("private words", temperature="private")
    home.http.get("/v1/audio/speech/hd-0123456789abcdef?key=private")
    bad, lost = home.log.splitlines()[-2:]
    assert "/v1/chat/completions 400" in bad and bad.endswith("error=invalid_request param=temperature")
    assert "/v1/audio/speech/… 404" in lost and "private" not in bad + lost


def test_no_command_makes_an_empty_database_under_a_running_server(start_scripted):
    server = start_scripted()
    device = Device(server)
    device.get("/me")
    (server.state_dir / "hearthd.db").unlink()
    assert "has been deleted" in server.cli("key", "list").stderr
    assert not (server.state_dir / "hearthd.db").exists()
    assert device.call("GET", "/v1/models").status_code == 200
