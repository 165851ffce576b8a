"""Web results as sources, from a real searx and from engines that misbehave. All are on loopback."""

import json
import os
import socket
import subprocess

import pytest

from hearthd.documents import web
from hearthd.errors import HearthError
from scripts import programs
from tests.documents.search_engine import TIDES
from tests.harness import wait_until
from tests.household.kit import Device, new_id


def test_only_the_question_leaves_and_only_when_allowed(start_scripted, engine):
    server = start_scripted("--search-url", engine.url, "--ctx", 4096)
    server.say("Yes.")
    ann, chat = Device(server), new_id()
    first = ann.ask(chat, "My secret plan.")
    ann.call("POST", f"/chats/{chat}/read-ahead", {"parent": first["id"], "content": "Draft", "web": True})
    assert not engine.asked
    answer = ann.ask(chat, "!!g When is high tide?", parent=first["id"], web=True)
    assert answer["search"]["sources"] == [{"name": "Tides", "url": TIDES["url"], "text": TIDES["content"]}]
    [(query, headers)] = engine.asked
    assert query == {"q": ["g When is high tide?"], "format": ["json"], "safesearch": ["1"]}
    assert set(headers) == {"Host", "Accept-Encoding"}
    engine.reply = 403, b"", 0
    refused = ann.ask(new_id(), "And low tide?", web=True)
    assert refused["content"] == "Yes." and "search.formats" in refused["search"]["problems"][0]
    ann.set("--no-web-search")
    assert not ann.get("/me")["web_search"] and len(engine.asked) == 2
    assert ann.send(new_id(), "Tides?", web=True).json()["error"]["code"] == "web_search_not_allowed"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, b" " * 50, 0.05), "too long"),
        ((302, b"", 0), "status 302"),
        ((429, b"", 0), "limiter"),
        ((200, b'{"results": [], "unresponsive_engines": [["wikipedia", "timeout"]]}', 0), "did not answer"),
        ((200, b"<html>", 0), "as SearXNG does"),
        ((200, b'{"results": [1]}', 0), "as SearXNG does"),
    ],
)
def test_an_engine_that_misbehaves_is_named(engine, monkeypatch, reply, cause):
    engine.reply = reply
    monkeypatch.setattr(web, "SECONDS", 0.5 if reply[2] else 30)
    with pytest.raises(HearthError, match=cause):
        web.search_web(engine.url, "tides", strict=False)
    assert len(engine.asked) == 1


@pytest.mark.parametrize("results", [[], [TIDES | {"url": "javascript:alert(1)"}]])
def test_no_result_is_no_error(engine, results):
    engine.reply = 200, json.dumps({"results": results}).encode(), 0
    assert web.search_web(engine.url, "tides", strict=False) == []


def test_an_answer_and_an_infobox_come_before_the_results(engine):
    box = {
        "infobox": "Tide",
        "content": "The sea's rise.",
        "attributes": [{"label": "Period", "value": "12 h"}],
    }
    reply = {"results": [TIDES], "answers": [{"answer": "At 14:02"}], "infoboxes": [box]}
    engine.reply = 200, json.dumps(reply).encode(), 0
    texts = [text for _, _, text in web.search_web(engine.url, "tides", strict=False)]
    assert texts == ["At 14:02", "The sea's rise. Period: 12 h.", TIDES["content"]]


def test_a_follow_up_keeps_its_subject_and_a_child_gets_safe_search(start_scripted, engine):
    server = start_scripted("--search-url", engine.url, "--ctx", 4096)
    server.say("Yes.")
    child = Device(server)
    child.set("--tokens-per-day", "100000")
    chat = new_id()
    first = child.ask(chat, "When is high tide in Whitby?", web=True)
    child.ask(chat, "And tomorrow?", parent=first["id"], web=True)
    query, _ = engine.asked[-1]
    assert query["q"] == ["When is high tide in Whitby? And tomorrow?"]
    assert query["safesearch"] == ["2"]


@pytest.mark.slow
def test_a_real_searx(engine, tmp_path):
    if "searx-run" not in programs.for_tests():
        pytest.skip("Only Debian 12 has a package of searx.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fields = {f"{name}_query": name for name in ("results", "url", "title", "content")}
    own = {
        "name": "own",
        "engine": "json_engine",
        "shortcut": "o",
        "categories": "general",
        "enable_http": True,
    }
    settings = {
        "general": {"debug": False, "instance_name": "test"},
        "brand": dict.fromkeys(
            ("git_url", "git_branch", "issue_url", "docs_url", "public_instances", "wiki_url", "twitter_url"),
            "",
        ),
        "search": {
            "safe_search": 0,
            "autocomplete": "",
            "default_lang": "",
            "ban_time_on_fail": 5,
            "max_ban_time_on_fail": 5,
        },
        "server": {
            "port": port,
            "bind_address": "127.0.0.1",
            "secret_key": "test",
            "base_url": False,
            "image_proxy": False,
        },
        "ui": {
            "static_path": "/usr/share/python3-searx/static",
            "templates_path": "/usr/share/python3-searx/templates",
            "default_theme": "simple",
            "default_locale": "",
        },
        "outgoing": {"request_timeout": 10, "useragent_suffix": "", "pool_connections": 1, "pool_maxsize": 1},
        "engines": [own | fields | {"search_url": engine.url + "/?q={query}"}],
        "locales": {"en": "English"},
        "doi_resolvers": {"none": "https://example.org/"},
        "default_doi_resolver": "none",
    }
    (tmp_path / "settings.yml").write_text(json.dumps(settings))
    searx = subprocess.Popen(
        ["searx-run"], env={"PATH": os.defpath, "SEARX_SETTINGS_PATH": tmp_path / "settings.yml"}
    )

    def search():
        assert searx.poll() is None
        try:
            return web.search_web(f"http://127.0.0.1:{port}/search", "!o high tide", strict=False)
        except HearthError as error:
            assert "cannot be reached" in error.message

    try:
        assert wait_until(search) == [tuple(TIDES.values())]
        assert engine.asked[0][0] == {"q": ["o high tide"]}
    finally:
        searx.kill()
        searx.wait()
