"""Writes the files beside this one, by running release 1.2: `python -m tests.release_1_2.record CHECKOUT`.

CHECKOUT holds commit 92e7ef2. The files are committed, and are never recorded from a later version.
"""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from bench.page import FLAGS, find_chromium
from tests.harness import Server, clean_environment, wait_until
from tests.household.kit import Device
from tests.release_1_1.record import DUMP_STORAGE
from tests.release_1_2 import surface
from tests.tiny_models import write_tiny
from tests.web.tab import Tab

HERE = Path(__file__).parent


def write(name, value):
    (HERE / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def device_of(server, secret):
    device = Device.__new__(Device)  # Its own constructor would write the key in this version's format.
    device.server = server
    device.headers = {"authorization": f"Bearer {secret}"}
    return device


def fill(parent):
    """A private and a shared library, an assistant, and a pinned chat that drew on both."""
    parent.call("PATCH", "/me/preferences", {"length": 4, "language": "de"}).raise_for_status()
    ids = {}
    for name, text in (("Diary", "The safe's code is 4471."), ("Recipes", "Crêpes take six eggs.")):
        ids[name] = parent.call("POST", "/libraries", {"name": name, "shared": name == "Recipes"}).json()[
            "id"
        ]
        parent.call("POST", f"/libraries/{ids[name]}/files", params={"name": f"{name}.txt"}, content=text)
    wait_until(lambda: sum(each["passages"] for each in parent.get("/libraries")["libraries"]) == 2)
    cook = {"name": "Cook", "model": "tiny", "prompt": "Be exact.", "libraries": ["Recipes"]}
    parent.call("POST", "/admin/assistants", cook).raise_for_status()
    file = parent.attach("c", "list.txt", b"Flour").json()["id"]
    answer = parent.ask("c", "code eggs", model="Cook", libraries=[ids["Diary"]], files=[file])
    assert len(answer["search"]["sources"]) == 2
    parent.call("PATCH", "/chats/c", {"pinned": True}).raise_for_status()


def record_page(server, keys):
    """A parent exports and sets a PIN. Their child then signs in on that browser, and leaves a draft."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS).new_page()
        tab = Tab(page, [])
        page.goto(f"{server.url}/#key={keys['phone']}")
        tab.ready().button("Settings").click()
        with page.expect_download() as download:
            tab.button("Export").click()
        shutil.copyfile(download.value.path(), HERE / "export.json")
        tab.button("Set a PIN").click()
        for label in ("A PIN of", "The same again"):
            page.get_by_label(label).fill(surface.PIN)
        tab.in_dialog("Save").click()
        expect(tab.button("Change")).to_be_visible()
        tab.in_dialog("Cancel").click()
        page.goto(f"{server.url}/#key={keys['tablet']}")
        tab.in_dialog("Sign in").click()
        expect(page.locator("#person")).to_contain_text("Child")
        tab.ready().box.fill("Half a thought")
        tab.until(lambda: "Half a thought" in json.dumps(page.evaluate(DUMP_STORAGE)))
        write("page.json", json.loads(json.dumps(page.evaluate(DUMP_STORAGE)).replace(server.url, "SERVER")))


def keep(database, folder):
    """Copies it, with its models in /old."""
    shutil.copyfile(database, HERE / database.name)
    with closing(sqlite3.connect(HERE / database.name)) as db:
        db.execute("UPDATE catalog SET json = replace(json, ?, '/old')", (str(folder),))
        db.commit()
        db.execute("VACUUM")


def main(checkout, folder):
    command = (sys.executable, str(checkout / "app.py"))
    tiny = write_tiny("attention", folder / "tiny.gguf")

    def cli(*args, home="stored"):
        environment = clean_environment(HEARTHD_STATE_DIR=folder / home / "state")
        return subprocess.check_output([*command, *map(str, args)], env=environment, text=True)

    def add_key(name, *flags, **options):
        return json.loads(cli("key", "add", name, "--json", *flags, **options))["key"]

    keys = {"phone": add_key("phone", "--person", "Parent"), "tablet": add_key("tablet", "--person", "Child")}
    cli("model", "add", tiny)
    cli("person", "set", "Child", "--hours", "00:00-24:00", "--no-web-search")
    server = Server(folder / "stored", None, command=command, cwd=checkout, env={"HEARTHD_API_KEY": None})
    try:
        fill(device_of(server, keys["phone"]))
        record_page(server, keys)
        headers = surface.unlocked(server, keys["phone"])
        state = {"secrets": keys, "headers": headers, "holdings": surface.holdings(server, headers)}
    finally:
        server.stop()
    for cache in ("server.json", "model-info.json"):
        (server.state_dir / cache).unlink(missing_ok=True)
    shutil.rmtree(server.state_dir / "index")
    state |= {words: json.loads(cli(*words.split(), "--json")) for words in surface.LISTS}
    write("state.json", json.loads(json.dumps(state).replace(str(folder), "/old")))
    cli("backup", folder / "backup.db")
    keep(folder / "backup.db", folder)
    keep(server.state_dir / "hearthd.db", folder)

    secret = add_key("admin", home="routes")
    add_key("other", home="routes")
    server = Server(folder / "routes", tiny, "--max-tokens", 4, command=command, cwd=checkout)
    try:
        admin = device_of(server, secret)
        routes = server.http.get("/").json()["routes"]
        replies = surface.replies(admin, admin.get("/me")["others"][0]["id"])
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
