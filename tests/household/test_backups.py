"""What a backup holds, what goes on beside one, and the ways out of a full disk."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date

import pytest

from hearthd.store import backup
from hearthd.store.chat_parts import StoredMessage
from hearthd.store.chats import ChatStore
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from tests.harness import ROOT, run_cli, wait_until
from tests.household.kit import Device


def household(folder):
    database = Database(folder).prepare()
    return database, ChatStore(database, KeyStore(database).add("one").person.id, None)


def add_chat(store, chat, text, *files):
    held = [store.add_file(chat, f"{at}.txt", data, picture=False) for at, data in enumerate(files)]
    store.add(chat, [StoredMessage(id="q", role="user", content=text, files=held)])


def chats_in(path):
    with closing(sqlite3.connect(path)) as db:
        return {chat for (chat,) in db.execute("SELECT id FROM chats")}


def test_a_backup_brings_back_named_models_with_their_options(start_scripted, tiny_model, tmp_path):
    def old(*args):
        return run_cli(*args, "--state-dir", tmp_path / "old").check_returncode()

    old("model", "add", tiny_model, "--name", "tutor")
    old("model", "set", "tutor", "--system-prompt", "Give hints and no answers.")
    old("backup", tmp_path / "copy.db")
    server = start_scripted()
    assert "holds no weights" not in server.cli("restore", tmp_path / "copy.db").stdout
    wait_until(lambda: "tutor" in server.http.get("/v1/models").text)
    shown = server.http.post("/api/show", json={"model": "tutor"}).json()
    assert shown["system"] == "Give hints and no answers."


def test_a_restore_names_the_weights_that_are_missing(tiny_model, tmp_path):
    shutil.copyfile(tiny_model, model := tmp_path / "mine.gguf")
    run_cli("model", "add", model, "--name", "tutor", "--state-dir", tmp_path / "old")
    run_cli("backup", tmp_path / "copy.db", "--state-dir", tmp_path / "old")
    model.unlink()
    restored = run_cli("restore", tmp_path / "copy.db", "--state-dir", tmp_path / "new")
    assert f"model add {model} --name tutor" in restored.stdout


def test_each_acknowledged_message_is_in_the_restored_file_or_in_the_one_it_replaced(home, tmp_path):
    device, sent = Device(home), set()
    home.cli("backup", file := tmp_path / "copy.db").check_returncode()
    with ThreadPoolExecutor(1) as pool:
        restoring = pool.submit(home.cli, "restore", file)
        while not restoring.done():
            device.store(chat := f"during{len(sent)}", "Title", "Text").raise_for_status()
            sent.add(chat)
    restoring.result().check_returncode()
    kept = max(home.state_dir.glob("backups/*before-restore.db"))
    assert sent and sent <= chats_in(kept) | chats_in(home.state_dir / "hearthd.db")


def test_locking_the_file_lets_a_write_under_way_finish_and_then_keeps_others_out(tmp_path):
    database, _ = household(tmp_path)

    def lock():
        with database.locked() as db, closing(sqlite3.connect(database.path, timeout=0)) as other:
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                other.execute("SELECT * FROM people")
            return db.execute("SELECT name FROM people").fetchall()

    with ThreadPoolExecutor(1) as pool, database.writing() as db:
        db.execute("UPDATE people SET name = 'renamed'")
        locking = pool.submit(lock)
        time.sleep(0.3)  # Lets it begin to wait. The test passes whether it has or not.
        db.execute("PRAGMA busy_timeout = 3000")
        db.commit()
    assert locking.result() == [("renamed",)]


def test_chats_change_during_a_backup_and_each_is_copied_whole(tmp_path):
    database, store = household(tmp_path)
    for chat in "abc":
        add_chat(store, chat, "Read these", b"one", b"two")

    def add_to_a():
        file = store.add_file("a", "late.txt", b"three", picture=False)
        store.add("a", [StoredMessage(id="r", parent="q", role="user", content="And this", files=[file])])

    changes = [add_to_a, lambda: None, lambda: None, lambda: None, lambda: store.delete("b")]
    backup.write_backup(
        database, file := tmp_path / "copy.db", keep_going=lambda: changes.pop(0)() if changes else None
    )
    with file.open("rb") as source:
        backup.restore(database, source, "copy")
    assert chats_in(database.path) == {"a", "c"}
    files = [each for message in store.read("a").messages.values() for each in message.files]
    assert [store.file_data("a", each.id) for each in files] == [b"one", b"two", b"three"]
    with database.reading() as db:
        assert db.execute("SELECT count(*) FROM files").fetchone() == (5,)


def test_a_backup_that_is_killed_leaves_no_copy_once_the_server_has_started(tmp_path):
    database, store = household(tmp_path / "state")
    add_chat(store, "a", "Text")
    (disk := tmp_path / "disk").mkdir()
    code = (
        "import os, pathlib, sys; from hearthd.store import backup, database\n"
        "state, target = map(pathlib.Path, sys.argv[1:])\n"
        "backup.write_backup(database.Database(state), target, keep_going=lambda: os._exit(9))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "state", disk / "copy.db"], cwd=ROOT)
    assert len(list(disk.iterdir())) == 1 and not database.backups.latest()
    disk.rename(unmounted := tmp_path / "unmounted")
    backup.write_backup(database, tmp_path / "elsewhere.db")
    unmounted.rename(disk)
    database.tidy()
    assert not list(disk.iterdir()) and [path.name for path in database.backups.path.iterdir()] == [
        "latest.db"
    ]


def test_a_delete_writes_little_and_leaves_no_trace(tmp_path):
    def written():
        with open("/proc/self/io") as counts:  # noqa: PTH123
            return int(dict(line.split(": ") for line in counts)["wchar"])

    database, store = household(tmp_path)
    add_chat(store, "secret", "the heron nests " * 2000, b"marmalade" * 20_000)
    for number in range(30):
        add_chat(store, f"c{number}", f"word{number} " * 2000, os.urandom(1 << 20))
    before = written()
    assert store.delete("secret")
    assert written() - before < 2 << 20 < 30 << 20 < database.path.stat().st_size
    left = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert b"heron" not in left and b"marmalade" not in left


def test_the_server_makes_a_backup_each_day_and_keeps_seven(start_scripted, tmp_path):
    (folder := tmp_path / "daily").mkdir()
    with Database(tmp_path / "home/state").prepare().reading() as db:
        (own,) = db.execute("SELECT value FROM identity").fetchone()
    others = {"mine.db", "hearthd-2019-01-01-0123abcd.db"}  # The second is of a database that was lost.
    for name in [*others, *(f"hearthd-2020-01-0{day}-{own}.db" for day in range(1, 10))]:
        (folder / name).touch()
    server = start_scripted("--backup-dir", folder, name="home")
    wait_until(lambda: "Wrote a backup" in server.log)
    today = folder / f"hearthd-{date.today()}-{own}.db"
    kept = {f"hearthd-2020-01-0{day}-{own}.db" for day in range(4, 10)} | {today.name, *others}
    assert {path.name for path in folder.iterdir()} == kept and backup.is_database(today)
    assert abs(Device(server, "--admin").get("/admin/people")["backup"]["made"] - time.time()) < 120
    assert f"The last backup is {today}, from {date.today()}" in server.cli("doctor", "--port", 0).stdout


def test_a_backup_folder_on_a_disk_that_is_not_mounted_is_reported(start_scripted, tmp_path):
    server = start_scripted("--backup-dir", tmp_path / "unmounted")
    wait_until(lambda: "backup is not made yet" in server.log)
    shown = Device(server, "--admin").get("/admin/people")["backup"]
    assert shown["made"] is None and "unmounted" in shown["problem"]
    assert not (tmp_path / "unmounted").exists()


def on_a_full_disk(disk, elsewhere):
    """Runs in a mount namespace of its own, where `disk` holds 24 MB."""

    def fill():
        with pytest.raises(OSError, match="No space"), (disk / "filler").open("ab", buffering=0) as filler:
            for _ in range(10_000):
                filler.write(bytes(4096))

    database, store = household(disk)
    add_chat(store, "large", "Text", os.urandom(12 << 20))
    add_chat(store, "small", "Text")
    fill()
    with pytest.raises(Exception, match="is full"):
        add_chat(store, "refused", "Text " * 10_000)
    run_cli("backup", elsewhere / "copy.db", "--state-dir", disk).check_returncode()
    assert chats_in(elsewhere / "copy.db") == {"large", "small"}
    run_cli("key", "revoke", "one", "--state-dir", disk).check_returncode()
    fill()
    assert store.delete("large") and shutil.disk_usage(disk).free > 8 << 20
    add_chat(store, "after", "Text")
    assert KeyStore(database).all_keys()[0].revoked and not backup.damage(database.path)


def test_on_a_full_disk_one_can_back_up_revoke_and_delete(tmp_path):
    own_mounts = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*own_mounts, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no user namespaces")
    (disk := tmp_path / "disk").mkdir()
    paths = json.dumps([str(disk), str(tmp_path)])
    code = f"import pathlib, {__name__} as test; test.on_a_full_disk(*map(pathlib.Path, {paths}))"
    script = 'mount -t tmpfs -o size=24m small "$0" && exec "$@"'
    command = [*own_mounts, "sh", "-c", script, disk, sys.executable, "-c", code]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
