"""The `model` commands, and the routes that add and remove models."""

import hashlib
import json
import shutil
import subprocess
import sys

import ollama
import pytest

from hearthd.models import catalog
from hearthd.store.database import Database
from tests.dialects.kit import llama
from tests.harness import ROOT, run_cli, user, wait_until
from tests.hosting.thin import write_adapter
from tests.models.checkpoints import write_checkpoint
from tests.models.stand_in_hub import COMMIT
from tests.pictures.kit import write_projector
from tests.tiny_models import write_tiny


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Removing must not reach the models that other tests share. Without kernels nothing is compiled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)


@pytest.fixture
def model(tmp_path, own_cache):
    """model(*words): runs that command on the state of the server named home, and returns what it printed."""

    def run(*words, fails=False):
        result = run_cli("model", *words, "--state-dir", tmp_path / "home/state")
        assert result.returncode == fails, result.stderr
        return result.stdout + result.stderr

    run.rows = lambda: {row["name"]: row for row in json.loads(run("list", "--json"))}
    return run


@pytest.fixture
def start(start_server, own_cache):
    return lambda source, *flags: start_server(source, "--no-kernels", *flags, name="home")


def test_commands_act_on_a_running_server_and_outlast_it(model, start, tiny_model, embedding_model, tmp_path):
    server = start(tiny_model)
    second = write_tiny("hybrid", tmp_path / "second.gguf")
    assert "Added second (chat" in model("add", second, "--pin")
    assert "(embedding" in model("add", embedding_model, "--name", "search")
    wait_until(lambda: model.rows()["second"]["state"] == "ready")
    assert len(server.openai.embeddings.create(model="search", input="hi").data[0].embedding) == 384
    model("default", "SECOND")
    assert server.chat("remember " * 50).json()["model"] == "second"
    model("set", "second", "--system-prompt", "x" * 100, "--unset", "pinned", "--idle-unload", 0.2)
    assert server.chat("hi").json()["usage"]["prompt_tokens"] > 100
    wait_until(lambda: model.rows()["second"]["state"] == "stopped")
    assert "named by the setting --model" in model("remove", "tiny", fails=True)
    server.stop()

    rows = model.rows()
    assert [(row["kind"], row["default"], bool(row["last_used"])) for row in rows.values()] == [
        ("chat", True, True),
        ("embedding", True, True),
    ]
    assert rows["second"]["size"] == second.stat().st_size
    server = start(None)
    assert server.chat("hi").json()["model"] == "second"
    model("add", tiny_model)
    model("set", "second", "--unset", "system_prompt")
    assert "No file was deleted" in model("remove", "second")
    assert (server.chat("hi", model="second").json()["model"], second.exists()) == ("tiny", True)
    wait_until(
        lambda: len(server.model_processes()) == len(list(server.state_dir.glob("prompt-cache/*"))) == 1
    )


@pytest.mark.slow
def test_mistakes_are_named_and_change_nothing(model, tiny_model, tmp_path):
    model("add", tiny_model)
    before = catalog.read(Database(tmp_path / "home/state"))
    (tmp_path / "page.gguf").write_text("<html>")
    for words, cause in [
        (("add", tmp_path / "page.gguf"), "a web page"),
        (("add", write_tiny("hybrid", tmp_path / "h.gguf"), "--name", "Tiny"), "already a model named"),
        (("add", tiny_model, "--name", "a\nb"), "cannot name a model"),
        (("set", "tinny", "--ctx", 512), "Did you mean tiny?"),
        (("set", "tiny", "--temperature", -1), "--temperature: Input should be greater"),
        (("set", "tiny", "--ctx", 1 << 24, "--model-memory", "100M"), "does not fit in memory"),
        (("set", "tiny", "--lora", tiny_model), "not a LoRA adapter"),
        (("set", "tiny", "--lora", write_adapter(tmp_path / "a.gguf", "qwen3")), "adapter for qwen3"),
        (("import",), "set OLLAMA_MODELS"),
    ]:
        assert cause in model(*words, fails=True)
    assert catalog.read(Database(tmp_path / "home/state")) == before


@pytest.mark.slow
def test_removing_frees_what_hearthd_fetched_and_nothing_else(model, hub, tmp_path):
    def weights():
        return {path.name for path in tmp_path.glob("hf/hub/*/snapshots/*/*") if path.exists()}

    hub.add_folder("o/plain", write_checkpoint(tmp_path / "source"))
    hub.repos["o/theirs"] = {"theirs.gguf": hub.repos["o/m-GGUF"]["m-Q4_K_M.gguf"]}
    fetch = f"import huggingface_hub as h; h.hf_hub_download('o/theirs', 'theirs.gguf', revision='{COMMIT}')"
    subprocess.run([sys.executable, "-c", fetch], check=True, capture_output=True)
    assert "100%" in model("add", "o/m-GGUF")
    model("add", "m", "--name", "twin")
    model("add", "o/theirs")
    model("add", "o/plain")
    assert "No file" in model("remove", "m")
    assert "freed" in model("remove", "twin")
    assert "freed" in model("remove", "plain")
    assert "No file" in model("remove", "theirs")
    assert (weights(), list(tmp_path.glob("cache/**/*.gguf"))) == ({"theirs.gguf"}, [])
    assert len(list(tmp_path.glob("hf/hub/*/blobs/*"))) == 1


@pytest.mark.slow
def test_a_projector_that_does_not_match_is_found_when_the_model_is_added(model, start, tiny_model, tmp_path):
    wrong = write_projector("gemma3", tmp_path / "mmproj-m.gguf", text_width=96)
    right = write_projector("gemma3", tmp_path / "mmproj-other.gguf")
    path = write_tiny("sliding", tmp_path / "m.gguf")
    assert "cannot be used with this model" in model("add", path, "--projector", wrong, fails=True)
    assert not model.rows()
    said = model("add", path)  # It lies beside the model, which is still good for text.
    assert "m cannot see" in said and "96" in said and "Added m" in said
    model("add", path, "--name", "eyes", "--projector", right)
    assert "cannot be used with this model" in model("set", "eyes", "--projector", wrong, fails=True)
    client = llama(start(tiny_model))
    assert ["vision" in client.show(name).capabilities for name in ("m", "eyes")] == [False, True]


@pytest.mark.slow
def test_a_projector_that_another_model_names_outlasts_its_own(model, hub, tiny_model, tmp_path):
    hub.repos["o/m-GGUF"]["mmproj-m-F16.gguf"] = write_projector("gemma3", tmp_path / "p.gguf").read_bytes()
    model("add", "o/m-GGUF")
    [projector] = tmp_path.glob("hf/hub/*/snapshots/*/mmproj-*")
    model("add", own := shutil.copy(tiny_model, tmp_path / "own.gguf"), "--projector", projector)
    assert "freed" in model("remove", "m")
    assert projector.exists()
    own.unlink()
    assert "file is missing" in model("default", "own", fails=True)


@pytest.mark.slow
def test_a_projector_outlasts_its_model_while_another_in_its_folder_uses_it(model, hub, tiny_model, tmp_path):
    hub.repos["o/m-GGUF"]["mmproj-m-F16.gguf"] = write_projector("gemma3", tmp_path / "p.gguf").read_bytes()
    model("add", "o/m-GGUF")
    [projector] = tmp_path.glob("hf/hub/*/snapshots/*/mmproj-*")
    other = write_tiny("sliding", projector.with_name("m-Q8_0.gguf"))
    model("add", other, "--name", "other")
    assert "freed" in model("remove", "m")
    assert projector.exists()


@pytest.mark.slow
def test_removing_spares_the_running_servers_draft_model_under_another_source(model, start, hub, tiny_model):
    start(tiny_model, "--draft-model", "o/m-GGUF")
    model("add", "hf.co/o/m-GGUF:Q4_K_M", "--name", "small")
    assert "No file was deleted" in model("remove", "small")


@pytest.mark.slow
def test_a_model_takes_the_conversion_that_replaced_its_own(model, tmp_path):
    folder = write_checkpoint(tmp_path / "source")
    model("add", folder, "--name", "first")
    before = model.rows()["first"]["path"]
    (folder / "config.json").write_text((folder / "config.json").read_text() + "\n")
    model("add", f"{folder}:Q8_0", "--name", "second")
    rows = model.rows()
    assert before != rows["first"]["path"] == rows["second"]["path"]


def add_to_ollama(folder, name, **layers):
    listed = []
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (folder / f"blobs/sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (manifest := folder / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


@pytest.mark.slow
def test_ollamas_and_lm_studios_models_are_used_in_place(model, start, tiny_model, tmp_path):
    store, data = tmp_path / "home/.ollama/models", tiny_model.read_bytes()
    params = b'{"temperature": 0.5, "stop": ["END"], "num_predict": 7, "num_keep": 4, "num_ctx": -4}'
    add_to_ollama(store, "registry.ollama.ai/library/smol/135m", model=data, system=b"s" * 99, params=params)
    add_to_ollama(store, "hf.co/Owner/Name-GGUF/latest", model=data)
    add_to_ollama(store, "registry.ollama.ai/library/far/cloud")
    gemma = write_tiny("sliding", tmp_path / "g.gguf").read_bytes().replace(b"blk.0.ffn_up", b"v.blk.ffn_up")
    add_to_ollama(store, "registry.ollama.ai/library/gemma3/4b", model=gemma)
    (studio := tmp_path / "home/.lmstudio/models/maker/Model-GGUF").mkdir(parents=True)
    for name in ("Model-Q4_K_M.gguf", "mmproj-Model-F16.gguf"):
        (studio / name).write_bytes(data)

    server = start("smol:135m")
    reply = server.chat("hi").json()
    assert (reply["model"], reply["usage"]["prompt_tokens"] > 99) == ("smol:135m", True)
    assert llama(server).chat("smol", user("hi")).eval_count == 7
    server.stop()
    said = model("import")
    assert "far:cloud has no GGUF" in said and "are not used: num_keep" in said
    assert "Left out gemma3:4b: llama.cpp could not load" in said and "ggml-org/gemma-3" in said
    rows = model.rows()
    assert list(rows) == ["hf.co/Owner/Name-GGUF", "smol:135m", "Model-Q4_K_M"]
    assert rows["smol:135m"]["options"] == {
        "temperature": 0.5,
        "stop": ["END"],
        "answer_tokens": 7,
        "system_prompt": "s" * 99,
    }
    assert all("No file" in model("remove", name) for name in rows)
    assert len(list(store.glob("blobs/*"))) == 4


def test_pull_and_delete_are_for_admins_and_take_only_hub_names(start, hub, tiny_model, tmp_path):
    server = start(tiny_model)
    guest, owner = (
        server.add_key(name, *flags)["authorization"][7:]
        for name, flags in [("guest", []), ("owner", ["--admin"])]
    )
    for client in (llama(server), llama(server, guest)):
        assert client.pull("tiny").status == "success"
        for refused in (client.pull, client.delete):
            with pytest.raises(ollama.ResponseError, match=r"--admin.*403"):
                refused("hf.co/o/m-GGUF")
    admin = llama(server, owner)
    for name in (
        str(tiny_model),
        "../tiny.gguf",
        "tests/harness.py/x",
        "example.org/o/m",
        "http://a.test/o/m",
        "llama3",
    ):
        with pytest.raises(ollama.ResponseError, match=r"huggingface.co only.*400"):
            admin.pull(name)
    assert not hub.requests

    steps = list(admin.pull("hf.co/o/m-GGUF:Q4_K_M", stream=True))
    assert steps[-1].status == "success"
    assert any(step.digest and step.completed == step.total == hub.bytes_sent for step in steps)
    assert (
        admin.chat("hf.co/o/m-GGUF:q4_k_m", user("hi"), options={"num_predict": 2}).model
        == "hf.co/o/m-GGUF:Q4_K_M"
    )
    with pytest.raises(ollama.ResponseError, match="refused o/absent"):
        list(admin.pull("o/absent", stream=True))
    assert admin.delete("hf.co/o/m-GGUF:Q4_K_M").status == "success"
    assert [each.model for each in admin.list().models] == ["tiny:latest"]
    assert not list(tmp_path.glob("hf/hub/*/blobs/*"))
    with pytest.raises(ollama.ResponseError, match="404"):
        admin.delete("hf.co/o/m-GGUF:Q4_K_M")


@pytest.mark.slow
def test_a_trusted_address_is_an_admin_only_if_the_owner_says_so(start_server, tiny_model):
    for flags, status in (([], 403), (["--trust-admin"], 404)):
        server = start_server(tiny_model, "--trust-network", "127.0.0.1", *flags)
        keyless = {"json": {"name": "absent"}, "headers": {"authorization": ""}}
        assert server.http.request("DELETE", "/api/delete", **keyless).status_code == status


@pytest.mark.parametrize("call", ["pwrite64", "fsync,fdatasync", "unlink,unlinkat"])
def test_kill_9_at_any_step_of_a_change_leaves_the_catalog_whole(model, tiny_model, tmp_path, call):
    state = tmp_path / "home/state"
    with catalog.changing(Database(state).prepare()) as saved:
        saved.options["tiny"] = {"top_k": 1}
    change = "from hearthd.models.catalog_edit import *; "
    change += f"set_options(Path('{state}'), 'tiny', dict(top_k=2), ())"
    trace = [
        "strace",
        "-o",
        "/dev/null",
        "-e",
        f"inject={call}:signal=KILL",
        sys.executable,
        "-B",
        "-c",
        change,
    ]
    assert subprocess.run(trace, cwd=ROOT).returncode == -9
    with catalog.changing(Database(state).prepare()) as saved:
        assert saved.options == {"tiny": {"top_k": 1}}
    assert sorted(path.name for path in state.iterdir()) == ["hearthd.db", "reserve"]


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 2}', "newer hearthd"), ('{"version": 1, "mod', "is damaged")]
)
def test_a_shelf_that_cannot_be_read_is_left_alone(model, tiny_model, tmp_path, text, cause):
    (tmp_path / "home/state").mkdir(parents=True)
    (tmp_path / "home/state/shelf.json").write_text(text)
    assert cause in model("add", tiny_model, fails=True)
    assert (tmp_path / "home/state/shelf.json").read_text() == text


def test_copied_models_outlast_ollama_and_lm_studio(model, start, tiny_model, tmp_path):
    home, data = tmp_path / "home", tiny_model.read_bytes()
    add_to_ollama(home / ".ollama/models", "registry.ollama.ai/library/smol/135m", model=data, template=b"x")
    for number, folder in enumerate((".cache/lm-studio", "moved")):
        (studio := home / folder / "models/maker/Model-GGUF").mkdir(parents=True)
        (studio / f"studio{number}.gguf").write_bytes(data)
    (home / ".lmstudio-home-pointer").write_text(f"{home}/moved\n")
    assert "not used: TEMPLATE" in model("import", "--copy")
    assert model("import").count("Already there") == 3
    for folder in (".ollama", ".cache", "moved"):
        shutil.rmtree(home / folder)
    server = start(None)
    for name in ("smol:135m", "studio0", "studio1"):
        assert server.chat("hi", model=name).json()["model"] == name
    assert "freed" in model("remove", "studio1")


def test_ollama_creates_copies_and_removes_names(start, hub, model, tiny_model):
    model("add", "o/m-GGUF")
    server = start(tiny_model, "--model-memory", "1G")
    owner = llama(server, server.add_key("owner", "--admin")["authorization"][7:])
    with pytest.raises(ollama.ResponseError, match="admin"):
        llama(server).copy("m", "mine")
    owner.create("pirate", from_="m", system="Arr. " * 20, parameters={"temperature": 0.25, "num_predict": 3})
    owner.copy("pirate", "parrot")
    assert (
        'SYSTEM """Arr.' in (text := owner.show("parrot").modelfile) and "PARAMETER temperature 0.25" in text
    )
    reply = owner.chat("parrot", user("hi"))
    assert (reply.model, reply.eval_count, reply.prompt_eval_count > 100) == ("parrot:latest", 3, True)
    with pytest.raises(ollama.ResponseError, match="cannot take template"):
        owner.create("other", from_="m", template="{{ .Prompt }}")
    with pytest.raises(ollama.ResponseError, match="does not fit"):
        owner.create("other", from_="m", parameters={"num_ctx": 16_000_000})
    owner.create("pirate", from_="m")
    assert "Arr." not in owner.show("pirate").modelfile
    with pytest.raises(ollama.ResponseError, match="not found"):
        owner.delete("hf.co/o/m-GGUF")
    for name in ("pirate", "parrot", "hf.co/o/m-GGUF"):
        assert owner.pull(name).status == owner.delete(name).status == "success"
    assert [each.model for each in owner.list().models] == ["tiny:latest"]
