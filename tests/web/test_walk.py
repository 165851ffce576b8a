"""The random walk. For more: WALK_SEEDS=1,2,3 WALK_STEPS=500 WALK_BROWSER=firefox pytest THIS_FILE."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from bench.page import FLAGS
from tests.web.walk import Walk


@pytest.fixture(scope="module")
def walker(chromium):
    with sync_playwright() as playwright:
        if os.environ.get("WALK_BROWSER") == "firefox":
            program = shutil.which("firefox-esr") or shutil.which("firefox")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program)
        else:
            yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.mark.parametrize("seed", os.environ.get("WALK_SEEDS", "1").split(","))
def test_nothing_leaks_sticks_or_is_lost(scripted, walker, seed):
    with walker.new_context() as context:
        Walk(scripted, context, int(seed)).run(int(os.environ.get("WALK_STEPS", "60")))
