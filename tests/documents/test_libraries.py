"""Libraries, through the commands and real HTTP."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import openai
import pytest

from hearthd import helper
from hearthd.child import Child
from hearthd.documents import folders
from hearthd.errors import HearthError
from hearthd.serving.indexing import Indexers, Indexing
from hearthd.store.database import Database
from hearthd.store.libraries import Library, LibraryStore
from tests.documents.conftest import QUICK
from tests.documents.kit import WARRANTY, docx, found, indexed, library_named, manual, papers, places
from tests.harness import ROOT, wait_until
from tests.household.kit import Device, new_id, on_disk
from tests.pictures.kit import pdf, word

BOILER = "When does the boiler's warranty end?"


def follow(server, device, folder, *flags, files=3):
    name = f"Papers {new_id()}"
    added = server.cli("library", "add", name, folder, *flags)
    assert added.returncode == 0, added.stderr
    return indexed(device, name, files)


def own_library(device, files, **fields):
    library = (
        device.call("POST", "/libraries", {"name": f"Mine {new_id()}", **fields}).raise_for_status().json()
    )
    for name, data in files.items():
        device.call(
            "POST", f"/libraries/{library['id']}/files", params={"name": name}, content=data
        ).raise_for_status()
    return indexed(device, library["name"], len(files))


def test_a_question_is_answered_with_its_page_and_a_follow_up_reuses_the_cache(home, tmp_path):
    ann, chat = Device(home), new_id()
    library = follow(home, ann, papers(tmp_path))
    first = ann.ask(chat, BOILER, libraries=[library["id"]])
    [source] = first["search"]["sources"]
    assert (source["name"], source["page"], source["text"]) == ("Boiler manual.pdf", 41, WARRANTY)
    assert (
        ann.call("GET", f"/libraries/{source['library']}/files/{source['file']}").content
        == (tmp_path / source["name"]).read_bytes()
    )
    cached = home.metric("reused_tokens_total")
    second = ann.ask(chat, "Can I extend it?", parent=first["id"], libraries=[library["id"]])
    assert ("Boiler manual.pdf", 41) in places(second)
    assert home.metric("reused_tokens_total") - cached >= first["used"] - first["tokens"] > len(WARRANTY)
    third = ann.ask(chat, "When is the dog's vaccination?", parent=second["id"], libraries=[library["id"]])
    assert places(third) == [("letters/vet.txt", None)]
    assert not places(
        ann.ask(chat, "Who wrote War and Peace?", parent=third["id"], libraries=[library["id"]])
    )
    assert ann.ask(new_id(), "Who painted the Mona Lisa?", libraries=[library["id"]])["search"] == {
        "libraries": [library["id"]],
        "done": True,
    }


def test_a_folder_is_followed_and_a_deleted_files_text_leaves_the_disk(home, tmp_path):
    ann = Device(home)
    library = follow(home, ann, papers(tmp_path))
    (tmp_path / os.fsdecode(b"caf\xe9.txt")).write_text("The safe opens with xylophonequartz.")
    (tmp_path / "letters/vet.txt").write_text("Our cat needs worming in June.")
    wait_until(
        lambda: (
            found(ann, library, "xylophonequartz") == [("caf\ufffd.txt", None)]
            and found(ann, library, "worming")
        )
    )
    assert not found(ann, library, "vaccination") and on_disk(home, b"xylophonequartz")
    (tmp_path / os.fsdecode(b"caf\xe9.txt")).unlink()
    wait_until(lambda: not on_disk(home, b"xylophonequartz"))
    assert not found(ann, library, "xylophonequartz")


def test_a_folder_that_is_away_loses_nothing_and_one_that_is_emptied_does(home, tmp_path):
    ann, folder = Device(home), papers(tmp_path / "share")
    library = follow(home, ann, folder)
    folder.rename(tmp_path / "away")
    wait_until(lambda: "No such file" in library_named(ann, library["name"])["problem"])
    folder.mkdir()  # What an unmounted disk leaves.
    wait_until(lambda: "mounted" in library_named(ann, library["name"])["problem"])
    assert found(ann, library, BOILER)[0] == ("Boiler manual.pdf", 41)
    (folder / "stray.txt").write_text("A scanner wrote this into the mount point.")
    wait_until(lambda: found(ann, library, "scanner"))
    assert found(ann, library, BOILER)[0] == ("Boiler manual.pdf", 41)
    (folder / "stray.txt").unlink()
    assert "out of reach" in home.cli("library", "list").stdout
    (tmp_path / "away").replace(folder)
    wait_until(lambda: not library_named(ann, library["name"])["problem"])
    for file in [each for each in folder.rglob("*") if each.is_file()]:
        file.unlink()
    (folder / "letters").rmdir()
    assert indexed(ann, library["name"], 0)["passages"] == 0


def test_what_is_not_read_is_named_and_links_lead_nowhere(home, tmp_path):
    ann, folder = Device(home), papers(tmp_path / "papers")
    (secret := tmp_path / "secret.txt").write_text("The zebra password.")
    (folder / "link.txt").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop").symlink_to(folder / "letters")
    os.mkfifo(folder / "pipe.txt")
    for name, data in {
        "locked.pdf": pdf("x", user_password="1"),
        "a.jpg": word("hi"),
        "~$open.docx": b"x",
    }.items():
        (folder / name).write_bytes(data)
    library = follow(home, ann, folder, files=7)
    problems = {name: problem.split()[1:3] for name, problem in library["problems"]}
    assert problems == {
        "link.txt": ["a", "link"],
        "up": ["a", "link"],
        "locked.pdf": ["locked.", "Remove"],
    }
    assert "'locked.pdf' is locked" in home.cli("library", "list").stdout and str(folder) not in str(library)
    assert not found(ann, library, "zebra")
    [source] = ann.ask(new_id(), "The dog's vaccination?", libraries=[library["id"]])["search"]["sources"]
    (folder / "letters/vet.txt").unlink()
    (folder / "letters/vet.txt").symlink_to(secret)
    assert ann.call("GET", f"/libraries/{library['id']}/files/{source['file']}").status_code == 404


def test_nobody_learns_of_another_persons_library(home, tmp_path):
    ann, bob, chat = Device(home), Device(home), new_id()
    for library in (
        follow(home, ann, papers(tmp_path), "--person", ann.person),
        own_library(ann, {"m.pdf": manual()}),
    ):
        answer = ann.ask(chat := new_id(), BOILER, libraries=[library["id"]])
        file = answer["search"]["sources"][0]["file"]
        assert all(
            library["id"] not in str(bob.get(path)) for path in ("/me", "/libraries", "/v1/vector_stores")
        )
        for method, path in (
            ("GET", "/v1/vector_stores/{}"),
            ("POST", "/v1/vector_stores/{}/search"),
            ("GET", f"/libraries/{{}}/files/{file}"),
            ("POST", "/libraries/{}/files"),
            ("PATCH", "/libraries/{}"),
            ("DELETE", "/libraries/{}"),
        ):
            real, made_up = (
                bob.call(method, path.format(each), {"query": "x"}) for each in (library["id"], "vs_0")
            )
            assert (real.status_code, real.text) == (404, made_up.text)
        assert not places(bob.ask(new_id(), BOILER, libraries=[library["id"]]))
        assert bob.call("POST", "/libraries", {"name": library["name"]}).status_code == 200
    ann.call("POST", f"/chats/{chat}/copies", {"person": bob.get("/me")["id"]}).raise_for_status()
    copy = bob.get(f"/chats/{bob.get('/chats')['chats'][0]['id']}")
    assert WARRANTY not in str(copy) and library["id"] not in str(copy)


def test_uploads_count_as_storage_can_be_shared_and_go_with_their_person(home):
    ann, bob = Device(home), Device(home)
    ann.set("--storage", "20K")
    library = own_library(ann, {"trip.docx": docx("We sail to quetzalbay on Friday.")}, shared=True)
    files, [upload] = f"/libraries/{library['id']}/files", library["uploads"]
    assert ann.get("/me")["storage"]["used"] > upload["size"]
    too_large = ann.call("POST", files, params={"name": "a"}, content=b"x" * 30_000)
    assert too_large.json()["error"]["code"] == "storage_full"
    assert found(bob, library, "quetzalbay") == [("trip.docx", None)]
    assert bob.call("DELETE", f"{files}/{upload['id']}").status_code == 403
    ann.call("PATCH", f"/libraries/{library['id']}", {"shared": False}).raise_for_status()
    assert not library_named(bob, library["name"])
    ann.call("DELETE", f"{files}/{upload['id']}").raise_for_status()
    wait_until(lambda: not on_disk(home, b"quetzalbay"))
    ann.call("POST", files, params={"name": "b.txt"}, content=b"To quetzalbay again.")
    wait_until(lambda: found(ann, library, "quetzalbay"))
    assert home.cli("person", "remove", ann.person).returncode == 0
    wait_until(lambda: not on_disk(home, b"quetzalbay"))


def test_two_uploads_of_one_name_both_stay(home):
    ann = Device(home)
    library = own_library(ann, {"scan.pdf": pdf("The plumber's bill.")})
    files = f"/libraries/{library['id']}/files"
    ann.call(
        "POST", files, params={"name": "scan.pdf"}, content=pdf("The school's letter.")
    ).raise_for_status()
    indexed(ann, library["name"], 2)
    assert found(ann, library, "plumber") == [("scan.pdf", 1)]
    assert found(ann, library, "school") == [("scan (2).pdf", 1)]


def test_a_question_gets_its_passage_in_any_script_and_by_a_code(home):
    ann = Device(home)
    notes = {
        "ko.txt": ("월세는 95만 원이고 매달 25일에 냅니다.", "월세가 얼마예요?"),
        "ru.txt": ("Запасные ключи лежат у соседки.", "Где запасной ключ?"),
        "zh.txt": ("我们的房租是每月三千元。", "房租是多少？"),
        "de.txt": ("Die Versicherungen laufen im März ab.", "Wann läuft die Versicherung ab?"),
        "a.txt": ("Policy HX-48213-B covers the car.", "What is HX48213B?"),
        "b.txt": ("Policy HX-48213-C covers the house.", "What is HX48213C?"),
    }
    library = own_library(ann, {name: text.encode() for name, (text, _) in notes.items()})
    for name, (_, question) in notes.items():
        assert places(ann.ask(new_id(), question, libraries=[library["id"]]))[0] == (name, None)


def test_every_passage_of_a_table_has_its_column_names(home):
    ann = Device(home)
    rows = "".join(f"2026-03-{row % 28 + 1},Shop {row},{row}.50\n" for row in range(400))
    library = own_library(ann, {"spending.csv": f"Date,Payee,Amount\n{rows}2026-04-01,Zeppelin,9\n".encode()})
    [source] = ann.ask(new_id(), "Zeppelin?", libraries=[library["id"]])["search"]["sources"]
    assert "Payee" in source["text"]


def test_what_is_closed_off_leaves_and_what_is_moved_is_found_under_its_new_name(home, tmp_path):
    ann = Device(home)
    library = follow(home, ann, papers(tmp_path))
    (tmp_path / "Boiler manual.pdf").rename(tmp_path / "Heating.pdf")
    wait_until(lambda: found(ann, library, BOILER)[:1] == [("Heating.pdf", 41)])
    for closed, words in (("Heating.pdf", "warranty"), ("letters", "aquarium")):
        (tmp_path / closed).chmod(0)
        wait_until(lambda words=words: not found(ann, library, words))
        (tmp_path / closed).chmod(0o755)
        wait_until(lambda words=words: found(ann, library, words))


def test_bins_snapshots_conflicts_and_raw_photos_are_skipped(tmp_path):
    names = ["@Recycle/a.txt", "@Recently-Snapshot/a.txt", "#snapshot/a.txt", "$Recycle.Bin/a.txt"]
    names += ["a.sync-conflict-2026.txt", "a (conflicted copy).txt", "a.CR3", "a.xmp", "work_conflict.txt"]
    names += ["a_NAS_Mar-03-101500-2026_Conflict.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Words.")
    assert list(folders.list_folder(bytes(tmp_path)).files) == [b"work_conflict.txt"]


def test_a_killed_indexer_blames_no_file_and_a_question_meanwhile_is_told(start_scripted, tmp_path):
    server = start_scripted("--ctx", 4096, env=QUICK)
    server.say("Yes.")
    ann = Device(server)
    (folder := tmp_path / "papers").mkdir()
    data = manual()
    for number in range(40):
        (folder / f"{number}.pdf").write_bytes(data)
    assert server.cli("library", "add", "Many", folder).returncode == 0
    library = wait_until(lambda: library_named(ann, "Many"))
    [indexer] = wait_until(lambda: server.children("hearthd.documents.indexer"))
    indexer.suspend()
    [problem] = ann.ask(new_id(), BOILER, libraries=[library["id"]])["search"]["problems"]
    assert "still being read" in problem
    indexer.kill()
    assert not indexed(ann, "Many", 40)["problems"]


def test_indexing_stops_when_it_is_closed_just_as_a_file_changes(tmp_path):
    store = LibraryStore(Database(tmp_path / "state").prepare())
    host = SimpleNamespace(defaults={}, stopping=False)
    library = Library("vs_1", "Notes", None, False, b"", 0.0)

    async def close_after(turns_of_the_loop):
        indexing = Indexing(library, Indexers(store, host, None, None))
        async with asyncio.timeout(30):
            await indexing._has_passages.wait()  # It is set when the first listing is done.
            indexing.files_changed()
            for _ in range(turns_of_the_loop):
                await asyncio.sleep(0)
            await indexing.close()
        return all(task.cancelled() for task in indexing._tasks)

    assert all(asyncio.run(close_after(turns)) for turns in range(3))


def test_a_helper_that_is_closed_while_its_child_starts_runs_nothing(monkeypatch, tmp_path):
    async def main():
        loop = asyncio.get_running_loop()
        closing = helper.Helper("hearthd.documents.indexer", seconds=30, idle_seconds=30)

        def start_and_be_closed(module):
            asyncio.run_coroutine_threadsafe(closing.close(), loop).result()
            return Child(module)

        monkeypatch.setattr(helper, "Child", start_and_be_closed)
        with pytest.raises(HearthError, match="shutting down"):
            await closing.run(os.mkdir, tmp_path / "written")
        assert not closing.is_running

    asyncio.run(main())
    assert not (tmp_path / "written").exists()


def test_the_openai_client_lists_and_searches(home, tmp_path):
    ann = Device(home)
    library, other = follow(home, ann, papers(tmp_path)), own_library(ann, {"a.txt": b"Hello."})
    stores = openai.OpenAI(
        base_url=f"{home.url}/v1", api_key=ann.key, _strict_response_validation=True
    ).vector_stores
    assert [each.id for each in stores.list(limit=1)][:2] == [other["id"], library["id"]]
    store = stores.retrieve(library["id"])
    assert (store.name, store.status, store.file_counts.completed) == (library["name"], "completed", 3)
    best, second = stores.search(library["id"], query=BOILER, max_num_results=2).data
    assert (best.filename, best.attributes, best.content[0].text) == (
        "Boiler manual.pdf",
        {"page": 41},
        WARRANTY,
    )
    assert 1 >= best.score > second.score >= 0
    both = stores.search(
        library["id"], query=["aquarium", "vaccination"], ranking_options={"score_threshold": 0.5}
    )
    assert {each.filename for each in both} == {"letters/school.docx", "letters/vet.txt"}
    assert not found(ann, library, '" OR NEAR( * -x ^ \0')
    with pytest.raises(openai.BadRequestError, match="no filters"):
        stores.search(library["id"], query="x", filters={"type": "eq", "key": "a", "value": 1})


def test_an_assistant_has_its_libraries_on_the_page_and_for_apps(home, tmp_path):
    admin, bob = Device(home, "--admin"), Device(home)
    library = follow(home, admin, papers(tmp_path))
    own_library(bob, {"a.txt": b"Nothing."})
    body = {
        "name": "Caretaker",
        "model": "tiny",
        "prompt": "Be brief.",
        "libraries": [library["name"].upper()],
    }
    admin.call("POST", "/admin/assistants", body).raise_for_status()
    assert places(bob.ask(new_id(), BOILER, model="Caretaker")) == [("Boiler manual.pdf", 41)]
    tokens = [
        home.chat(BOILER, bob.headers, model=name).json()["usage"]["prompt_tokens"]
        for name in ("tiny", "Caretaker")
    ]
    assert tokens[1] > tokens[0] + len(WARRANTY) + len("Be brief.")


def test_the_commands_refuse_what_cannot_work(home, tmp_path):
    for folder, cause in (
        (tmp_path / "missing", "No such file"),
        (home.state_dir.parent, "everyone's chats"),
    ):
        assert cause in home.cli("library", "add", "Bad", folder).stderr
    library = follow(home, Device(home), papers(tmp_path))
    assert "already a library" in home.cli("library", "add", library["name"].lower(), tmp_path).stderr
    [row] = [
        each
        for each in json.loads(home.cli("library", "list", "--json").stdout)
        if each["id"] == library["id"]
    ]
    assert (row["folder"], row["files"], row["passages"]) == (str(tmp_path), 3, 62)
    assert "as it was" in home.cli("library", "remove", library["name"]).stdout
    assert (tmp_path / "Boiler manual.pdf").exists()
    wait_until(lambda: not list(home.state_dir.glob(f"index/{library['id']}*")))


def test_a_restart_resumes_a_damaged_index_is_made_again_and_a_backup_holds_uploads(start_scripted, tmp_path):
    server = start_scripted(name="one", env=QUICK)
    ann = Device(server)
    library, own = follow(server, ann, papers(tmp_path / "papers")), own_library(ann, {"m.pdf": manual()})
    assert server.cli("backup", tmp_path / "copy.db").returncode == 0
    server.stop()
    (tmp_path / "papers/new.txt").write_text("The bins go out on Monday.")
    (server.state_dir / f"index/{own['id']}.db").write_bytes(b"damaged" * 1000)
    ann.server = start_scripted(name="one", env=QUICK)
    indexed(ann, library["name"], 4)
    with sqlite3.connect(server.state_dir / f"index/{library['id']}.db") as db:
        assert db.execute("SELECT max(id) FROM passages").fetchone() == (63,)  # None was read twice.
    assert found(ann, indexed(ann, own["name"], 1), BOILER)[0] == ("m.pdf", 41)
    ann.server = start_scripted(name="two", env=QUICK)
    assert ann.server.cli("restore", tmp_path / "copy.db").returncode == 0
    assert found(ann, indexed(ann, own["name"], 1), BOILER)[0] == ("m.pdf", 41)


def test_real_models_search_by_meaning_and_answer(start_server, real_model, embedding_model, tmp_path):
    server = start_server(real_model, "--ctx", 2048)
    ann, meaning = Device(server), "injection for the puppy"
    library = follow(server, ann, papers(tmp_path / "papers"))
    assert ("letters/vet.txt", None) not in found(ann, library, meaning)
    assert server.cli("model", "add", embedding_model).returncode == 0
    wait_until(lambda: library_named(ann, library["name"])["embedded"] == 62)
    assert found(ann, library, meaning)[0] == ("letters/vet.txt", None)
    ann.call("PATCH", "/me/preferences", {"length": 1})
    assert places(ann.ask(new_id(), meaning, libraries=[library["id"]])) == [("letters/vet.txt", None)]

    def embedder():
        with sqlite3.connect(server.state_dir / f"index/{library['id']}.db") as db:
            return db.execute("SELECT embedder, (SELECT count(*) FROM vectors) FROM state").fetchone()

    before = embedder()[0]
    (other := tmp_path / "other.gguf").write_bytes(embedding_model.read_bytes())
    for command in (("add", other), ("default", "other"), ("add", "cross-encoder/ms-marco-MiniLM-L6-v2")):
        assert server.cli("model", *command).returncode == 0
    wait_until(lambda: embedder()[0] != before and embedder()[1] == 62)
    ann.call("PATCH", "/me/preferences", {"temperature": 0, "length": 40})
    answer = ann.ask(new_id(), BOILER, libraries=[library["id"]])
    assert places(answer)[0] == ("Boiler manual.pdf", 41) and "2031" in answer["content"]
    assert not places(ann.ask(new_id(), "Who painted the Mona Lisa?", libraries=[library["id"]]))


def test_with_no_library_nothing_of_them_is_imported(tmp_path):
    script = f"""
import asyncio, sys, app, settings
server = app.create_app(settings.Settings(state_dir={str(tmp_path)!r}))
asyncio.run(server.ctx.libraries.refresh())
print([name for name in sys.modules if name.startswith(("hearthd.documents", "numpy"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


def test_a_folder_that_becomes_a_link_is_not_followed(tmp_path):
    (tmp_path / "mine").symlink_to(papers(tmp_path / "theirs"))
    root, name = bytes(tmp_path / "mine"), next(iter(folders.list_folder(bytes(tmp_path / "theirs")).files))
    assert not folders.list_folder(root).files
    with pytest.raises(OSError, match="replaced by a link"):
        folders.read_file(root, name)


def test_sharing_an_older_library_cannot_take_a_shared_ones_name(home):
    first, second = Device(home), Device(home)
    private = first.call("POST", "/libraries", {"name": "Taken"}).json()["id"]
    shared = second.call("POST", "/libraries", {"name": "Taken", "shared": True}).json()["id"]
    assert first.call("PATCH", f"/libraries/{private}", {"shared": True}).status_code == 409
    second.call("DELETE", f"/libraries/{shared}")


def test_a_page_of_vector_stores_can_end_before_a_cursor(home):
    ann = Device(home)
    ids = [ann.call("POST", "/libraries", {"name": new_id()}).json()["id"] for _ in range(3)]
    page = ann.get("/v1/vector_stores", order="asc", before=ids[2], limit=1)
    assert [store["id"] for store in page["data"]] == [ids[1]]
