"""What release 1.1 offered still works, and what it stored opens whole. record.py wrote the files here."""

import json
import shutil
from pathlib import Path

import pytest

import settings
from hearthd.hosting.status import StatusFile
from hearthd.store import backup
from tests.harness import run_cli, user
from tests.household.kit import Device
from tests.release_1_0.test_promises import flags_of
from tests.release_1_1 import surface

HERE = Path(__file__).parent


def recorded(name, models="/old"):
    return json.loads((HERE / f"{name}.json").read_text().replace("/old", str(models)))


def old_state(folder, tiny_model, *, database=True):
    """The state folder of a household that ran 1.1."""
    (state := folder / "state").mkdir(parents=True)
    (state / "shelf.json").write_text(json.dumps(recorded("shelf", tiny_model.parent)))
    if database:
        shutil.copy(HERE / "hearthd.db", state)
    return state


def within(old, new):
    """Whether all of `old` is in `new`, which may have more fields."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.mark.parametrize("source", ["database", "backup"])
def test_a_household_opens_whole(start_server, tiny_model, tmp_path, source):
    old = recorded("state", tiny_model.parent)
    state = old_state(tmp_path / "home", tiny_model, database=source == "database")

    def cli(*words):
        return run_cli(*words, "--state-dir", state, env={"TZ": "UTC"}).stdout

    if source == "backup":
        assert "Restored 2 keys and 2 chats" in cli("restore", HERE / "backup.db")
    for row in old["model list"]:
        row["last_used"] = None  # That is in server.json, which is a cache.
    for words in surface.LISTS:
        assert old[words] and within(old[words], json.loads(cli(*words.split(), "--json"))), words

    server = start_server(None, name="home")
    assert old["holdings"]["files"] == {"eggs.txt": "Six"}
    assert within(old["holdings"], surface.holdings(server, old["secrets"]["phone"]))
    child, lost = ({"authorization": f"Bearer {old['secrets'][name]}"} for name in ("tablet", "lost"))
    assert server.chat("hi", lost).status_code == 401
    assert (server.chat("hi").json()["model"], server.chat("hi", child).json()["model"]) == ("tiny", "Tutor")
    assert (
        "Be patient."
        in server.http.post("/apply-template", json={"model": "Tutor", "messages": user("hi")}).json()[
            "prompt"
        ]
    )

    def prompt_tokens(**more):
        body = {"prompt": "hi", "stream": False, "options": {"num_predict": 1}, **more}
        return server.http.post("/api/generate", json=body).json()["prompt_eval_count"]

    assert prompt_tokens(context=old["context"]) > prompt_tokens() + len("Remember the heron")


def test_every_route_answers_with_every_field_that_it_had(start_server, tiny_model, tmp_path):
    old = recorded("surface")
    run_cli("model", "add", surface.RERANKER, "--state-dir", tmp_path / "home/state").check_returncode()
    server = start_server(tiny_model, *surface.MODEL_FLAGS, name="home")
    new = surface.replies(server, old["routes"], Device(server, "--admin"))
    assert len(old["replies"]) > 90
    assert {
        route: lost for route, fields in old["replies"].items() if (lost := set(fields) - set(new[route]))
    } == {}


@pytest.mark.parametrize("words", surface.COMMANDS)
def test_every_command_has_every_flag_that_it_had(words):
    assert set() < set(recorded("surface")["flags"][words]) <= flags_of(words)


def test_every_setting_and_default_is_what_it_was():
    loaded = settings.load({"config": HERE / "hearthd.toml"}, {})
    assert within(recorded("settings"), loaded.model_dump(mode="json"))


def test_no_command_migrates_under_a_server_that_is_still_running(tiny_model, tmp_path):
    old_state(tmp_path, tiny_model)
    state, server = tmp_path / "state", StatusFile(tmp_path / "state")
    server.claim()
    assert "Wrote" in run_cli("backup", tmp_path / "copy.db", "--state-dir", state).stdout
    for command in (("key", "list"), ("restore", tmp_path / "copy.db")):
        assert "Restart it first" in run_cli(*command, "--state-dir", state).stderr
    assert (state / "hearthd.db").read_bytes() == (HERE / "hearthd.db").read_bytes()
    assert backup.summary(tmp_path / "copy.db") == backup.summary(state / "hearthd.db")


def test_its_shelf_is_added_to_a_catalog_that_has_been_begun(tiny_model, tmp_path):
    old_state(tmp_path / "old", tiny_model)
    flags = ("--state-dir", tmp_path / "new")
    run_cli("model", "add", tiny_model, "--name", "newer", *flags).check_returncode()
    (tmp_path / "old/state/shelf.json").rename(tmp_path / "new/shelf.json")
    listed = json.loads(run_cli("model", "list", "--json", *flags).stdout)
    assert {"newer", "tiny", "Tutor"} <= {model["name"] for model in listed}
