"""Writes the files beside this one, by running release 1.1: `python -m tests.release_1_1.record CHECKOUT`.

CHECKOUT holds commit 6845eb0. The files are committed, and are never recorded from a later version.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from bench.page import FLAGS, find_chromium
from tests.harness import Server, clean_environment
from tests.household.kit import Device
from tests.release_1_1 import surface
from tests.tiny_models import write_tiny
from tests.web.tab import Tab

HERE = Path(__file__).parent
DUMP_STORAGE = "() => ({ localStorage: { ...localStorage }, sessionStorage: { ...sessionStorage } })"


def write(name, value):
    (HERE / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def record_page(server, keys):
    """Two people sign in on one browser. The second chats, exports, and leaves a draft."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS).new_page()
        tab = Tab(page, [])
        page.goto(f"{server.url}/#key={keys['tablet']}")
        tab.ready()
        page.goto("about:blank")
        page.goto(f"{server.url}/#key={keys['phone']}")
        page.wait_for_timeout(1000)
        if page.locator("dialog[open] .primary").count():
            page.locator("dialog[open] .primary").click()
            page.wait_for_timeout(1000)
        tab.ready().button("Settings").click()
        page.locator("dialog [name=system]").fill("Be brief.")
        page.locator("dialog [name=most]").fill("6")
        tab.button("Save").click()
        file = {"name": "eggs.txt", "mimeType": "text/plain", "buffer": b"Six"}
        page.locator("#attach-input").set_input_files(file)
        page.wait_for_timeout(500)
        tab.ask("Don’t forget the crêpes")
        tab.button("Regenerate").click()
        tab.button("Previous version").wait_for()
        tab.wait()
        tab.new_chat()
        tab.ask("今天的天气很好")
        tab.button("Settings").click()
        with page.expect_download() as download:
            tab.button("Export").click()
        shutil.copyfile(download.value.path(), HERE / "export.json")
        tab.button("Cancel").click()
        tab.new_chat()
        tab.box.fill("Half a thought")
        page.wait_for_timeout(1000)
        write("page.json", json.loads(json.dumps(page.evaluate(DUMP_STORAGE)).replace(server.url, "SERVER")))


def main(checkout, folder):
    command = (sys.executable, str(checkout / "app.py"))
    tiny = write_tiny("attention", folder / "tiny.gguf")

    def cli(*args, home="stored"):
        environment = clean_environment(HEARTHD_STATE_DIR=folder / home / "state")
        return subprocess.check_output([*command, *map(str, args)], env=environment, text=True)

    def add_key(name, *flags, **options):
        return json.loads(cli("key", "add", name, "--json", *flags, **options))["key"]

    keys = {
        "phone": add_key("phone", "--person", "Parent"),
        "tablet": add_key("tablet", "--person", "Child", "--requests-per-minute", 50),
        "lost": add_key("lost", "--person", "Parent"),
    }
    cli("model", "add", tiny)
    cli("model", "add", "tiny", "--name", "Tutor", "--system-prompt", "Be patient.", "--temperature", 0)
    cli("model", "default", "tiny")
    cli("person", "set", "Child", "--models", "Tutor", "--tokens-per-day", 90_000, "--storage", "5M")
    cli("key", "revoke", "lost")
    server = Server(folder / "stored", None, command=command, cwd=checkout, env={"HEARTHD_API_KEY": None})
    try:
        record_page(server, keys)
        body = {"prompt": "Remember the heron", "stream": False, "options": {"num_predict": 2}}
        reply = server.http.post("/api/generate", json=body, headers={"x-api-key": keys["tablet"]})
        state = {"secrets": keys, "context": reply.json()["context"]}
        state["holdings"] = surface.holdings(server, keys["phone"])
    finally:
        server.stop()
    state |= {words: json.loads(cli(*words.split(), "--json")) for words in surface.LISTS}
    write("state.json", json.loads(json.dumps(state).replace(str(folder), "/old")))
    cli("backup", folder / "backup.db")
    for file in (folder / "backup.db", folder / "stored/state/hearthd.db"):
        shutil.copyfile(file, HERE / file.name)
    shelf = (folder / "stored/state/shelf.json").read_text()
    (HERE / "shelf.json").write_text(shelf.replace(str(folder), "/old"))

    admin = Device.__new__(Device)  # Its own constructor would write the key in this version's format.
    admin.headers = {"authorization": f"Bearer {add_key('admin', '--admin', home='routes')}"}
    cli("model", "add", surface.RERANKER, home="routes")
    admin.server = server = Server(
        folder / "routes", tiny, *surface.MODEL_FLAGS, command=command, cwd=checkout
    )
    try:
        routes = server.http.get("/").json()["routes"]
        replies = surface.replies(server, routes, admin)
    finally:
        server.stop()
    helps = {words: cli(*words.split(), "--help") for words in surface.COMMANDS}
    flags = {
        words: sorted(set(re.findall(r"(?m)(?:^  |, )(--[\w-]+)", text))) for words, text in helps.items()
    }
    write("surface.json", {"routes": routes, "replies": replies, "flags": flags})

    config = {"config": str(HERE / "hearthd.toml")}
    code = f"import settings; print(settings.load({config}, {{}}).model_dump_json())"
    write("settings.json", json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=checkout)))


if __name__ == "__main__":
    os.environ["TZ"] = "UTC"
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
