import pytest

from tests.harness import SCRIPTED_APP, Server


@pytest.fixture(scope="session")
def home(tmp_path_factory, tiny_model):
    """A scripted server. Each test makes people of its own there."""
    running = Server(tmp_path_factory.mktemp("home"), tiny_model, "--ctx", 2048, command=SCRIPTED_APP)
    running.say("Yes.")
    yield running
    assert running.stop() == 0
    assert "Traceback" not in running.log
