"""What release 1.0 offered still works, and what it stored opens whole. record.py wrote the files here."""

import contextlib
import io
import json
import re
import shutil
import sqlite3
import tomllib
from pathlib import Path

import pytest

import settings
from hearthd.cli.main import build_parser
from tests.harness import Server, run_cli
from tests.release_1_0 import surface

HERE = Path(__file__).parent


def recorded(name):
    return json.loads((HERE / f"{name}.json").read_text())


def flags_of(words):
    with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit):
        build_parser().parse_args([*words.split(), "--help"])
    return set(re.findall(r"--[\w-]+", shown.getvalue()))


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, tiny_model, embedding_model):
    folder = tmp_path_factory.mktemp("upgraded")
    (folder / "state").mkdir()
    shutil.copy(HERE / "hearthd.db", folder / "state")
    server = Server(folder, tiny_model, "--embedding-model", embedding_model)
    yield server
    assert server.stop() == 0


def test_keys_and_usage_open_whole_and_each_key_is_a_person_and_no_admin(upgraded):
    old = recorded("state")

    def printed(*words):
        return json.loads(
            run_cli(*words, "--json", "--state-dir", upgraded.state_dir, env={"TZ": "UTC"}).stdout
        )

    assert printed("usage") == old["usage"]
    assert printed("key", "list") == [
        key | {"admin": False, "person": key["name"]} for key in old["key list"]
    ]
    statuses = {
        name: upgraded.chat("hi", {"authorization": f"Bearer {key}"}).status_code
        for name, key in old["secrets"].items()
    }
    assert statuses == {"phone": 200, "Kid's tablet": 200, "lost": 401}
    added = printed("key", "add", "new")
    assert set(old["key add"]) <= surface.fields(added) and not added["admin"]

    (copy,) = upgraded.state_dir.glob("backups/*.db")
    before, kept = (sqlite3.connect(f"file:{path}?mode=ro", uri=True) for path in (HERE / "hearthd.db", copy))
    with contextlib.closing(before), contextlib.closing(kept):
        assert list(kept.iterdump()) == list(before.iterdump())


def test_every_route_answers_with_every_field_that_it_had(upgraded):
    old = recorded("surface")
    new = surface.replies(upgraded, old["routes"])
    assert len(old["replies"]) > 50
    assert {
        route: lost for route, fields in old["replies"].items() if (lost := set(fields) - set(new[route]))
    } == {}


@pytest.mark.parametrize("words", surface.COMMANDS)
def test_every_command_has_every_flag_that_it_had(words):
    assert set() < set(recorded("surface")["flags"][words]) <= flags_of(words)


def test_every_setting_means_the_same_in_a_file_a_variable_and_a_flag():
    old = recorded("settings")
    written = {
        name.replace("-", "_"): value
        for name, value in tomllib.loads((HERE / "hearthd.toml").read_text()).items()
    }
    assert written.keys() == old.keys()
    texts = {
        name: ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in written.items()
    }
    flags = [
        f"--{'' if value else 'no-'}{name}"
        if isinstance(value, bool)
        else f"{settings.flag_of(name)}={texts[name]}"
        for name, value in written.items()
    ]
    for loaded in (
        settings.load({"config": HERE / "hearthd.toml"}, {}),
        settings.load({}, {f"HEARTHD_{name.upper()}": text for name, text in texts.items()}),
        settings.load(vars(build_parser().parse_args(flags)), {}),
    ):
        new = loaded.model_dump(mode="json")
        assert {name: new[name] for name in old} == old | {"model": [old["model"]]}


def test_the_remembered_default_and_its_converted_file_serve_with_no_download(hub, start_server, tmp_path):
    shutil.copytree(HERE / "models", tmp_path / "cache/hearthd/models")
    (tmp_path / "home/state").mkdir(parents=True)
    shutil.copy(HERE / "default-model.json", tmp_path / "home/state")
    server = start_server(None, "--no-kernels", name="home", env={"XDG_CACHE_HOME": tmp_path / "cache"})
    assert server.chat("hi").json()["model"] == "SmolLM2-360M-Instruct"
    assert hub.requests == []
