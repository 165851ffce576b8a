import pytest

from hearthd.store.database import Database
from hearthd.store.libraries import LibraryStore
from tests.harness import SCRIPTED_APP, Server

QUICK = {"SCRIPT_LIMITS": '{"SCAN_SECONDS": 0.1}'}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, tiny_model):
    """A scripted server with no embedder. A token is a byte there."""
    running = Server(
        tmp_path_factory.mktemp("home"), tiny_model, "--ctx", 4096, command=SCRIPTED_APP, env=QUICK
    )
    running.say("Yes.")
    yield running
    assert running.stop() == 0
    assert "Traceback" not in running.log


@pytest.fixture
def home(shared_server):
    """Libraries go after each test. Listed as often as QUICK asks, a dozen would keep a core busy."""
    yield shared_server
    store = LibraryStore(Database(shared_server.state_dir))
    for library in store.every():
        store.remove(library)
