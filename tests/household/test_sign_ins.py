"""Links that work once, and the sign-ins that browsers trade them for."""

import json
import secrets
import shlex
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from hearthd.store.keys import hash_key
from tests.harness import clean_environment, sse_data
from tests.household.kit import Device


class Browser:
    def __init__(self, server):
        self.server = server
        self.secret = f"hs-{secrets.token_hex(24)}"

    def post(self, path, body):
        return self.server.http.post(path, json=body, headers={"authorization": ""})

    def open(self, link):
        reply = self.post("/sign-in", {"invitation": link.rpartition("=")[2], "secret": self.secret})
        self.browser = reply.json().get("browser")
        return reply

    def call(self, method, path, **options):
        return self.server.http.request(
            method, path, headers={"authorization": f"Bearer {self.secret}"}, **options
        )

    def works(self):
        return self.call("GET", "/me").status_code == 200

    def sign_out(self):
        self.post("/sign-out", {"browser": self.browser}).raise_for_status()


def link_from(device, path="/me/keys", **fields):
    body = {"name": f"new {secrets.token_hex(3)}", "link_only": True, **fields}
    return device.call("POST", path, body).raise_for_status().json()


def signed_in(server, link):
    browser = Browser(server)
    browser.open(link).raise_for_status()
    return browser


def test_a_link_works_once_and_whoever_invites_learns_no_key(home):
    made = link_from(Device(home, "--admin"), "/admin/keys")
    invitation = made["link"].rpartition("=")[2]
    assert made["key"] is None
    assert home.http.get("/me", headers={"authorization": f"Bearer {invitation}"}).status_code in (401, 429)
    assert Browser(home).post("/sign-in", {"invitation": invitation}).json()["name"] == made["person"]
    browsers = [Browser(home) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda browser: browser.open(made["link"]), browsers))
    assert sorted(reply.status_code for reply in replies) == [200, 410, 410, 410, 410, 410]
    assert "Add a device" in max(replies, key=lambda reply: reply.status_code).json()["error"]["message"]
    (winner,) = [browser for browser in browsers if browser.browser]
    assert winner.open(made["link"]).status_code == 200  # As when its first reply was lost.
    assert winner.call("GET", "/me").json()["key"] == made["name"]
    stored = (home.state_dir / "hearthd.db").read_bytes()
    assert invitation.encode() not in stored and winner.secret.encode() not in stored


def test_a_link_expires_and_ends_with_its_key(home):
    device = Device(home)
    late = link_from(device)
    with closing(sqlite3.connect(home.state_dir / "hearthd.db", timeout=30)) as db, db:
        db.execute(
            "UPDATE sign_ins SET expires = 1 WHERE hash = ?", (hash_key(late["link"].rpartition("=")[2]),)
        )
    revoked = link_from(device)
    device.call("DELETE", f"/me/keys/{revoked['name']}").raise_for_status()
    assert [Browser(home).open(made["link"]).status_code for made in (late, revoked)] == [410, 410]


def test_the_commands_link_shares_the_keys_rules_and_outlives_neither(home):
    made = json.loads(home.cli("key", "add", "both", "--requests-per-minute", 1, "--json").stdout)
    assert made["key"] not in made["link"]
    browser = signed_in(home, made["link"])
    assert home.chat("hi", {"authorization": f"Bearer {made['key']}"}).status_code == 200
    assert home.chat("hi", {"authorization": f"Bearer {browser.secret}"}).status_code == 429
    home.cli("key", "revoke", "both").check_returncode()
    assert not browser.works()


def test_signing_out_ends_both_of_a_browsers_sign_ins_and_their_streams(home):
    device = Device(home)
    made = link_from(device)
    plain = signed_in(home, made["link"])
    secure = signed_in(home, plain.call("POST", "/me/invitation").json()["invitation"])
    with home.http.stream(
        "GET", "/chats/c/events", headers={"authorization": f"Bearer {secure.secret}"}
    ) as stream:
        plain.sign_out()
        assert "error" in list(sse_data(stream))[-1]
    assert not plain.works() and not secure.works()
    assert [key["name"] for key in device.get("/me")["keys"]] == [device.name]


def test_signing_out_leaves_a_key_that_apps_use_and_other_browsers(home):
    device = Device(home)
    one, other = (
        signed_in(home, device.call("POST", "/me/invitation").json()["invitation"]) for _ in range(2)
    )
    one.sign_out()
    assert not one.works() and other.works() and device.get("/me")


def test_a_sign_in_needs_the_pin_on_every_route(home):
    device = Device(home)
    browser = signed_in(home, link_from(device)["link"])
    device.call("POST", "/me/pin", json={"new": "2468"}).raise_for_status()
    second = signed_in(home, browser.call("POST", "/me/invitation").json()["invitation"])
    for each in (browser, second):
        assert each.call("GET", "/v1/models").json()["error"]["code"] == "pin_needed"


def test_an_admin_can_replace_a_link_only_until_it_is_opened(home):
    admin = Device(home, "--admin")
    first = link_from(admin, "/admin/keys")
    (person,) = [
        each["id"] for each in admin.get("/admin/people")["people"] if each["name"] == first["person"]
    ]
    second = link_from(admin, "/admin/keys", person=person)
    assert Browser(home).open(first["link"]).status_code == 410
    signed_in(home, second["link"])
    assert admin.call("POST", "/admin/keys", {"name": "third", "person": person}).status_code == 403


def test_a_restore_signs_nobody_in_or_out_and_reopens_no_link(start_scripted, tmp_path):
    server = start_scripted()
    device = Device(server)
    gone = signed_in(server, device.call("POST", "/me/invitation").json()["invitation"])
    link = link_from(device)["link"]
    server.cli("backup", tmp_path / "copy.db").check_returncode()
    gone.sign_out()
    later = signed_in(server, link)
    server.cli("restore", tmp_path / "copy.db").check_returncode()
    assert later.works() and not gone.works()
    assert Browser(server).open(link).status_code == 410


def test_the_last_admin_is_given_a_command_that_runs_as_shown(start_scripted, tmp_path):
    person = "Mum & Dad's"
    server = start_scripted()
    admin = Device(server, "--admin", person=person)
    Device(server, person=person)  # An app's key is no way into the owner's view.
    command = admin.get("/me")["last_admin"]
    subprocess.run(
        shlex.split(command), cwd=tmp_path, env=clean_environment(), check=True, capture_output=True
    )
    me = admin.get("/me")
    assert me["last_admin"] is None and [key["admin"] for key in me["keys"]].count(True) == 2
