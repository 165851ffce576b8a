import itertools
import os
import threading

import pytest

from hearthd.machine import cache_home
from hearthd.models.find import DEFAULT, FALLBACK, find_model
from tests.documents.search_engine import search_engine
from tests.harness import SCRIPTED_APP, Server
from tests.models.stand_in_hub import Hub
from tests.speech.kit import WHISPER, fetched, write_steady_voice
from tests.tiny_models import write_tiny

# Hundreds of processes start, and each would compile all of hearthd again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# With more workers than cores, llama.cpp's threads would spend minutes spinning for one that is not running.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

ORIGIN = "https://chat.example.org"


def _fetch(name, folder, **kind):
    return find_model(name, cache_dir=cache_home(), state_dir=folder, progress=lambda *_: None, **kind).path


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    return _fetch("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def embedding_model(tmp_path_factory):
    return _fetch("sentence-transformers/all-MiniLM-L6-v2", tmp_path_factory.mktemp("state"), embedding=True)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights and one token per byte: thousands of tokens a second, and no sense."""
    return write_tiny("attention", tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def server(tmp_path_factory, real_model):
    """SmolLM2 135M, shared by all tests. Leave it idle and unchanged."""
    running = Server(tmp_path_factory.mktemp("server"), real_model, "--ctx", 2048, "--cors-origin", ORIGIN)
    yield running
    assert running.stop() == 0


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory, tiny_model):
    """Shared too, for tests that do not care what the model says."""
    running = Server(tmp_path_factory.mktemp("tiny_server"), tiny_model, "--cors-origin", ORIGIN)
    yield running
    assert running.stop() == 0


@pytest.fixture(scope="session")
def speech_models(tmp_path_factory):
    """As a part of a settings file."""
    voice = write_steady_voice(tmp_path_factory.mktemp("voice"))
    return f'[models.whisper]\nsource = "{fetched(WHISPER)}"\n[models.voice]\nsource = "{voice}"\n'


@pytest.fixture(scope="session")
def voices(tmp_path_factory, tiny_model, speech_models):
    """A scripted server that hears and speaks, on all its ports."""
    folder = tmp_path_factory.mktemp("voices")
    (folder / "hearthd.toml").write_text(speech_models)
    ports = ("--https-port", 0, "--wyoming-port", 0, "--trust-network", "127.0.0.1")
    flags = ("--config", folder / "hearthd.toml", "--ctx", 4096, *ports)
    running = Server(folder, tiny_model, *flags, command=SCRIPTED_APP)
    yield running
    assert running.stop() == 0
    assert "Traceback" not in running.log


@pytest.fixture
def start_server(tmp_path):
    """start_server(model, *flags): a server of the test's own. The same `name` reuses the state folder."""
    started = []
    numbers = itertools.count()

    def start(model, *flags, name=None, **options):
        started.append(Server(tmp_path / (name or f"server{next(numbers)}"), model, *flags, **options))
        return started[-1]

    yield start
    for running in started:
        running.stop()


@pytest.fixture
def start_scripted(start_server, tiny_model):
    """start_scripted(*flags): a server whose answers are set with `say`."""
    return lambda *flags, **options: start_server(tiny_model, *flags, command=SCRIPTED_APP, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in hub, which this test's servers and commands use too."""
    server = Hub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data = write_tiny("attention", tmp_path / "tiny.gguf").read_bytes()
    server.repos = {repo: {"m-Q4_K_M.gguf": data} for repo in ("o/m-GGUF", DEFAULT, FALLBACK)}
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def engine():
    with search_engine() as running:
        yield running
