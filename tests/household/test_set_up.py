"""Recommended models, and what the owner turns on from the page."""

import json
import socket
from datetime import datetime
from zoneinfo import ZoneInfo

import httpx

from hearthd.models import recommended, suggest
from hearthd.protocol.plans import CpuSpeed
from tests.harness import wait_until
from tests.household.kit import Device, new_id

GB = 10**9


def best_for(gigabytes_a_second, billions_a_second, gigabytes):
    speed = CpuSpeed(gigabytes_a_second * GB, billions_a_second * GB, was_quiet=True)
    return next(row["name"] for row in suggest.suggestions(speed, gigabytes * GB, [], []) if row["suits"])


def test_the_best_model_is_the_ablest_that_fits_and_is_quick():
    assert best_for(60, 1500, 30) == "gemma-4-26B-A4B-it-qat"
    assert best_for(45, 1500, 12) == "Qwen3.5-4B"
    assert best_for(20, 200, 12) == recommended.DEFAULT.name
    assert best_for(60, 1500, 2) == recommended.FALLBACK.name
    assert best_for(3, 20, 30) == recommended.FALLBACK.name


def test_the_command_times_this_machine_and_knows_what_is_added(start_server, real_model, embedding_model):
    server = start_server(real_model)
    assert server.cli("model", "add", recommended.ENGLISH_EMBEDDER.source, "--name", "mine").returncode == 0
    rows = {row["name"]: row for row in json.loads(server.cli("model", "suggest", "--json").stdout)}
    small = rows[recommended.FALLBACK.name]
    assert small["fits"]
    assert small["reading"] > rows["Qwen3.5-9B"]["reading"]
    embedder = rows[recommended.ENGLISH_EMBEDDER.name]
    assert (embedder["added_as"], embedder["default"]) == ("mine", True)


def test_https_backups_and_the_time_zone_work_at_once_and_after_a_restart(start_scripted):
    server = start_scripted("--ctx", 2048, name="one")
    owner = Device(server, "--admin")
    zone = "Pacific/Kiritimati"
    choices = {"time_zone": zone, "https_port": 0, "daily_backups": True, "card_put_away": True}
    assert Device(server).call("PATCH", "/admin/set-up", choices).status_code == 403
    assert "not a time zone" in owner.call("PATCH", "/admin/set-up", {"time_zone": "Mars"}).text
    assert owner.get("/me")["is_setting_up"]
    owner.call("PATCH", "/admin/set-up", choices).raise_for_status()

    def check_that_all_is_on():
        me = owner.get("/me")
        assert (me["utc_offset"], me["is_setting_up"]) == (14 * 3600, False)
        secure = f"https://127.0.0.1:{me['https_port']}/health"
        assert httpx.get(secure, verify=False, trust_env=False).status_code == 200
        today = datetime.now(ZoneInfo(zone)).date()
        wait_until(lambda: list(server.state_dir.glob(f"daily-backups/hearthd-{today}-*.db")))
        return me["https_port"]

    check_that_all_is_on()
    assert server.stop() == 0
    owner.server = start_scripted(name="one")
    port = check_that_all_is_on()
    assert owner.server.stop() == 0
    (server.state_dir / "daily-backups").rename(server.state_dir / "away")
    (server.state_dir / "daily-backups").symlink_to("/no/such/disk")
    with socket.create_server(("127.0.0.1", port)):
        owner.server = start_scripted("--time-zone", "UTC", name="one")
    me = owner.get("/me")
    assert (me["utc_offset"], me["https_port"]) == (0, None)
    assert "HTTPS is off" in owner.server.log
    assert owner.call("PATCH", "/admin/set-up", {"time_zone": zone}).status_code == 409


def test_an_assistant_gets_another_name_and_model_and_stays_a_childs_only_one(
    start_scripted, tiny_model, tmp_path
):
    server = start_scripted("--ctx", 2048)
    server.say("Yes.")
    (other := tmp_path / "other.gguf").write_bytes(tiny_model.read_bytes())
    assert server.cli("model", "add", other).returncode == 0
    owner = Device(server, "--admin")
    child = Device(server)
    tutor = {"name": "Tutor", "model": "tiny", "prompt": "Give hints."}
    owner.call("POST", "/admin/assistants", tutor).raise_for_status()
    child.set("--models", "Tutor")
    coach = {"was": "Tutor", "name": "Coach", "model": "other", "prompt": "Give small hints."}
    assert owner.call("POST", "/admin/assistants", coach | {"name": "other"}).status_code == 409
    owner.call("POST", "/admin/assistants", coach).raise_for_status()
    rows = {row["name"]: row for row in owner.get("/admin/models")["models"]}
    assert {name: row["assistant"] for name, row in rows.items()} == {
        "tiny": False,
        "other": False,
        "Coach": True,
    }
    assert rows["Coach"]["path"] == str(other)
    assert child.ask(new_id(), "Help?")["model"] == "Coach"
    assert "Give small hints." in server.last_prompt
    assert server.chat("Help?", model="Tutor").status_code == 404
