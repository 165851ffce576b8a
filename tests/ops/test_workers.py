import contextlib
import re
import signal
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import llama_cpp
import pytest

from hearthd.errors import HearthError
from hearthd.runtime.llama import rpc
from tests.harness import APP, clean_environment, run_cli, wait_until
from tests.hosting.thin import GEOMETRIES, MIXTURES, allocated, loader_for, write_thin
from tests.ops.kit import free_port, running

pytestmark = pytest.mark.skipif(not llama_cpp.llama_supports_rpc(), reason="this build has no RPC")


@contextlib.contextmanager
def worker(log, port=0, threads=1):
    # A host meant for the server must not move the worker.
    env = clean_environment(HEARTHD_HOST="127.0.0.2")
    with running(*APP, "worker", "--port", port, "--threads", threads, log=log, env=env) as process:
        address = wait_until(lambda: re.search(r"listening on (\S+)", log.read_text()))[1]
        yield SimpleNamespace(process=process, address=address, log=log)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with worker(folder / "one") as one, worker(folder / "two") as two:
        yield one, two


def text_of(reply):
    return reply.json()["choices"][0]["message"]["content"]


def test_a_worker_stays_on_loopback_and_warns(workers):
    assert workers[0].address.startswith("127.0.0.1:")
    assert "no authentication" in workers[0].log.read_text()


def test_two_workers_hold_the_layers_and_the_answer_is_right(workers, start_server, real_model):
    flags = [flag for each in workers for flag in ("--rpc", each.address)]
    server = start_server(real_model, *flags, "--ctx", 512, "--log-level", "debug")
    for each in workers:
        held = re.search(rf"\[{each.address}\] model buffer size = +([\d.]+) MiB", server.log)
        assert float(held[1]) > 40
    [loaded] = server.http.get("/api/ps").json()["models"]
    assert loaded["size"] == loaded["size_vram"] > 0
    assert "Paris" in text_of(server.chat("What is the capital of France?", temperature=0, max_tokens=12))


@pytest.mark.slow
def test_pausing_and_the_disk_cache_work_through_workers(workers, start_server, tiny_model):
    flags = ["--rpc", ",".join(each.address for each in workers), "--ctx", 512, "--kv-type", "f32"]
    prompts = [letter * 100 for letter in "abc"]

    def answer(prompt):
        return server.chat(prompt, temperature=0, max_tokens=200, ignore_eos=True)

    server = start_server(tiny_model, *flags, name="same")
    with ThreadPoolExecutor(3) as pool:
        crowded = [text_of(reply) for reply in pool.map(answer, prompts)]
    assert server.metric("pauses_total") > 0
    assert server.stop() == 0

    server = start_server(tiny_model, *flags, name="same")
    alone = [answer(prompt) for prompt in prompts]
    assert all(reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64 for reply in alone)
    assert [text_of(reply) for reply in alone] == crowded


@pytest.mark.slow
def test_layers_that_a_worker_has_no_room_for_stay_here(workers, start_server, real_model):
    flags = ["--rpc", workers[0].address, "--model-memory", "RPC0=140M"]
    report = run_cli("doctor", "--model", real_model, "--host", "127.0.0.1", "--port", 0, *flags).stdout
    [plan] = re.findall(r"context 4096, parallel 8, threads \d+(, (\d+) of 31 layers on RPC0, in .*)", report)
    assert 8 < int(plan[1]) < 20
    server = start_server(real_model, *flags)
    assert plan[0] in server.log
    assert "Paris" in text_of(server.chat("What is the capital of France?", temperature=0, max_tokens=12))


@pytest.mark.parametrize("kind", GEOMETRIES)
@pytest.mark.parametrize("share", [0.45, 0.9])
@pytest.mark.slow
def test_a_plan_for_a_small_device_is_what_llama_cpp_then_allocates(workers, tmp_path, caplog, kind, share):
    # A mapping would span the tensors that go to the device too.
    path, rpc_flag = write_thin(kind, tmp_path), {"rpc": workers[0].address, "mmap": False}
    whole = loader_for(path, 1 << 40, ctx=4096, **rpc_flag).plan
    [device] = whole.layout.shares
    limit = int(share * whole.memory[device])
    loader = loader_for(path, 1 << 40, model_memory={device: f"{limit >> 10}K"}, **rpc_flag)
    layout = loader.plan.layout
    assert (layout.context, loader.plan.memory.get(device, 0) <= limit) == (4096, True)
    if kind in MIXTURES and share > 0.5:
        assert layout.gpu_layers == whole.layers and 0 < layout.cpu_experts < whole.layers - 1
    else:
        assert layout.gpu_layers < whole.layers
    assert allocated(loader, caplog) == pytest.approx(loader.plan.memory, rel=0.1)


def test_a_small_second_device_costs_the_plan_nothing(workers, real_model):
    def plan(count, **sizes):
        rpc_flag = ",".join(each.address for each in workers[:count])
        return loader_for(real_model, 1 << 40, rpc=rpc_flag, model_memory=sizes).plan

    alone = plan(1, RPC0="450M")
    for both in (plan(2, RPC0="450M", RPC1="40M"), plan(2, RPC0="40M", RPC1="450M")):
        assert both.layout.gpu_layers == alone.layers and both.context >= alone.context > 4096


@pytest.mark.slow
def test_a_lost_worker_costs_one_answer_and_the_server_waits_for_it(tmp_path, start_server, tiny_model):
    with worker(tmp_path / "worker") as lost:
        server = start_server(tiny_model, "--rpc", lost.address)
        assert server.chat("Hello").status_code == 200
        lost.process.send_signal(signal.SIGINT)
        lost.process.wait(10)
    assert server.chat("Hello again").status_code == 503
    assert "SIGABRT: a worker was lost" in server.log
    assert server.chat("Anyone?").json()["error"]["code"] == "model_unavailable"
    assert server.health()["status"] == "failing"
    with worker(tmp_path / "again", lost.address.rpartition(":")[2]):
        wait_until(lambda: server.health()["status"] == "ok")
        assert server.chat("Hello at last").status_code == 200
        assert server.stop() == 0


@pytest.mark.slow
def test_a_model_that_a_frozen_worker_holds_up_is_replaced(workers, start_server, tiny_model):
    server = start_server(tiny_model, "--rpc", workers[0].address, "--step-timeout", 4)
    workers[0].process.send_signal(signal.SIGSTOP)
    try:
        assert server.chat("Hello").json()["error"]["code"] == "model_crashed"
    finally:
        workers[0].process.send_signal(signal.SIGCONT)
    assert "A worker may be frozen" in server.log
    wait_until(lambda: server.chat("Hello").status_code == 200)


def test_an_embedding_model_stays_here_while_the_chat_model_uses_a_worker(
    workers, start_server, tiny_model, embedding_model
):
    server = start_server(tiny_model, "--rpc", workers[0].address, "--embedding-model", embedding_model)
    assert server.chat("Hello").status_code == 200
    assert len(server.openai.embeddings.create(model="any", input="Hello").data[0].embedding) == 384


def test_an_unreachable_worker_stops_the_start(tmp_path, tiny_model):
    place = ["--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path]
    result = run_cli(*place, "--model", tiny_model, "--rpc", f"127.0.0.1:{free_port()}")
    assert result.returncode == 1
    assert "--rpc: cannot reach 127.0.0.1" in result.stderr


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is not a worker"),
        (b"", "is not a worker"),
        (struct.pack("<Q4B24x", 28, 1, 0, 0, 0), "version mismatch"),
    ],
    ids=["web server", "hangs up", "old worker"],
)
def test_a_peer_that_is_no_usable_worker_is_named(reply, message):
    def answer():
        with contextlib.suppress(OSError):
            for _ in range(2):
                with peer.accept()[0] as connection:
                    connection.recv(33, socket.MSG_WAITALL)
                    connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as peer:
        peer.settimeout(5)
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(HearthError, match=message):
            rpc.worker_devices([f"127.0.0.1:{peer.getsockname()[1]}"])


def test_a_worker_listed_twice_is_an_error_and_not_a_hang(workers, monkeypatch):
    monkeypatch.setattr(rpc, "_PATIENCE_SECONDS", 0.5)
    address = workers[0].address
    with pytest.raises(HearthError, match="listed twice"):
        rpc.worker_devices([address, address.replace("127.0.0.1", "localhost")])


def test_a_build_without_rpc_is_named(monkeypatch):
    monkeypatch.setattr(llama_cpp, "llama_supports_rpc", lambda: False)
    with pytest.raises(HearthError, match="-DGGML_RPC=ON"):
        rpc.worker_devices([f"127.0.0.1:{free_port()}"])
