import json
import os
import re
import sqlite3
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import httpx
import pytest

from hearthd.store.database import Database
from tests.conftest import ORIGIN
from tests.harness import APP, KEY, clean_environment, run_cli, user, wait_until

ENDLESS = {"messages": user("go"), "stream": True}


def without_key(server, method, path, **options):
    return httpx.request(method, server.url + path, trust_env=False, **options)


def test_every_route_but_the_public_ones_needs_a_key(tiny_server):
    routes = [route.split() for route in tiny_server.http.get("/").json()["routes"]]
    assert len(routes) > 30
    open_routes = set()
    for method, path in [*routes, ("GET", "/no-such-route"), ("POST", "/health"), ("GET", "/web/../metrics")]:
        response = without_key(tiny_server, method, re.sub("<.*>", "x", path))
        if response.status_code != 401:
            open_routes.add((method, path.split("<")[0]))
    sign_ins = {("POST", "/sign-in"), ("POST", "/sign-out")}
    assert open_routes == {("GET", "/"), ("GET", "/health"), ("GET", "/web/"), *sign_ins}


@pytest.mark.parametrize(
    "headers",
    [
        {"authorization": f"bEaReR   {KEY}"},
        {"x-api-key": KEY},
        {"authorization": "Bearer placeholder", "x-api-key": KEY},
    ],
)
def test_ways_to_send_a_key(tiny_server, headers):
    assert without_key(tiny_server, "GET", "/v1/models", headers=headers).status_code == 200


def test_the_first_start_prints_a_key_once_with_a_working_curl_line(start_server, tiny_model):
    server = start_server(tiny_model, "--max-tokens", 3, env={"HEARTHD_API_KEY": None}, name="home")
    secret = re.search(r"hd-\w+", server.log)[0]
    line = re.search(r"curl .*", server.log)[0]
    env = os.environ | {"no_proxy": "127.0.0.1"}
    reply = json.loads(subprocess.run(line, shell=True, capture_output=True, env=env, check=True).stdout)
    assert reply["usage"]["completion_tokens"] == 3
    server.stop()
    database = server.state_dir / "hearthd.db"
    assert stat.S_IMODE(database.stat().st_mode) == 0o600
    assert secret.encode() not in database.read_bytes()

    server = start_server(tiny_model, env={"HEARTHD_API_KEY": None}, name="home")
    assert server.chat("private words", {"authorization": f"Bearer {secret}"}).status_code == 200
    assert server.http.get(f"/{secret}?key={secret}").status_code == 401
    assert "hd-" not in server.log
    assert "private words" not in server.log


def test_keys_are_added_and_revoked_on_a_running_server_and_share_no_cache(start_server, tiny_model):
    server = start_server(tiny_model, env={"HEARTHD_API_KEY": f"{KEY}\n"})
    guest = server.add_key("guest")
    cached = [
        server.chat("a secret " * 20, headers).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        for headers in (None, guest, guest)
    ]
    assert cached == [0, 0, 198]
    assert [key["name"] for key in json.loads(server.cli("key", "list", "--json").stdout)] == ["guest"]
    assert "already" in server.cli("key", "add", "guest").stderr
    server.cli("key", "revoke", "guest")
    successor = server.add_key("guest")
    assert server.chat("hi", guest).status_code == 401
    assert server.chat("a secret " * 20, successor).json()["timings"]["cache_n"] == 0


def test_limits_give_429_with_retry_after(start_scripted):
    server = start_scripted()
    server.say("x" * 1000, delay=0.005)
    keys = {
        name: json.loads(server.cli("key", "add", name, "--json", *flags).stdout)["key"]
        for name, flags in {
            "rate": ["--requests-per-minute", 2],
            "tokens": ["--tokens-per-day", 30],
            "single": ["--max-parallel", 1],
            "old": ["--expires", "2020-01-01"],
        }.items()
    }
    keys = {name: {"authorization": f"Bearer {secret}"} for name, secret in keys.items()}
    for name in ("rate", "tokens"):
        replies = [server.chat("hi", keys[name]) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200, 200, 429]
        assert 0 < int(replies[2].headers["retry-after"]) <= (60 if name == "rate" else 25 * 3600)
    ollama = server.http.post("/api/chat", json={"model": "x", "messages": user("hi")}, headers=keys["rate"])
    assert (ollama.status_code, type(ollama.json()["error"])) == (429, str)
    with server.http.stream("POST", "/v1/chat/completions", json=ENDLESS, headers=keys["single"]):
        assert server.chat("hi", keys["single"]).json()["error"]["code"] == "max_parallel"
    wait_until(lambda: server.chat("hi", keys["single"]).status_code == 200)
    assert "expired" in server.chat("hi", keys["old"]).json()["error"]["message"]

    server.cli("key", "set", "rate", "--requests-per-minute", "none")
    wait_until(lambda: server.chat("hi", keys["rate"]).status_code == 200, 5)


@pytest.mark.slow
def test_usage_counts_cancelled_work_and_survives_a_restart(start_scripted):
    server = start_scripted(name="home")
    server.say("x" * 1000, delay=0.005)
    kid = server.add_key("kid", "--tokens-per-day", 30)
    with server.http.stream("POST", "/v1/chat/completions", json=ENDLESS, headers=kid) as response:
        for _, _ in zip(range(40), response.iter_lines(), strict=False):
            pass
    server.wait_idle()
    server.stop()
    (row,) = json.loads(server.cli("usage", "--json").stdout)
    assert (row["name"], row["requests"], row["prompt_tokens"]) == ("kid", 1, 21)
    assert 15 <= row["completion_tokens"] < 1000
    assert re.search(r"kid +\S+ +1 +21", server.cli("usage", "--days", 1).stdout)
    assert start_scripted(name="home").chat("hi", kid).json()["error"]["code"] == "tokens_per_day"


def test_wrong_keys_are_throttled_but_a_valid_one_still_works(start_server, tiny_model):
    server = start_server(tiny_model)
    statuses = [server.chat("hi", {"authorization": f"Bearer {guess}"}).status_code for guess in range(12)]
    assert statuses == [401] * 10 + [429] * 2
    assert server.chat("hi").status_code == 200


@pytest.mark.slow
def test_one_keys_large_texts_do_not_queue_another_behind_them(start_server, tiny_model):
    server = start_server(tiny_model)
    other = server.add_key("other")
    with ThreadPoolExecutor(16) as pool:
        body = {"content": "some words " * 20_000}
        flood = [pool.submit(server.http.post, "/tokenize", json=body) for _ in range(16)]
        wait_until(lambda: any(request.done() for request in flood))
        assert server.chat("hi", other, max_tokens=1).status_code == 200
        assert sum(request.done() for request in flood) < 12


def test_a_locked_database_does_not_stop_requests(tiny_server):
    with closing(sqlite3.connect(tiny_server.state_dir / "hearthd.db")) as db:
        db.execute("BEGIN EXCLUSIVE")
        os.utime(tiny_server.state_dir / "hearthd.db")  # So that the server tries to read its keys.
        assert tiny_server.http.get("/v1/models", timeout=8).status_code == 200


def test_key_add_shows_a_link_and_a_qr_code(tmp_path):
    output = run_cli("key", "add", "phone", "--state-dir", tmp_path, "--host", "10.1.2.3").stdout
    assert re.search(r"http://10\.1\.2\.3:8080/#invitation=hi-\w{48}\n", output)
    assert output.count("█") > 200


def test_a_command_says_so_when_it_makes_a_new_database(tmp_path):
    first, second = (run_cli("key", "add", name, "--state-dir", tmp_path) for name in ("phone", "tablet"))
    assert f"Making a new database in {tmp_path}" in first.stderr
    assert (second.returncode, second.stderr) == (0, "")


@pytest.mark.parametrize("unbuffered", [1, None])
def test_a_command_ends_quietly_when_its_reader_has_left(tmp_path, unbuffered):
    Database(tmp_path).prepare()
    reader, writer = os.pipe()
    os.close(reader)
    command = [*APP, "key", "add", "phone", "--state-dir", tmp_path]
    with os.fdopen(writer, "wb") as pipe:
        environment = clean_environment(PYTHONUNBUFFERED=unbuffered)
        result = subprocess.run(command, env=environment, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_database_of_format_1_opens_whole(start_server, tiny_model, tmp_path):
    """Written out in full, so that it stays format 1 whatever the store comes to do."""
    (tmp_path / "home/state").mkdir(parents=True)
    with closing(sqlite3.connect(tmp_path / "home/state/hearthd.db")) as db:
        db.executescript(f"""
            CREATE TABLE keys (name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, created REAL NOT NULL,
                expires REAL, requests_per_minute INTEGER, tokens_per_day INTEGER, max_parallel INTEGER,
                background INTEGER NOT NULL, revoked INTEGER NOT NULL);
            CREATE TABLE usage (name TEXT NOT NULL, day TEXT NOT NULL, requests INTEGER NOT NULL,
                prompt_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
                completion_tokens INTEGER NOT NULL, PRIMARY KEY (day, name));
            INSERT INTO keys VALUES ('old', '{sha256(b"hd-old").hexdigest()}', 1e9, NULL, 5, 600, 2, 1, 0);
            INSERT INTO usage VALUES ('old', '2026-01-02', 1, 20, 3, 4);
            PRAGMA user_version = 1;""")
    server = start_server(tiny_model, name="home")
    (key,) = json.loads(server.cli("key", "list", "--json").stdout)
    limits = {"requests_per_minute": 5, "tokens_per_day": 600, "max_parallel": 2, "background": True}
    assert limits.items() <= key.items()
    assert [*json.loads(server.cli("usage", "--json").stdout)[0].values()] == [
        "old",
        "2026-01-02",
        1,
        20,
        3,
        4,
    ]
    assert server.chat("hi", {"authorization": "Bearer hd-old"}).status_code == 200


def test_a_newer_database_is_left_alone(tmp_path):
    with sqlite3.connect(tmp_path / "hearthd.db") as db:
        db.execute("PRAGMA user_version = 99")
    assert "newer hearthd" in run_cli("key", "list", "--state-dir", tmp_path).stderr


def test_cors_covers_replies_streams_and_errors(tiny_server):
    for origin, expected in [(ORIGIN, [ORIGIN]), (f"{ORIGIN}.evil.test", []), ("null", [])]:
        headers = {"origin": origin}
        replies = [
            tiny_server.chat("hi", headers),
            tiny_server.chat("hi", headers, stream=True),
            tiny_server.chat("hi", headers, n=0),
            without_key(tiny_server, "GET", "/v1/models", headers=headers),
            tiny_server.http.get("/nothing", headers=headers),
        ]
        assert [reply.status_code for reply in replies] == [200, 200, 400, 401, 404]
        for reply in replies:
            assert reply.headers.get_list("access-control-allow-origin") == expected
            assert "origin" in reply.headers["vary"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/v1/models/", "/nothing"])
def test_preflight_needs_no_key_and_echoes_the_headers(tiny_server, path):
    asked = "authorization, content-type, x-api-key, anthropic-version, x-stainless-anything"
    headers = {"access-control-request-method": "POST", "access-control-request-headers": asked}
    reply = without_key(tiny_server, "OPTIONS", path, headers=headers | {"origin": ORIGIN})
    assert (reply.status_code, reply.headers["access-control-allow-headers"]) == (204, asked)
    assert reply.headers["access-control-max-age"] == "7200"
    reply = without_key(tiny_server, "OPTIONS", path, headers=headers | {"origin": "https://other.test"})
    assert not [name for name in reply.headers if name.startswith("access-control")]


def test_a_trusted_network_cannot_be_borrowed(start_server, tiny_model):
    origins = ["--cors-origin", "*,HTTP://App.Test:*/"]
    server = start_server(tiny_model, "--trust-network", "127.0.0.1/32", "--trust-host", "llm.test", *origins)

    def status(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return without_key(server, "GET", "/v1/models", headers=headers).status_code

    assert status() == status(host="llm.test:8080") == status(host="box.local") == 200
    assert status(origin=server.url) == status(origin="http://app.test:3000") == 200
    assert status(authorization="Bearer placeholder") == 200
    assert status(host="rebound.test") == status(host="rebound.test", origin="http://rebound.test") == 401
    assert status(origin="https://page.test") == status(origin="null") == 401
    assert status(sec_fetch_site="cross-site") == 401
    assert status(x_forwarded_for="127.0.0.1") == status(forwarded="for=x") == status(via="1.1 x") == 401
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), trust_env=False) as outsider:
        assert outsider.get(f"{server.url}/v1/models").status_code == 401
