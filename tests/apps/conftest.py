"""The real apps against a real hearthd. They take 2 GB to install, so only `make test-apps` runs them."""

import os

import pytest

from hearthd.machine import cache_home
from hearthd.models.find import find_model
from tests.harness import Server

collect_ignore_glob = [] if os.environ.get("TEST_APPS") else ["*.py"]


@pytest.fixture(scope="session")
def hearthd(tmp_path_factory, real_model, embedding_model, speech_models):
    """Two chat models, `words` and `eyes`, and MiniLM, with the flag that docs/clients.md asks for."""
    folder = tmp_path_factory.mktemp("hearthd")
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    vision = find_model(name, cache_dir=cache_home(), state_dir=folder, progress=lambda *_: None).path
    # Home Assistant sends no temperature and no limit, and models this small need both.
    (folder / "hearthd.toml").write_text(f"""
        [models.words]
        source = "{real_model}"
        temperature = 0
        answer_tokens = 64
        [models.eyes]
        source = "{vision}"
        temperature = 0
        answer_tokens = 32
        picture_tokens = 64
        {speech_models}
    """)
    flags = ["--config", folder / "hearthd.toml", "--embedding-model", embedding_model, "--overflow", "trim"]
    running = Server(folder, None, *flags, "--ctx", 8192)
    yield running
    assert running.stop() == 0
