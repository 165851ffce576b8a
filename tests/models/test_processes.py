"""How long each model's process stays."""

import math
from pathlib import Path

import pytest

from hearthd.models.catalog import Entry
from hearthd.models.options import read_options
from hearthd.models.processes import processes
from hearthd.protocol.messages import ModelFile
from settings import Settings


@pytest.mark.parametrize(
    ("kind", "settings", "options", "seconds"),
    [
        ("chat", {}, {}, math.inf),
        ("chat", {"idle_unload": "5m"}, {}, 300),
        ("embedding", {}, {}, 600),
        ("transcription", {}, {}, 600),
        ("embedding", {"idle_unload": "1h"}, {}, 3600),
        ("embedding", {"idle_unload": "never"}, {}, math.inf),
        ("embedding", {}, {"idle_unload": "never"}, math.inf),
        ("embedding", {}, {"pinned": True}, math.inf),
    ],
)
def test_only_small_models_unload_unasked(kind, settings, options, seconds):
    entry = Entry(ModelFile("model", Path("model.gguf"), 1, "", kind), "", read_options(options, "{}"))
    assert processes([entry], Settings(**settings), None)["model"].idle_seconds == seconds
