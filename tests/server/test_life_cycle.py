import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.harness import APP, KEY, run_cli, sse_data, user, wait_until
from tests.household.kit import Device
from tests.server.test_input import CHAT, connect
from tests.tiny_models import write_tiny

ENDLESS = {"messages": user("go"), "stream": True}


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_sigterm_ends_streams_with_an_event_and_exits_cleanly(start_scripted):
    server = start_scripted("--parallel", 1)
    server.say("x" * 3000, delay=0.01)
    with (
        server.http.stream("POST", CHAT, json=ENDLESS) as running,
        server.http.stream("POST", CHAT, json=ENDLESS) as queued,
    ):
        server.process.terminate()
        for response in (running, queued):
            assert list(sse_data(response))[-1]["error"]["code"] == "shutting_down"
    assert server.process.wait(20) == 0
    assert "Traceback" not in server.log


def test_a_slow_load_answers_health_and_can_be_stopped(start_scripted):
    server = start_scripted(env={"SCRIPT_LOAD_FOREVER": 1}, wait=False)
    wait_until(lambda: "40%" in server.log)
    health = server.http.get("/health")
    assert (health.status_code, health.json()["progress"]) == (503, 0.4)
    refused = server.chat("hi")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "5")
    assert server.stop() == 0


def test_a_failed_load_exits_with_its_cause(tmp_path, tiny_model):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(tiny_model.read_bytes().replace(b"llama", b"llamb"))
    result = run_cli("--model", broken, "--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path)
    assert result.returncode == 1
    assert "llamb" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_more_places_than_the_context_has_room_for(tmp_path, tiny_model):
    place = "--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path
    result = run_cli("--model", tiny_model, "--ctx", 64, "--parallel", 128, *place)
    assert result.stderr.endswith("needs a --ctx of at least 256.\n")


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_cli("--host", "127.0.0.1", "--port", taken.getsockname()[1], "--state-dir", tmp_path)
    assert result.returncode == 1
    assert result.stderr.endswith("Address already in use. Choose another --port.\n")


def send(server, **fields):
    body = json.dumps({"messages": user("go")} | fields)
    sock = connect(server)
    sock.sendall(
        f"POST {CHAT} HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    return sock


@pytest.mark.parametrize(("stream", "padding"), [(False, 0), (True, 0), (False, 100_000)])
def test_a_disconnect_stops_an_answer_and_a_queued_request(start_scripted, stream, padding):
    server = start_scripted("--parallel", 1, "--queue", 1)
    server.say("x" * 3000, delay=0.05)
    admin = Device(server, "--admin")
    with send(server, stream=stream, padding="x" * padding):
        wait_until(lambda: server.metric("completion_tokens_total"))
        with send(server, stream=stream, messages=user("never read")):
            wait_until(lambda: any(work["queue_position"] for work in admin.get("/admin/work")["work"]))
            busy = server.chat("one too many")
            assert (busy.status_code, busy.headers["retry-after"]) == (503, "2")
        wait_until(lambda: server.metric("waiting") == 0)
    written = server.metric("completion_tokens_total")
    server.wait_idle()
    assert server.metric("completion_tokens_total") <= written + 2
    assert server.metric("prompt_tokens_total") == 21
    wait_until(lambda: server.metric("requests_total", outcome="cancelled") == 2)


def test_a_question_overtakes_a_paste_and_a_disconnect_stops_the_reading(server):
    before = server.metric("prompt_tokens_total")
    paste = user(" ".join(f"item {number}" for number in range(390)))
    with send(server, messages=paste):
        wait_until(lambda: server.metric("prompt_tokens_total") > before)
        assert server.http.get("/health").status_code == 200
        assert server.chat("hi", max_tokens=1).status_code == 200
        assert server.metric("running") == 1
    server.wait_idle()
    assert server.metric("prompt_tokens_total") - before < 1200


def test_cancel_and_resend_from_four_clients(tiny_server):
    def rounds(client):
        for number in range(50):
            body = ENDLESS | {"messages": user(f"client {client} round {number}")}
            with tiny_server.http.stream("POST", CHAT, json=body) as response:
                assert next(sse_data(response))["choices"]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rounds, range(4)))
    tiny_server.wait_idle()
    assert tiny_server.metric("pool_tokens") == 0


def test_requests_that_fit_alone_all_finish_together(start_server, tiny_model):
    server = start_server(tiny_model, "--ctx", 1024)
    reply = server.chat("a" * 230, n=4, max_tokens=700, ignore_eos=True).json()
    assert [len(choice["message"]["content"]) for choice in reply["choices"]] == [700] * 4
    assert server.metric("pauses_total") > 0


def held_on_disk(server):
    with contextlib.suppress(FileNotFoundError):
        return sum(file.stat().st_size + 4096 for file in server.state_dir.glob("prompt-cache/*/*.kv"))
    return 0


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
@pytest.mark.slow
def test_the_disk_cache_outlives_sigterm_and_sigkill(start_server, tmp_path, kind):
    model = write_tiny(kind, tmp_path / "model.gguf")
    prompt, other = "remember " * 100, "and this " * 100
    server = start_server(model, name="home")
    server.chat(prompt)
    server.stop()
    first_size = held_on_disk(server)
    server = start_server(model, name="home")
    assert cached(server.chat(prompt)) > 900
    assert server.metric("reused_tokens_total", tier="disk") > 900
    server.chat(other)
    # Saving begins after a moment of quiet.
    wait_until(lambda: held_on_disk(server) == server.metric("disk_cache_bytes") >= 1.9 * first_size)
    server.process.kill()
    server = start_server(model, name="home")
    assert cached(server.chat(other)) > 900
    assert server.metric("reused_tokens_total", tier="disk") > 900
    server.stop()
    server = start_server(model, "--kv-type", "q8_0", name="home")
    assert cached(server.chat(prompt)) == 0
    server.stop()
    assert "MiB" in server.cli("cache", "clear").stdout
    server = start_server(model, "--cache-disk", 0, name="home")
    server.chat(prompt)
    server.stop()
    assert not list(server.state_dir.rglob("*.kv"))


@pytest.mark.slow
def test_idling_wakes_no_thread_but_the_event_loop(start_server, tiny_model):
    server = start_server(tiny_model)
    server.chat("hi")

    def sleeps_for_a_second():
        threads = psutil.Process(server.process.pid).threads()[1:] + server.model_processes()[0].threads()
        tasks = [psutil.Process(thread.id) for thread in threads]
        before = [task.num_ctx_switches() for task in tasks]
        time.sleep(1)
        return [task.num_ctx_switches() for task in tasks] == before

    wait_until(sleeps_for_a_second, 15)  # First the usage is written, and the catalog read again.


def test_each_request_has_one_log_line_and_metrics(tiny_server):
    first_tokens = tiny_server.metric("first_token_seconds_count")
    replies = [tiny_server.chat("hi"), tiny_server.chat("hi", stream=True), tiny_server.chat("hi", n=0)]
    wait_until(lambda: all(reply.headers["x-request-id"] in tiny_server.log for reply in replies))
    lines = [
        [line for line in tiny_server.log.splitlines() if reply.headers["x-request-id"] in line]
        for reply in replies
    ]
    assert [len(found) for found in lines] == [1, 1, 1]
    assert "length prompt=21" in lines[1][0]
    assert tiny_server.metric("first_token_seconds_count") == first_tokens + 2


@pytest.mark.slow
def test_one_thread_is_chosen_under_taskset(start_server, tiny_model):
    server = start_server(tiny_model, "--threads", "auto", command=("taskset", "-c", "0", *APP))
    assert "threads 1," in server.log
