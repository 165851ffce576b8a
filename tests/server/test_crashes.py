"""`kill -9` at the worst moments, and a full disk. The server must start again with every key intact."""

import contextlib
import json
import os
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

from tests.harness import ROOT, run_cli, wait_until
from tests.household.kit import Device
from tests.models.checkpoints import write_checkpoint
from tests.models.stand_in_hub import Hub

# Run in each of the server's processes as it starts. They die part of the way through a write.
DIE_IN_CACHE_WRITE = """
import os, pathlib
def die(part, _):
    os.truncate(part, part.stat().st_size // 2)
    os.kill(os.getppid(), 9)
    os.kill(os.getpid(), 9)
replace = pathlib.Path.replace
pathlib.Path.replace = lambda path, to: (die if path.suffix == ".part" else replace)(path, to)
"""
DIE_IN_KEY_WRITE = """
import os, pathlib, sys
from hearthd.store.database import Database
with Database(pathlib.Path(sys.argv[1])).writing() as db:
    db.execute("PRAGMA cache_size = 1")  # So that changed pages reach the file before the commit.
    db.execute("DELETE FROM keys")
    db.executemany("INSERT INTO usage VALUES (?, '', 0, 0, 0, 0, '')", ([str(n) * 99] for n in range(5000)))
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def keys(tmp_path):
    """Two keys in the state folder of the server named "home"."""
    return [add_key(tmp_path / "home/state", name) for name in ("first", "second")]


def add_key(state_dir, name):
    secret = json.loads(run_cli("key", "add", name, "--json", "--state-dir", state_dir).stdout)["key"]
    return {"authorization": f"Bearer {secret}"}


def assert_serves(server, keys, prompt="hi"):
    assert [server.chat(prompt, key).status_code for key in keys] == [200] * len(keys)


def kill_all(server):
    parent = psutil.Process(server.process.pid)
    for process in [*parent.children(recursive=True), parent]:
        process.kill()
    server.process.wait()


@pytest.mark.slow
def test_killed_in_a_download_and_then_in_an_import(start_server, tmp_path, keys):
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    hub.add_folder(
        "o/m", write_checkpoint(tmp_path / "checkpoint", intermediate_size=4096, num_hidden_layers=16)
    )
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf", "XDG_CACHE_HOME": tmp_path / "cache"}
    env |= {"no_proxy": "127.0.0.1", "HF_HUB_CACHE": None, "HF_TOKEN": None}
    try:
        hub.stalling.set()
        server = start_server("o/m", name="home", env=env, wait=False)
        assert hub.stalled.wait(60)
        kill_all(server)
        hub.stalling.clear()

        server = start_server("o/m", name="home", env=env, wait=False)
        partial = wait_for_file(tmp_path / "cache", "*.partial")
        kill_all(server)
        assert partial.exists()

        assert_serves(start_server("o/m", name="home", env=env), keys)
        assert not partial.exists()
    finally:
        hub.closing.set()
        hub.shutdown()
        hub.server_close()


def wait_for_file(folder, pattern):
    """Without sleeping: a small model's import is soon over."""
    for _ in range(1_000_000):
        if found := next(folder.rglob(pattern), None):
            return found
    pytest.fail(f"no {pattern} appeared")


@pytest.mark.slow
def test_killed_in_a_cache_write(start_server, tiny_model, keys, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DIE_IN_CACHE_WRITE)
    server = start_server(tiny_model, name="home", env={"PYTHONPATH": tmp_path})
    with contextlib.suppress(httpx.TransportError):
        server.chat("remember " * 50, keys[0])
    assert server.process.wait(30) == -9
    assert list(server.state_dir.rglob("*.part"))
    assert_serves(start_server(tiny_model, name="home"), keys, "remember " * 50)


def test_killed_in_a_key_write(start_server, tiny_model, tmp_path, keys):
    state = tmp_path / "home/state"
    assert subprocess.run([sys.executable, "-c", DIE_IN_KEY_WRITE, state], cwd=ROOT).returncode == -9
    assert (state / "hearthd.db-journal").exists()
    assert_serves(start_server(tiny_model, name="home"), keys)


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "home/state"
    folder.mkdir(parents=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("mounting a small file system needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_loses_no_message_that_was_shown_as_saved(small_disk, start_scripted):
    server = start_scripted("--cache-disk", 0, name="home")
    server.say("word " * 600, delay=0.02)
    device = Device(server)
    device.store("old", "Old", "question", "answer").raise_for_status()
    device.send("running", "first").raise_for_status()
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(os.urandom(2 << 20))

    for refused in (device.send("new", "second"), device.attach("new", "a.txt", b"third")):
        assert (refused.status_code, refused.json()["error"]["code"]) == (507, "disk_full")
    device.call("POST", "/chats/running/stop").raise_for_status()
    assert "disk is full" in wait_until(lambda: device.get("/chats/running")["unsaved"])
    shown = {chat: device.get(f"/chats/{chat}")["messages"] for chat in ("old", "running")}

    (small_disk / "filler").unlink()
    wait_until(lambda: not device.get("/chats/running")["unsaved"])
    kill_all(server)
    device.server = start_scripted(name="home")
    assert device.titles() == ["first", "Old"]
    assert {chat: device.get(f"/chats/{chat}")["messages"] for chat in shown} == shown


def test_a_full_disk(small_disk, start_server, tiny_model, keys):
    server = start_server(tiny_model, "--cache-disk", "1G", name="home")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(os.urandom(2 << 20))
    assert_serves(server, keys, "remember " * 50)
    wait_until(lambda: "Usage is not saved yet" in server.log and "No space left" in server.log)
    refused = server.cli("key", "add", "third")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "full" in refused.stderr
    assert server.stop() == 0

    server = start_server(tiny_model, name="home")
    assert_serves(server, keys)
    (small_disk / "filler").unlink()
    assert server.stop() == 0
    assert [row["requests"] for row in json.loads(server.cli("usage", "--json").stdout)] == [1, 1]
