import pytest

from tests.harness import SCRIPTED_APP, Server

QUICK = {"SCRIPT_LIMITS": '{"SCAN_SECONDS": 0.1}'}


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_model):
    """A scripted server with no embedder. A token is a byte there."""
    running = Server(
        tmp_path_factory.mktemp("home"), tiny_model, "--ctx", 4096, command=SCRIPTED_APP, env=QUICK
    )
    running.say("Yes.")
    yield running
    assert running.stop() == 0
    assert "Traceback" not in running.log
