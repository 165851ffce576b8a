"""The real hub client against a stand-in hub."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from hearthd import machine
from hearthd.errors import HearthError
from hearthd.models import catalog
from hearthd.models.fetch import downloads
from hearthd.models.find import DEFAULT, FALLBACK, source_of_default, store_in
from hearthd.models.recommended import EARLIER_DEFAULT_REPO
from tests.harness import wait_until
from tests.household.kit import Device
from tests.models.checkpoints import edit_json, write_checkpoint
from tests.models.stand_in_hub import Hub
from tests.tiny_models import write_tiny

START = """
import sys
from pathlib import Path
from hearthd.models.find import find_model
home = Path(sys.argv[2])
find_model(sys.argv[1], cache_dir=home / "cache", state_dir=home / "state", progress=lambda *_: None)
print(*sys.modules)
"""


def start(spec, home, before=""):
    """find_model in a process of its own."""
    command = [sys.executable, "-c", before + START, str(spec), str(home)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


def leftovers(home):
    return [path for pattern in ("*.incomplete", "*.partial", "*.resume") for path in home.rglob(pattern)]


def test_only_the_chosen_shards_are_fetched_and_the_next_start_is_offline(hub, find, tmp_path, capfd):
    write_tiny("attention", tmp_path / "m-Q8_0.gguf", tensors_per_shard=8)
    shards = {f"Q8_0/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("m-Q8_0-*"))}
    hub.repos["o/m-GGUF"] |= shards | {"mmproj-Q8_0.gguf": b"no"}
    stages = []
    model = find("o/m-GGUF:q8_0", stages.append)
    assert hub.downloads == list(shards)
    assert (model.name, model.size) == ("m", sum(map(len, shards.values())))
    assert model.path.is_relative_to(tmp_path / "hf/hub/models--o--m-GGUF")
    fractions = [each.fraction for each in stages if each.stage == "Downloading o/m-GGUF"]
    assert fractions == sorted(fractions) and fractions[-1] == 1 and len(set(fractions)) == 4
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    modules = start("o/m-GGUF:q8_0", tmp_path).communicate()[0].split()
    assert "hearthd.models.find" in modules
    assert not {"huggingface_hub", "gguf", "numpy"} & set(modules)
    assert not hub.requests


def test_a_pasted_address_and_a_damaged_cache(hub, find):
    address = "https://huggingface.co/o/m-GGUF/blob/main/m-Q4_K_M.gguf"
    model = find(address)
    os.truncate(model.path, 9000)
    assert find(address).size == model.size
    assert hub.downloads == ["m-Q4_K_M.gguf"] * 2


def test_safetensors_are_converted_and_the_hubs_cache_serves_in_an_outage(hub, find, tmp_path, caplog):
    hub.add_folder("o/plain", write_checkpoint(tmp_path / "source", shards=2))
    hub.repos["o/plain"] |= {"pytorch_model.bin": b"no", "consolidated.safetensors": b"no"}
    model = find("o/plain")
    assert model.path.parent == tmp_path / "cache/models"
    assert sorted(hub.downloads) == sorted(path.name for path in (tmp_path / "source").iterdir())
    hub.failure = (503, "")
    assert find("o/plain:F16").size > model.size
    assert "copy in the cache" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma3"}, "gemma3 architecture"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": ["Qwen2ForProcessRewardModel"]}, "Qwen2ForProcessRewardModel"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_config_alone(changes, cause, hub, find, tmp_path):
    hub.add_folder("o/other", write_checkpoint(tmp_path / "source", **changes))
    with pytest.raises(HearthError, match=f"{cause}.*Use a GGUF"):
        find("o/other")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("checkpoint", "config", "cause"),
    [
        ({"shards": 2}, {"num_hidden_layers": 1}, "the tensor model.layers.1"),
        ({"tie_word_embeddings": True}, {"tie_word_embeddings": False}, "lacks lm_head"),
        ({"dtype": "F64"}, {}, "stored as F64"),
        ({}, {"vision_config": {"hidden_act": "relu"}}, "vision encoder with relu"),
    ],
)
def test_unsupported_tensors_are_refused_before_they_are_fetched(
    checkpoint, config, cause, hub, find, tmp_path
):
    folder = write_checkpoint(tmp_path / "source", **checkpoint)
    edit_json(folder / "config.json", **config)
    hub.add_folder("o/other", folder)
    with pytest.raises(HearthError, match=f"{cause}.*Use a GGUF"):
        find("o/other")
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("spec", "failure", "cause"),
    [
        ("o/absent", None, "refused o/absent .*spelling"),
        ("o/m-GGUF", (403, "GatedRepo"), "gated.*HF_TOKEN"),
        ("o/m-GGUF", (429, ""), r"Cannot reach the hub for o/m-GGUF \(HTTP 429"),
    ],
)
def test_failures_name_their_cause(spec, failure, cause, hub, find):
    hub.failure = failure
    with pytest.raises(HearthError, match=cause):
        find(spec)


def test_a_repository_that_lacks_a_shard_or_outgrows_the_disk_is_not_fetched(hub, find):
    hub.repos["o/half"] = {"m-00001-of-00002.gguf": b"GGUF"}
    with pytest.raises(HearthError, match="lacks m-00002-of-00002"):
        find("o/half")
    hub.claimed_size = 10**18
    with pytest.raises(HearthError, match="Free some space"):
        find("o/m-GGUF")
    assert not hub.downloads


@pytest.mark.parametrize("cause", ["refused", "Memory is short"])
def test_the_fallback_is_explained_and_remembered(cause, hub, find, tmp_path, monkeypatch, caplog):
    hub.claimed_sizes = {"m-Q4_K_M.gguf": 2_841_000_000} if cause != "refused" else {}
    hub.repos[FALLBACK] = {"small.gguf": hub.repos[FALLBACK]["m-Q4_K_M.gguf"]}
    with monkeypatch.context() as patch:
        patch.setattr(machine, "available_memory", lambda: 1 << (40 if cause == "refused" else 30))
        if cause == "refused":
            patch.delitem(hub.repos, DEFAULT)
        model = find(None)
    assert model.name == "SmolLM2-360M-Instruct"
    assert cause in caplog.text and len(hub.downloads) == 1
    assert json.loads((tmp_path / "state/default-model.json").read_text())["version"] == 1
    hub.requests.clear()
    assert find(None) == model
    assert not hub.requests


@pytest.mark.parametrize(
    ("free", "mmap", "chosen"),
    [
        (4.0e9, True, "gemma-4-E2B-it-qat"),
        (3.0e9, True, "SmolLM2-360M-Instruct"),  # It would fit without its projector.
        (4.0e9, False, "SmolLM2-360M-Instruct"),  # Its per-layer embeddings cannot stay on disk.
    ],
)
def test_the_default_is_fetched_only_if_it_fits_with_its_projector(
    free, mmap, chosen, hub, find, monkeypatch
):
    data = hub.repos[DEFAULT]["m-Q4_K_M.gguf"]
    hub.claimed_sizes = {"g-Q4_0.gguf": 2_841_000_000, "mmproj-g-Q8_0.gguf": 557_000_000}
    hub.repos[DEFAULT] = dict.fromkeys(hub.claimed_sizes, data)
    monkeypatch.setattr(machine, "available_memory", lambda: int(free))
    assert find(None, mmap=mmap).name == chosen and len(hub.downloads) == 1


def test_an_install_that_has_the_earlier_default_keeps_it(hub, find, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1 << 40)
    hub.repos[EARLIER_DEFAULT_REPO] = hub.repos[DEFAULT]
    earlier = find(EARLIER_DEFAULT_REPO)
    hub.requests.clear()
    assert find(None) == earlier
    assert source_of_default(earlier) == EARLIER_DEFAULT_REPO
    assert not hub.requests


def test_an_outage_is_not_remembered(hub, find, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1 << 40)
    fallback = find(FALLBACK)
    gone = Hub()
    gone.server_close()
    with monkeypatch.context() as patch:
        patch.setenv("HF_ENDPOINT", gone.url)
        assert find(None) == fallback
    assert not (tmp_path / "state/default-model.json").exists()
    assert find(None).name == "gemma-4-E2B-it-qat"


def test_a_stalled_download_can_be_abandoned(hub, find, tmp_path):
    def progress(*_):
        if hub.stalled.is_set() and leftovers(tmp_path):
            raise InterruptedError

    others = psutil.Process().children()
    hub.stalling.set()
    with pytest.raises(InterruptedError):
        find("o/m-GGUF", progress)
    assert psutil.Process().children() == others


def test_a_download_that_is_stopped_while_it_converts_is_counted_and_can_be_discarded(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    folder = write_checkpoint(tmp_path / "model")
    hub.repos["o/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    store = store_in(machine.cache_home())

    def stop_at_converting(loading):
        if loading.stage.startswith("Converting"):
            raise HearthError("Stopped.")

    with pytest.raises(HearthError, match="Stopped"):
        catalog.locate("o/m", tmp_path / "state", stop_at_converting)
    assert downloads.unfinished_bytes(store, served=()) >= len(hub.repos["o/m"]["model.safetensors"])
    downloads.discard_unfinished(store, served=())
    assert not downloads.unfinished_bytes(store, served=()) and not list(tmp_path.glob("hf/hub/*/blobs/*"))
    catalog.locate("o/m", tmp_path / "state", lambda _: None)
    assert not downloads.unfinished_bytes(store, served=())


def test_discarding_spares_a_model_that_is_being_prepared(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    folder = write_checkpoint(tmp_path / "model")
    hub.repos["o/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    store = store_in(machine.cache_home())
    store.mkdir(parents=True)
    with ThreadPoolExecutor() as pool, (store / "import.lock").open("w") as another_conversion:
        fcntl.flock(another_conversion, fcntl.LOCK_EX)
        preparing = pool.submit(catalog.locate, "o/m", tmp_path / "state", lambda _: None)
        wait_until(lambda: any(file.suffix == ".safetensors" for file in downloads.listed(store, "o/m")))
        files = downloads.listed(store, "o/m")
        downloads.discard_unfinished(store, served=())
        assert all(file.exists() for file in files)
    model, _ = preparing.result()
    assert model.path.exists()


def test_a_served_model_is_no_unfinished_download(hub, start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    owner = Device(start_server(None), "--admin")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    [file] = (tmp_path / "hf").rglob("*.gguf")
    store = store_in(machine.cache_home())
    assert not downloads.unfinished_bytes(store, served=())
    downloads.record(store, "o/stopped-at-its-projector", file)
    assert owner.get("/admin/models")["unfinished"] == 0
    owner.call("DELETE", "/admin/downloads").raise_for_status()
    assert file.exists()


@pytest.mark.parametrize("whole_service", [False, True])
@pytest.mark.slow
def test_a_download_resumes_after_kill_9(whole_service, hub, find, tmp_path):
    data = hub.repos["o/m-GGUF"]["m-Q4_K_M.gguf"] = hub.repos["o/m-GGUF"]["m-Q4_K_M.gguf"] + bytes(24 << 20)
    hub.stalling.set()
    with start("o/m-GGUF", tmp_path) as server:
        try:
            assert hub.stalled.wait(60)
            wait_until(lambda: leftovers(tmp_path)[0].stat().st_size >= 10 << 20)
            (child,) = psutil.Process(server.pid).children()
            if whole_service:
                child.kill()
        finally:
            server.kill()
        server.communicate(timeout=20)  # The child shares the pipe, so this waits for it too.
    hub.stalling.clear()
    hub.bytes_sent = 0
    assert find("o/m-GGUF").path.read_bytes() == data
    assert (hub.bytes_sent, leftovers(tmp_path)) == (len(data) - (10 << 20), [])


def test_a_partial_download_that_was_damaged_is_not_served(hub, find, tmp_path):
    data = hub.repos["o/m-GGUF"]["m-Q4_K_M.gguf"]
    partial = tmp_path / f"hf/hub/models--o--m-GGUF/blobs/{hashlib.sha256(data).hexdigest()}.resume"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(data[:50_000] + bytes(1000))
    with pytest.raises(HearthError, match="was damaged"):
        find("o/m-GGUF")
    assert find("o/m-GGUF").path.read_bytes() == data


@pytest.mark.parametrize("during", ["download", "import"])
def test_a_disk_that_fills_up(during, hub, find, tmp_path):
    spec = "o/m-GGUF" if during == "download" else write_checkpoint(tmp_path / "source")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    assert "Check the free space" in start(spec, tmp_path, limit).communicate()[1]
    assert not leftovers(tmp_path)
    assert find(spec).size > 100_000


@pytest.mark.slow
def test_a_listing_that_is_never_answered_is_an_outage(hub, tmp_path):
    hub.silent = "/tree/"
    script = """
import pathlib
from hearthd.models.fetch import hub
hub._REPLY_SECONDS = 0.3
hub.fetch(hub.Remote("o/m-GGUF"), pathlib.Path("unused"), print, embedding=False, most_bytes=None)
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert "Cannot reach the hub" in result.stderr


def test_a_converted_model_is_found_offline_after_its_home_has_moved(hub, tmp_path):
    hub.add_folder("o/safe", write_checkpoint(tmp_path / "checkpoint"))
    assert start("o/safe", tmp_path / "old").wait() == 0
    (tmp_path / "old").rename(tmp_path / "new")
    shutil.rmtree(tmp_path / "hf")
    hub.requests.clear()
    assert start("o/safe", tmp_path / "new").wait() == 0 and not hub.requests
