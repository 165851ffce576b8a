import pickle
import sys

import pytest

from tests.fake_model import HELLO
from tests.harness import SCRIPTED_APP, Server

THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="session")
def dialect_server(tmp_path_factory, tiny_model, embedding_model):
    folder = tmp_path_factory.mktemp("dialects")
    template = folder / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    flags = ["--chat-template-file", template, "--embedding-model", embedding_model, "--ctx", 2048]
    running = Server(folder, tiny_model, *flags, command=SCRIPTED_APP)
    yield running
    assert running.stop() == 0


@pytest.fixture
def scripted(dialect_server):
    """A scripted model that can think and has a token for each byte, beside a real embedding model."""
    dialect_server.say("Hello.")
    yield dialect_server
    dialect_server.wait_idle()


@pytest.fixture(scope="session")
def other_key(dialect_server):
    return dialect_server.add_key("other")


class FakeServer(Server):
    def play(self, *script):
        self.script.with_name("script.pickle").write_bytes(pickle.dumps(script))

    def last_request(self):
        return pickle.loads(self.script.with_name("request.pickle").read_bytes())


@pytest.fixture(scope="session")
def fake_server(tmp_path_factory, tiny_model):
    command = (sys.executable, "-m", "tests.fake_model")
    running = FakeServer(tmp_path_factory.mktemp("fake"), tiny_model, command=command)
    yield running
    assert running.stop() == 0


@pytest.fixture
def faked(fake_server):
    """Real HTTP and no model, for what the dialects do by themselves."""
    fake_server.play(*HELLO)
    return fake_server
