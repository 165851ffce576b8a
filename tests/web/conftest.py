import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.page import launch
from tests.harness import ROOT, SCRIPTED_APP, Server
from tests.web.tab import Tab

THINKING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")  # No wider: Playwright's event loop would break other tests' asyncio.run.
def browser():
    """Only names under .test resolve, to loopback. Like a LAN address, they are not secure contexts."""
    expect.set_options(timeout=30_000)
    names = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright, launch(playwright, names) as running:
        yield running


@pytest.fixture
def open_tab(browser):
    """open_tab(url, **context options): a tab in a new profile, or in the same one as `beside`."""
    contexts, errors = [], []

    def open_(url=None, beside=None, **options):
        if not beside:
            contexts.append(browser.new_context(**options))
        page = (beside.page.context if beside else contexts[-1]).new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        tab = Tab(page, errors)
        if url:
            page.goto(url)
        return tab

    yield open_
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture(scope="session")
def real(tmp_path_factory, real_model):
    """SmolLM2 135M, with one place, so that a second answer has to queue."""
    flags = ("--ctx", 2048, "--parallel", 1, "--cors-origin", "http://allowed.test:*")
    running = Server(tmp_path_factory.mktemp("real"), real_model, *flags)
    yield running
    assert running.stop() == 0


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("scripted")
    (folder / "template.jinja").write_text(THINKING_TEMPLATE)
    flags = ("--ctx", 2048, "--parallel", 1, "--queue", 0, "--chat-template-file", folder / "template.jinja")
    running = Server(folder, tiny_model, *flags, "--cors-origin", "*", command=SCRIPTED_APP)
    yield running
    assert running.stop() == 0


class StaticFiles(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.seen.append((self.path, self.headers.get("authorization")))

    def log_error(self, *_):
        pass


@pytest.fixture
def static_host(tmp_path):
    """A file server with a copy of the page in /some/folder/. `seen` lists each path and key sent to it."""
    shutil.copytree(ROOT / "hearthd/web", tmp_path / "site/some/folder")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(StaticFiles, directory=tmp_path / "site")) as host:
        host.seen = []
        host.origin = lambda name: f"http://{name}.test:{host.server_port}"
        host.page = lambda name: f"{host.origin(name)}/some/folder/"
        threading.Thread(target=host.serve_forever, args=(0.02,)).start()
        yield host
        host.shutdown()
