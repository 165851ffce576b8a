"""Whatever happens to a model's process costs the answers that were running on it, and nothing else."""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import psutil
import pytest

from bench.prompts import Prose
from tests.harness import ROOT, SCRIPTED_APP, sse_data, user, wait_until
from tests.server.test_input import CHAT
from tests.server.test_life_cycle import ENDLESS, cached, held_on_disk
from tests.tiny_models import REAL, TOY, write_tiny


def text_of(reply):
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSEGV])
def test_a_crash_ends_its_streams_and_the_next_request_starts_warm(start_scripted, ending):
    server = start_scripted("--parallel", 1)
    server.say("ok")
    server.chat("remember " * 100)
    wait_until(
        lambda: (
            held_on_disk(server) == server.metric("disk_cache_bytes") > 0
            and len(list(server.state_dir.glob("*/*/*.kv"))) == 8
        )
    )
    written = server.metric("completion_tokens_total")
    server.say("x" * 3000, delay=0.02)
    with (
        server.http.stream("POST", CHAT, json=ENDLESS) as running,
        server.http.stream("POST", CHAT, json=ENDLESS) as queued,
    ):
        wait_until(lambda: server.metric("completion_tokens_total") > written + 5)
        server.model_processes()[0].send_signal(ending)
        for response in (running, queued):
            assert list(sse_data(response))[-1]["error"]["code"] == "model_crashed"
    assert f"was ended by {ending.name}" in server.log
    health = server.health()
    assert (health["status"], health["models"]["chat"]) == ("ok", {"state": "stopped", "failures": 1})
    assert (server.metric("running"), server.metric("model_failures_total")) == (0, 1)

    server.say("ok")
    assert cached(server.chat("remember " * 100)) > 900
    assert server.metric("completion_tokens_total") > written + 5  # Counters do not start again.
    assert server.stop() == 0
    [usage] = json.loads(server.cli("usage", "--json").stdout)
    assert (usage["requests"], usage["completion_tokens"] > 2 * written + 3) == (4, True)


@pytest.mark.slow
def test_a_dead_engine_is_logged_and_repeated_deaths_show_in_health(start_scripted):
    server = start_scripted()
    server.say(None)
    assert [server.chat("hi").json()["error"]["code"] for _ in range(2)] == ["model_crashed"] * 2
    assert "the script killed the engine" in server.log
    health, refused = server.http.get("/health"), server.chat("hi")
    assert (health.status_code, health.json()["status"]) == (503, "failing")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "model_unavailable")
    server.say("ok")
    wait_until(lambda: server.health()["status"] == "ok")
    assert text_of(server.chat("hi")) == "ok"


@pytest.mark.slow
def test_a_frozen_process_is_replaced(start_server, tiny_model):
    server = start_server(tiny_model, "--step-timeout", 4)
    [frozen] = server.model_processes()
    frozen.suspend()
    assert server.chat("hi").json()["error"]["code"] == "model_crashed"
    assert "made no progress" in server.log
    assert is_gone(frozen)
    assert server.chat("hi").status_code == 200


@pytest.mark.slow
def test_no_child_outlives_the_server_even_if_it_is_frozen(start_server, tiny_model, embedding_model):
    server = start_server(tiny_model, "--embedding-model", embedding_model)
    server.http.post("/markdown", json={"text": "hi"})
    children = psutil.Process(server.process.pid).children()
    assert len(children) == 3
    children[0].suspend()
    server.process.kill()
    wait_until(lambda: all(map(is_gone, children)), 10)


@pytest.mark.slow
def test_the_other_model_survives_a_crash(start_server, tiny_model, embedding_model):
    server = start_server(tiny_model, "--embedding-model", embedding_model)
    embedding, chat = server.model_processes()
    embedding.kill()
    assert server.chat("hi").status_code == 200
    wait_until(lambda: server.health()["models"]["embedding"]["failures"])
    assert server.http.post("/v1/embeddings", json={"input": "hi"}).status_code == 200
    assert server.model_processes()[0] == chat


@pytest.mark.slow
def test_unloading_ends_the_processes_and_leaves_a_small_server(start_server, tiny_model, embedding_model):
    server = start_server(tiny_model, "--idle-unload", 0.3, "--embedding-model", embedding_model)
    first = server.chat("remember " * 50, temperature=0, logprobs=True)
    server.http.post("/api/embed", json={"input": "hi"}).raise_for_status()
    wait_until(lambda: not server.model_processes() and not server.health()["loaded"])
    for path in ("/v1/models", "/api/tags", "/api/v1/model", "/metrics"):
        server.http.get(path).raise_for_status()
    assert server.http.get("/api/ps").json() == {"models": []}
    assert not server.model_processes()
    web = psutil.Process(server.process.pid)
    assert not [
        each.path for each in web.memory_maps() if any(name in each.path for name in ("llama", "numpy"))
    ]
    assert web.memory_info().rss < 80e6

    assert server.http.post("/tokenize", json={"content": "a"}).json() == {"tokens": [97]}
    again = server.chat("remember " * 50, temperature=0)
    assert (text_of(again), cached(again) > 450) == (text_of(first), True)


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.slow
def test_a_model_that_is_touched_still_serves_and_a_changed_one_is_new(start_server, tmp_path, loaded):
    model = write_tiny("attention", tmp_path / "model.gguf")
    other = write_tiny("attention", tmp_path / "other.gguf", seed=1).read_bytes()
    original = model.read_bytes()
    server = start_server(model, "--idle-unload", "never" if loaded else 0.1)

    def answer_after(change):
        wait_until(lambda: server.health()["loaded"] == loaded)
        change()
        return server.chat("remember " * 50, temperature=0, max_tokens=20)

    def rename_over():
        (tmp_path / "new").write_bytes(original)
        (tmp_path / "new").replace(model)

    first = text_of(server.chat("remember " * 50, temperature=0, max_tokens=20))
    assert text_of(answer_after(model.touch)) == first
    assert text_of(answer_after(lambda: model.chmod(0o600))) == first
    changed = answer_after(lambda: model.write_bytes(other))
    assert (text_of(changed) != first, cached(changed)) == (True, 0)
    assert text_of(answer_after(rename_over)) == first


@pytest.mark.slow
def test_a_model_truncated_during_an_answer_is_named_and_served_again_once_whole(start_server, tmp_path):
    model = write_tiny("attention", tmp_path / "model.gguf", geometry=REAL["attention"])
    whole, server = model.read_bytes(), start_server(model, "--ctx", 4096)
    with server.http.stream("POST", CHAT, json=ENDLESS) as response:
        events = sse_data(response)
        next(event for event in events if event["choices"][0]["delta"].get("content"))
        os.truncate(model, 1000)
        assert list(events)[-1]["error"]["code"] == "model_crashed"
    assert "the model's file was overwritten" in server.log
    assert server.chat("hi").status_code == 503
    model.write_bytes(whole)
    wait_until(lambda: server.health()["status"] == "ok")
    assert server.chat("hi").status_code == 200


def test_chats_that_share_a_system_prompt_on_a_sliding_window_model_with_no_flags(start_server, tmp_path):
    model = write_tiny("sliding", tmp_path / "model.gguf", geometry=replace(TOY, window=4096, context=8192))
    server = start_server(model)
    for number in range(6):
        messages = [{"role": "system", "content": "s" * 2300}, *user(f"chat {number}")]
        assert len(server.chat(messages, n=4 if number == 5 else 1).raise_for_status().json()["choices"]) >= 1
    assert server.metric("model_failures_total") == 0


@pytest.mark.slow
def test_a_long_background_input_gives_way_to_another_keys_embedding(
    start_server, tiny_model, embedding_model
):
    server = start_server(tiny_model, "--embedding-model", embedding_model)
    indexer, order = server.add_key("indexer", "--background"), []

    def embed(name, texts, headers=None):
        reply = server.http.post("/v1/embeddings", json={"input": texts}, headers=headers)
        order.append(name)
        return reply.json()["data"][0]["embedding"]

    long, vectors = "word " * 500, []
    indexing = threading.Thread(target=lambda: vectors.append(embed("background", [long] * 20, indexer)))
    indexing.start()
    for _ in range(5):
        embed("foreground", ["a question"])
    indexing.join()
    assert order[-1] == "background"
    assert vectors == [embed("alone", [long])]  # Being interrupted changes no number.


@pytest.mark.slow
def test_an_answer_outlasts_a_touch_and_an_unusable_new_file_is_not_loaded(start_server, tmp_path):
    model = write_tiny("attention", tmp_path / "model.gguf")
    server = start_server(model, command=SCRIPTED_APP)
    server.say("x" * 60, delay=0.03)
    with server.http.stream("POST", CHAT, json=ENDLESS) as response:
        model.touch()
        assert list(sse_data(response))[-1]["choices"][0]["finish_reason"] == "stop"
    assert text_of(server.chat("hi")) == "xxxx"
    (tmp_path / "junk").write_text("not a model")
    (tmp_path / "junk").replace(model)
    assert text_of(server.chat("hi")) == "xxxx"
    assert "its new file is unusable" in server.log
    assert server.metric("model_failures_total") == 0


@pytest.mark.slow
def test_a_frozen_embedding_model_does_not_hold_up_chats(start_server, tiny_model, embedding_model):
    server = start_server(tiny_model, "--embedding-model", embedding_model)
    embedding, _ = server.model_processes()
    body = {"input": ["word " * 500] * 100}
    with ThreadPoolExecutor(1) as pool:
        before = embedding.cpu_times().user
        indexing = pool.submit(server.http.post, "/v1/embeddings", json=body)
        wait_until(lambda: embedding.cpu_times().user > before + 0.5)
        embedding.suspend()
        assert len(text_of(server.chat("hi", max_tokens=100))) == 100
        embedding.kill()
        assert indexing.result().json()["error"]["code"] == "model_crashed"


@pytest.mark.slow
def test_embeddings_whose_clients_have_left_are_not_computed(start_server, tiny_model, embedding_model):
    server = start_server(tiny_model, "--embedding-model", embedding_model)
    embedding, _ = server.model_processes()

    def cpu_seconds(abandoned):
        before = embedding.cpu_times().user
        for _ in range(abandoned):
            with contextlib.suppress(httpx.TimeoutException):
                server.http.post("/v1/embeddings", json={"input": "word " * 500}, timeout=0.02)
        server.http.post("/v1/embeddings", json={"input": "word " * 500}).raise_for_status()
        return embedding.cpu_times().user - before

    assert cpu_seconds(30) < 15 * cpu_seconds(0) + 30 * 0.02


@pytest.mark.slow
def test_a_greedy_request_repeats_itself_from_the_disk_cache_of_a_new_server(start_server, real_model):
    def answer():
        return server.chat(Prose("repeat").notes("", 300), temperature=0, max_tokens=20, logprobs=True)

    server = start_server(real_model, name="home")
    answer()
    server.stop()
    server = start_server(real_model, name="home")
    replies = [answer() for _ in range(4)]
    assert all(
        cached(reply) > 250 and reply.json()["choices"] == replies[0].json()["choices"] for reply in replies
    )


def test_a_server_whose_code_was_upgraded_starts_no_child_and_says_why(start_server, tiny_model, tmp_path):
    shutil.copytree(ROOT / "hearthd", (code := tmp_path / "code") / "hearthd")
    for name in ("app.py", "auth.py", "settings.py"):
        shutil.copy(ROOT / name, code)
    server = start_server(tiny_model, command=(sys.executable, code / "app.py"), cwd=code)
    with (code / "hearthd/protocol/messages.py").open("a") as file:
        file.write("# A later version.\n")
    assert server.chat("hi").status_code == 200
    server.model_processes()[0].kill()
    wait_until(lambda: "Restart the server" in server.chat("hi").text)
