"""No caller gets past their limits or hurts the others, however many requests they send at once."""

import contextlib
import json
import select
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import APP, KEY, sse_data, user, wait_until
from tests.household.kit import Device

GO_ON = b"HTTP/1.1 100 Continue\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), timeout=20)


def announce_body(server, key, size, path="/v1/chat/completions"):
    """A connection that has sent its headers and none of its body."""
    sock = connect(server)
    sock.sendall(
        (
            f"POST {path} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\ncontent-length: {size}\r\nexpect: "
            "100-continue\r\n\r\n"
        ).encode()
    )
    return sock


def test_limits_come_before_the_body(home):
    home.say("Yes.")
    spent = Device(home, "--tokens-per-day", 1)
    home.chat("hi", spent.headers)
    for path in ("/v1/chat/completions", "/api/embed", "/chats/c/answers", "/chats/c/read-ahead"):
        with announce_body(home, spent.key, 7 << 20, path) as sock:
            assert b" 429 " in sock.recv(100)


def test_bodies_in_flight_have_a_total_that_shuts_nobody_else_out(home):
    flooder, other = Device(home), Device(home)
    with contextlib.ExitStack() as stack:
        socks = [
            stack.enter_context(announce_body(home, flooder.key, 30 << 20, "/markdown")) for _ in range(2)
        ]
        assert all(sock.recv(100) == GO_ON for sock in socks)
        third = stack.enter_context(announce_body(home, flooder.key, 30 << 20, "/markdown"))
        assert stack.enter_context(announce_body(home, other.key, 30 << 20)).recv(100) == GO_ON
        assert flooder.titles() == []
        third.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            assert not third.recv(100), "its body was asked for"
        third.settimeout(20)
        for sock in socks:
            sock.close()
        assert third.recv(100) == GO_ON


def test_the_memory_of_large_requests_goes_back_though_their_connections_stay(start_server, tiny_model):
    server = start_server(tiny_model)
    web, [model] = psutil.Process(server.process.pid), server.model_processes()
    server.chat("hi").raise_for_status()
    before, model_before = web.memory_info().rss, model.memory_info().rss
    for status, send in (
        (200, lambda text: server.chat("hi", padding=text)),
        (400, server.chat),
        (400, lambda text: server.http.post("/chats/c/read-ahead", json={"content": text})),
    ):
        with ThreadPoolExecutor(6) as pool:
            replies = pool.map(send, ["x" * (size << 20) for size in [7, 3, 5] * 4])
            assert status in {reply.status_code for reply in replies}
        wait_until(lambda: web.memory_info().rss < before + 25e6, 15)
    for _ in range(20):
        assert server.chat("x" * (7 << 20)).status_code == 400
    wait_until(lambda: model.memory_info().rss < model_before + 100e6, 15)


def test_many_requests_at_once_go_one_request_past_the_days_tokens(home):
    home.say("x" * 400)
    device = Device(home, "--tokens-per-day", 100)
    with ThreadPoolExecutor(70) as pool:
        replies = list(pool.map(lambda _: home.chat("hi", device.headers, max_tokens=400), range(70)))
    assert sorted(reply.status_code for reply in replies) == [200] + [429] * 69

    roomy = Device(home, "--tokens-per-day", 3000)  # Less than these could use, and more than they do.
    home.say("Yes.")
    with ThreadPoolExecutor(8) as pool:
        assert {
            reply.status_code
            for reply in pool.map(lambda _: home.chat("hi", roomy.headers, max_tokens=None), range(8))
        } == {200}


def test_max_parallel_counts_choices(home):
    home.say("abcdef", delay=0.002)
    body = {"messages": user("hi"), "n": 16, "stream": True}
    for most in (1, 2):
        with home.http.stream(
            "POST", "/v1/chat/completions", json=body, headers=Device(home, "--max-parallel", most).headers
        ) as reply:
            choices = [event["choices"][0] for event in sse_data(reply)]
        running, peak = set(), 0
        for choice in choices:
            running |= {choice["index"]} if choice["delta"].get("content") else set()
            running -= {choice["index"]} if choice["finish_reason"] else set()
            peak = max(peak, len(running))
        assert (peak, sum(bool(choice["finish_reason"]) for choice in choices)) == (most, 16)


def test_revoking_a_key_ends_its_answers_running_and_waiting(home):
    home.say("x" * 2000, delay=0.02)
    device = Device(home)
    device.send("c", "stored")
    with ThreadPoolExecutor(30) as pool:
        replies = pool.map(lambda _: home.chat("hi", device.headers, max_tokens=2000), range(30))
        wait_until(lambda: home.metric("running") + home.metric("waiting") == 31)
        home.cli("key", "revoke", device.name)
        assert {reply.status_code for reply in replies} == {401}
    home.wait_idle()
    assert "revoked" in Device(home, person=device.person).settled("c")["messages"][1]["error"]


@pytest.mark.slow
def test_idle_strangers_are_dropped_before_anyone_is_locked_out(start_server, tiny_model):
    limit = (
        "import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (%d, %d)); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    server = start_server(tiny_model, command=(sys.executable, "-c", limit % (128, 256), *APP))
    assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (256, 256)
    with contextlib.ExitStack() as stack:
        known = stack.enter_context(announce_body(server, KEY, 13, "/markdown"))
        assert known.recv(100) == GO_ON
        for number in range(300):
            stack.enter_context(connect(server))
            if number % 50 == 0:
                assert server.chat("hi", {"connection": "close"}).status_code == 200
        known.sendall(json.dumps({"text": "a"}).encode())
        assert b" 200 " in known.recv(100)
    assert "idle ones are closed" in server.log


@pytest.mark.slow
def test_a_client_that_asks_and_never_reads_is_dropped(start_scripted):
    server = start_scripted(env={"SCRIPT_LIMITS": '{"SEND_SECONDS": 0.5}'})
    process = psutil.Process(server.process.pid)
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))

        def held():
            return any(
                each.raddr and each.raddr.port == sock.getsockname()[1] for each in process.net_connections()
            )

        def ask():
            with contextlib.suppress(OSError):
                sock.sendall(b"GET /web/page.css HTTP/1.1\r\nhost: x\r\n\r\n" * 2000)

        wait_until(held)
        threading.Thread(target=ask, daemon=True).start()
        wait_until(lambda: not held(), 20)


def test_a_key_that_is_revoked_while_its_body_is_on_the_way_makes_no_key(home):
    device, body = Device(home), b'{"name": "heir"}'
    with announce_body(home, device.key, len(body), "/me/keys") as sock:
        assert sock.recv(100) == GO_ON
        home.cli("key", "revoke", device.name)
        wait_until(lambda: device.call("GET", "/me").status_code == 401)
        sock.sendall(body)
        assert b" 401 " in sock.recv(100)


def test_files_that_are_asked_for_and_not_read_wait_their_turn(home):
    device = Device(home)
    file = device.attach("c", "a.txt", b"a" * (20 << 20)).json()["id"]
    asking = f"GET /chats/c/files/{file} HTTP/1.1\r\nhost: x\r\nx-api-key: {device.key}\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:
        *first, last = (stack.enter_context(connect(home)) for _ in range(4))
        for sock in first:
            sock.sendall(asking)
            assert b" 200 " in sock.recv(100)
        last.sendall(asking)
        assert not select.select([last], [], [], 1)[0]
        first[0].close()
        assert b" 200 " in last.recv(100)
    device.call("DELETE", "/chats/c")


def test_reading_ahead_is_bounded_and_the_answer_pays_for_it_once(home):
    home.say("Yes.")
    device = Device(home, "--tokens-per-day", 900)
    draft = {"files": [device.attach("c", "notes.txt", b"note " * 200).json()["id"]]}
    assert device.call("POST", "/chats/c/read-ahead", draft).json()["tokens"] > 900
    assert device.call("POST", "/chats/d/read-ahead", {"content": "More"}).status_code == 429
    used = device.ask("c", "What is it?", **draft)["used"]

    def rows():
        return [row for row in json.loads(home.cli("usage", "--json").stdout) if row["name"] == device.name]

    [row] = wait_until(rows)
    assert row["prompt_tokens"] + row["completion_tokens"] == used


def test_a_revoked_keys_name_brings_no_tokens_to_another_person(home):
    home.say("Yes.")
    first = Device(home, "--tokens-per-day", 1)
    assert [home.chat("hi", first.headers).status_code for _ in range(2)] == [200, 429]
    home.cli("key", "revoke", first.name)
    headers = home.add_key(first.name, "--person", f"Not {first.person}", "--tokens-per-day", 1)
    assert home.chat("hi", headers).status_code == 200
