"""Writes the files beside this one, by running release 1.0: `python -m tests.release_1_0.record CHECKOUT`.

CHECKOUT holds commit d49f827. The files are committed, and are never recorded from a later version.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from playwright.sync_api import sync_playwright

from bench.page import FLAGS, find_chromium
from tests.harness import Server, clean_environment
from tests.models.checkpoints import write_checkpoint
from tests.models.stand_in_hub import Hub
from tests.release_1_0 import surface
from tests.tiny_models import write_tiny

HERE = Path(__file__).parent
DUMP_STORAGE = """async () => {
    const done = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const transaction = (await done(indexedDB.open("hearthd"))).transaction(["chats", "messages"]);
    const all = (name) => done(transaction.objectStore(name).getAll());
    const [chats, messages] = ["chats", "messages"].map(all);
    return { localStorage: { ...localStorage }, chats: await chats, messages: await messages };
}"""


def write(name, value):
    (HERE / name).write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def record_page(server, key):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS).new_page()
        page.goto(f"{server.url}/#key={key}")
        page.get_by_role("button", name="Settings", exact=True).click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Output length").fill("6")
        page.get_by_role("button", name="Save").click()
        for text in ("Don’t forget the crêpes", "Holiday"):
            page.get_by_role("link", name="New chat").click()
            page.wait_for_timeout(300)
            page.get_by_role("textbox", name="Message").fill(text)
            page.keyboard.press("Enter")
            page.get_by_role("button", name="Regenerate").click()
            page.get_by_role("button", name="Previous version").wait_for()
            page.wait_for_timeout(2000)
        write("page.json", json.loads(json.dumps(page.evaluate(DUMP_STORAGE)).replace(server.url, "SERVER")))
        page.get_by_role("button", name="Settings", exact=True).click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Export").click()
        shutil.copyfile(download.value.path(), HERE / "export.json")


def record_fallback(command, checkout, folder):
    """The hub refuses the default model, so the small one is converted, and that choice is remembered."""
    hub = Hub()
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    hub.add_folder("HuggingFaceTB/SmolLM2-360M-Instruct", write_checkpoint(folder / "checkpoint"))
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": folder / "hf",
        "XDG_CACHE_HOME": folder / "cache",
        "no_proxy": "127.0.0.1",
    }
    server = Server(folder / "fallback", None, command=command, cwd=checkout, env=env)
    server.stop()
    shutil.copyfile(server.state_dir / "default-model.json", HERE / "default-model.json")
    shutil.rmtree(HERE / "models", ignore_errors=True)
    (HERE / "models").mkdir()
    for file in (folder / "cache/hearthd/models").glob("SmolLM2*"):
        data = file.read_bytes()
        (HERE / "models" / file.name).write_bytes(
            data.replace(bytes(folder), b"/old") if file.suffix == ".json" else data
        )


def main(checkout, folder):
    command = (sys.executable, str(checkout / "app.py"))

    def cli(*args):
        environment = clean_environment(HEARTHD_STATE_DIR=folder / "state")
        return subprocess.run(
            [*command, *map(str, args)], env=environment, capture_output=True, text=True
        ).stdout

    limits = ("--requests-per-minute", 50, "--tokens-per-day", 90_000, "--max-parallel", 2, "--background")
    added = {
        name: json.loads(cli("key", "add", name, "--json", *flags))
        for name, flags in {
            "phone": (),
            "Kid's tablet": (*limits, "--expires", "2100-01-01"),
            "lost": (),
        }.items()
    }
    keys = {name: each["key"] for name, each in added.items()}
    flags = "--embedding-model", "sentence-transformers/all-MiniLM-L6-v2"
    server = Server(
        folder, write_tiny("attention", folder / "tiny.gguf"), *flags, command=command, cwd=checkout
    )
    try:
        for key in keys.values():
            server.chat("hi", {"authorization": f"Bearer {key}"})
        routes = server.http.get("/").json()["routes"]
        replies = surface.replies(server, routes)
        record_page(server, keys["phone"])
    finally:
        server.stop()
    cli("key", "revoke", "lost")
    shutil.copyfile(folder / "state/hearthd.db", HERE / "hearthd.db")
    printed = {words: json.loads(cli(*words.split(), "--json")) for words in ("key list", "usage")}
    write("state.json", {"secrets": keys, **printed, "key add": sorted(surface.fields(added["phone"]))})
    flags = {
        words: sorted(set(re.findall(r"(?m)^  (--[\w-]+)|, (--[\w-]+)", cli(*words.split(), "--help"))))
        for words in surface.COMMANDS
    }
    write(
        "surface.json",
        {
            "routes": routes,
            "replies": replies,
            "flags": {words: sorted({a or b for a, b in found}) for words, found in flags.items()},
        },
    )

    config = {"config": str(HERE / "hearthd.toml")}
    code = f"import settings; print(settings.load({config}, {{}}).model_dump_json())"
    write("settings.json", json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=checkout)))
    record_fallback(command, checkout, folder)


if __name__ == "__main__":
    os.environ["TZ"] = "UTC"
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
