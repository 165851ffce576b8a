"""What release 1.2 offered still works, and what it stored opens whole. record.py wrote the files here."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import settings
from tests.harness import SCRIPTED_APP, run_cli, wait_until
from tests.household.kit import Device
from tests.release_1_0.test_promises import flags_of
from tests.release_1_1.test_promises import within
from tests.release_1_2 import surface

HERE = Path(__file__).parent


def recorded(name, models="/old"):
    return json.loads((HERE / f"{name}.json").read_text().replace("/old", str(models)))


def old_file(name, folder, tiny_model):
    """A copy of a recorded database, whose catalog points at this run's tiny model."""
    folder.mkdir(parents=True, exist_ok=True)
    path = shutil.copy(HERE / name, folder)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE catalog SET json = replace(json, '/old', ?)", (str(tiny_model.parent),))
    return path


@pytest.mark.parametrize("source", ["database", "backup"])
def test_a_household_opens_whole(start_server, tiny_model, tmp_path, source):
    old = recorded("state", tiny_model.parent)
    state = tmp_path / "home/state"

    def cli(*words):
        return run_cli(*words, "--state-dir", state, env={"TZ": "UTC"}).stdout

    if source == "backup":
        assert "Restored 2 keys and 1 chat" in cli("restore", old_file("backup.db", tmp_path, tiny_model))
    else:
        old_file("hearthd.db", state, tiny_model)
    for words in surface.LISTS:
        assert old[words] and within(old[words], json.loads(cli(*words.split(), "--json"))), words

    server = start_server(None, name="home", command=SCRIPTED_APP)
    parent, child = ({"authorization": f"Bearer {old['secrets'][name]}"} for name in ("phone", "tablet"))
    assert server.http.get("/chats", headers=parent).json()["error"]["code"] == "pin_needed"
    assert surface.unlocked(server, old["secrets"]["phone"]) == old["headers"]
    assert old["holdings"]["uploads"]["Diary.txt"] == "The safe's code is 4471."
    assert within(old["holdings"], surface.holdings(server, old["headers"]))

    def prompt_for_the_child():
        server.chat("code eggs", child, model="Cook").raise_for_status()
        return server.last_prompt

    server.say("Six.")
    wait_until(lambda: "take six eggs" in prompt_for_the_child())
    assert "Be exact." in server.last_prompt and "4471" not in server.last_prompt


def test_every_route_answers_with_every_field_that_it_had(start_server, tiny_model, tmp_path):
    old = recorded("surface")
    own_caches = {"XDG_CACHE_HOME": tmp_path / "cache", "HF_HOME": tmp_path / "hf"}  # It discards downloads.
    server = start_server(tiny_model, "--max-tokens", 4, env=own_caches)
    assert set(old["routes"]) <= set(server.http.get("/").json()["routes"])
    new = surface.replies(Device(server, "--admin"), Device(server).get("/me")["id"])
    assert len(old["replies"]) > 20
    lost = {route: set(fields) - set(new[route]) for route, fields in old["replies"].items()}
    assert not any(lost.values()), lost


@pytest.mark.parametrize("words", surface.COMMANDS)
def test_every_command_has_every_flag_that_it_had(words):
    assert set() < set(recorded("surface")["flags"][words]) <= flags_of(words)


def test_every_setting_and_default_is_what_it_was():
    loaded = settings.load({"config": HERE / "hearthd.toml"}, {})
    assert within(recorded("settings"), loaded.model_dump(mode="json"))
