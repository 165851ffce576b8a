"""Under default settings, a slip or a change gives no wrong result, loss or leak."""

import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import gguf
import pytest

from hearthd.models.find import find_model
from hearthd.store import repair
from hearthd.store.database import Database
from hearthd.store.keys import KeyStore
from hearthd.store.libraries import LibraryStore
from hearthd.store.people import PeopleStore
from tests.documents import conftest
from tests.documents.kit import found, indexed, library_named
from tests.documents.test_libraries import own_library
from tests.harness import run_cli, wait_until
from tests.household.kit import Device, new_id
from tests.models.checkpoints import write_checkpoint

shared_server = conftest.shared_server
home = conftest.home


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


@pytest.mark.parametrize(("flag", "code"), [("--models", "model_not_allowed"), ("--hours", "outside_hours")])
def test_none_allows_nothing(home, flag, code):
    child = Device(home)
    child.set(flag, "none")
    assert code_of(home.chat("hi", child.headers)) == (403, code)
    assert "Say 'all' or 'none'" in home.cli("person", "set", child.person, flag, "").stderr
    child.set(flag, "all")
    assert home.chat("hi", child.headers).status_code == 200


def test_no_key_is_an_admins_unasked(tmp_path):
    printed = run_cli("key", "add", "tablet", "--person", "Kid", "--state-dir", tmp_path).stdout
    assert "key set tablet --admin" in printed
    assert [key.admin for key in KeyStore(Database(tmp_path)).all_keys()] == [False]


def test_a_name_keeps_its_embedder(start_scripted, embedding_model, tmp_path):
    other = shutil.copy(embedding_model, tmp_path / "other.gguf")
    gguf.GGUFReader(other, "r+").tensors[-1].data[:] *= -1
    server = start_scripted(name="home")

    def model(*words):
        server.cli("model", *words).check_returncode()

    def ask(name):
        reply = server.http.post("/v1/embeddings", json={"model": name, "input": "hi"})
        return reply.json()["model"] if reply.is_success else code_of(reply)

    model("add", embedding_model, "--name", "b")
    assert [ask(name) for name in ("b", "ada-002", "")] == ["b", "b", "b"]
    model("add", other, "--name", "a")
    model("default", "a")
    assert [ask(name) for name in ("ada-002", "", "a new app's")] == ["b", "b", "a"]
    model("add", other, "--name", "ada-002")
    assert ask("ada-002") == "b"
    model("remove", "ada-002")
    model("remove", "b")
    server.stop()
    server = start_scripted(name="home")
    gone = 404, "model_not_found"
    assert [ask(name) for name in ("b", "ada-002")] == [gone, gone]
    assert server.http.post("/api/embeddings", json={"model": "b", "prompt": "hi"}).status_code == 404
    model("add", other, "--name", "b")
    assert ask("b") == gone
    model("forget", "b")
    assert ask("b") == "b"
    model("add", shutil.copy(embedding_model, tmp_path / "moved.gguf"), "--name", "moved")
    assert ask("ada-002") == "moved"


def test_a_removed_assistant_is_not_found(home):
    admin = Device(home, "--admin")
    admin.call("POST", "/admin/assistants", {"name": "Tutor", "model": "tiny", "prompt": "Only hints."})
    assert home.chat("hi", model="tutor:latest").json()["model"] == "Tutor"
    admin.call("DELETE", "/api/delete", {"model": "Tutor"}).raise_for_status()
    assert code_of(home.chat("hi", model="tutor:latest")) == (404, "model_not_found")
    admin.call("POST", "/api/copy", {"source": "tiny", "destination": "tutor:4b"}).raise_for_status()
    assert code_of(home.chat("hi", model="tutor")) == (404, "model_not_found")
    assert home.chat("hi", model="gpt-4").json()["model"] == "tiny"


def test_an_assistant_of_the_settings_is_not_found_once_it_is_taken_out(start_scripted, tiny_model, tmp_path):
    (tmp_path / "a.toml").write_text(
        f'[models.tutor]\nsource = "{tiny_model}"\nsystem_prompt = "Only hints."'
    )
    start_scripted("--config", tmp_path / "a.toml", name="home").stop()
    assert code_of(start_scripted(name="home").chat("hi", model="tutor")) == (404, "model_not_found")


def test_an_assistant_keeps_to_its_own_library_and_the_admin_is_told(home):
    admin, child = Device(home, "--admin"), Device(home)
    library = own_library(admin, {"rules.txt": b"Bedtime is at eight."})
    assistant = {"name": "Nanny", "prompt": "Be kind.", "libraries": [library["name"]]}
    admin.call("POST", "/admin/assistants", assistant | {"model": "tiny"}).raise_for_status()

    def search(device):
        return device.ask(new_id(), "When is bedtime?", model="Nanny")["search"]

    def notices():
        [shown] = [row["notices"] for row in admin.get("/admin/models")["models"] if row["name"] == "Nanny"]
        assert all(notice in home.cli("model", "list").stdout for notice in shown)
        return " ".join(shown)

    assert "is private" in notices() and "not open to you" in search(child)["problems"][0]
    admin.call("PATCH", f"/libraries/{library['id']}", {"name": "Renamed", "shared": True})
    own_library(child, {"rules.txt": b"Bedtime is never."}, name=library["name"], shared=True)
    assert not notices()
    assert [source["text"] for source in search(child)["sources"]] == ["Bedtime is at eight."]
    admin.call("DELETE", f"/libraries/{library['id']}")
    admin.call("POST", "/admin/assistants", assistant | {"prompt": "Be firm."}).raise_for_status()
    assert "is not there" in notices() and "sources" not in search(admin)
    home.chat("When is bedtime?", model="Nanny").raise_for_status()
    assert "Bedtime is never" not in home.last_prompt


def test_a_copy_of_a_chat_has_only_the_passages_that_its_reader_may_see(home):
    ann, bob = Device(home), Device(home)
    diary = own_library(ann, {"diary.txt": b"The heron safe's code is 4471."})
    birds = own_library(ann, {"birds.txt": b"The heron is safe here."}, shared=True)
    answer = ann.ask("c", "heron safe", libraries=[diary["id"], birds["id"]])
    assert len(answer["search"]["sources"]) == 2
    ann.call("POST", "/chats/c/copies", {"person": bob.get("/me")["id"]}).raise_for_status()
    copy = json.dumps(bob.get(f"/chats/{bob.get('/chats')['chats'][0]['id']}"))
    assert "is safe here" in copy and "left out" in copy
    assert "4471" not in copy and "diary.txt" not in copy


@pytest.mark.parametrize("inner", ["ann", "."])
@pytest.mark.parametrize("shared_first", [True, False])
def test_a_private_folder_inside_a_shared_one_is_only_its_persons(home, tmp_path, inner, shared_first):
    ann, bob = Device(home), Device(home)
    (tmp_path / "ann").mkdir()
    (tmp_path / "ann/diary.txt").write_text("The heron is my secret.")
    (tmp_path / "annual.txt").write_text("The boiler was serviced.")
    house, own = new_id(), new_id()
    commands = [(house, tmp_path), (own, tmp_path / inner, "--person", ann.person)]
    home.cli("library", "add", *commands[not shared_first]).check_returncode()
    if shared_first:
        assert found(bob, indexed(bob, house, 2), "heron")
    assert "leaves out" in home.cli("library", "add", *commands[shared_first]).stdout
    assert found(ann, indexed(ann, own, 1 if inner == "ann" else 2), "heron")
    assert not found(bob, indexed(bob, house, 1 if inner == "ann" else 0), "heron")
    if inner == "ann":
        home.cli("library", "remove", own).check_returncode()
        wait_until(lambda: not library_named(ann, own))
        (tmp_path / "new.txt").write_text("The roof was mended.")
        wait_until(lambda: found(bob, library_named(bob, house), "roof"))
        assert not found(bob, indexed(bob, house, 2), "heron")


@pytest.mark.parametrize("afterwards", ["nothing", "its name is reused", "as release 1.2 reused it"])
def test_a_revoked_key_stays_revoked_after_a_restore(tmp_path, afterwards):
    database = Database(tmp_path / "state").prepare()
    keys = KeyStore(database)

    def cli(*words):
        run_cli(*words, "--state-dir", tmp_path / "state").check_returncode()

    keys.add("tablet")
    cli("backup", tmp_path / "older.db")
    keys.add("phone")
    cli("backup", tmp_path / "newer.db")
    keys.revoke("phone")
    if afterwards == "as release 1.2 reused it":
        with database.writing() as db:
            db.execute("DELETE FROM keys WHERE revoked")
    if afterwards != "nothing":
        keys.add("phone")
    if afterwards != "as release 1.2 reused it":
        cli("restore", tmp_path / "older.db")  # It has never heard of the key.
    cli("restore", tmp_path / "newer.db")
    assert [key.name for key in keys.all_keys() if not key.revoked] == ["tablet"]


def test_a_restore_gives_back_nothing_that_was_taken_away(tmp_path):
    database = Database(tmp_path / "state").prepare()
    keys, people, libraries = KeyStore(database), PeopleStore(database), LibraryStore(database)
    person = keys.add("phone", admin=True).person
    library = libraries.add("Diary", person.id, shared=True)
    run_cli("backup", tmp_path / "old.db", "--state-dir", tmp_path / "state").check_returncode()
    keys.change("phone", {"admin": False, "expires": 1e9})
    people.set_pin(person, "a hash")
    libraries.change(library, "Diary", shared=False)
    run_cli("restore", tmp_path / "old.db", "--state-dir", tmp_path / "state").check_returncode()
    [key] = keys.all_keys()
    assert (key.admin, key.expired, people.named("phone").pin) == (False, True, "a hash")
    assert not libraries.every()[0].shared


def test_a_library_name_that_two_people_use_is_bound_to_the_admins(home):
    admin, child = Device(home, "--admin"), Device(home)
    name = own_library(admin, {"rules.txt": b"Bedtime is at eight."})["name"]
    own_library(child, {"rules.txt": b"Bedtime is never."}, name=name, shared=True)
    home.cli("model", "add", "tiny", "--name", "Sitter", "--library", name).check_returncode()
    sources = admin.ask(new_id(), "When is bedtime?", model="Sitter")["search"]["sources"]
    assert [source["text"] for source in sources] == ["Bedtime is at eight."]


def test_a_person_whose_rules_were_lost_can_use_nothing_until_they_are_set(start_scripted):
    server = start_scripted()
    server.say("Yes.")
    child = Device(server)
    with closing(sqlite3.connect(server.state_dir / "hearthd.db")) as db, db:
        db.execute("DELETE FROM people WHERE name = ?", (child.person,))
    [child.person] = repair.rescue(Database(server.state_dir)).without_rules
    assert code_of(server.chat("hi", child.headers)) == (403, "outside_hours")
    child.set("--hours", "all")
    assert server.chat("hi", child.headers).status_code == 200


def test_a_folders_conversion_outlasts_its_safetensors(tmp_path):
    write_checkpoint(tmp_path / "mine")

    def find(name):
        places = {"cache_dir": tmp_path / "cache", "state_dir": tmp_path}
        return find_model(str(tmp_path / name), **places, progress=lambda _: None)

    converted = find("mine")
    (tmp_path / "mine/model.safetensors").unlink()
    assert find("mine") == find("mine/model.safetensors") == converted


def test_a_share_that_stalls_holds_up_no_key_chat_or_shutdown(start_scripted, tiny_model, tmp_path):
    share, stalled = tmp_path / "share", tmp_path / "stalled"
    (share / "papers").mkdir(parents=True)
    (share / "backups").mkdir()
    (share / "papers/a.txt").write_text("The heron stood still.")
    env = {"SCRIPT_STALL_FILE": stalled, "SCRIPT_LIMITS": '{"FOLDER_SECONDS": 0.3}'}
    server = start_scripted("--backup-dir", share / "backups", env=env)
    server.say("Yes.")
    ann, bob = Device(server), Device(server)
    server.cli("model", "add", shutil.copy(tiny_model, share), "--name", "remote").check_returncode()
    server.cli("library", "add", "House", share / "papers").check_returncode()
    [source] = ann.ask("c", "heron", libraries=[indexed(ann, "House", 1)["id"]])["search"]["sources"]

    stalled.touch()
    path = f"/libraries/{source['library']}/files/{source['file']}"
    with ThreadPoolExecutor(13) as pool:
        loading = pool.submit(server.chat, "hi", model="remote")
        replies = list(pool.map(lambda _: ann.call("GET", path), range(12)))
        assert {code_of(reply) for reply in replies} == {(503, "library_unreachable")}
        assert bob.ask("d", "Still there?")["content"] == "Yes."
        KeyStore(Database(server.state_dir)).revoke(bob.name)
        assert bob.call("GET", "/me").status_code == 401
        wait_until(lambda: len(stalled.read_text()) >= 3)  # The library's file, the model's, and the catalog.
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert loading.result().status_code == 503


def test_an_assistant_made_from_another_takes_no_library_that_was_left_unticked(home):
    admin = Device(home, "--admin")
    name = own_library(admin, {"a.txt": b"Words."})["name"]
    for assistant, base, libraries in (("First", "tiny", [name]), ("Second", "First", [])):
        body = {"name": assistant, "model": base, "prompt": "Hi.", "libraries": libraries}
        admin.call("POST", "/admin/assistants", body).raise_for_status()
    options = {row["name"]: row["options"] for row in admin.get("/admin/models")["models"]}
    assert (options["First"].get("libraries"), options["Second"].get("libraries")) == ([name], None)
