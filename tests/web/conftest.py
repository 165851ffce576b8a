import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.page import FLAGS, find_chromium
from hearthd.errors import HearthError
from tests.harness import ROOT, SCRIPTED_APP, Server
from tests.ops.kit import lacking
from tests.web.tab import Tab

THINKING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="session")
def chromium():
    try:
        return find_chromium()
    except HearthError:
        lacking("Chromium")


@pytest.fixture(scope="module")  # No wider: Playwright's event loop would break other tests' asyncio.run.
def browser(chromium):
    """Names under .test lead to loopback but, like a LAN address, are not secure contexts."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="module")
def blank_page(browser):
    """Keeps one profile's window open for all tests, since a new one costs a second."""
    return browser.new_context().new_page()


@pytest.fixture
def open_tab(browser, blank_page):
    """open_tab(url): a tab. A test's tabs share their storage, unless given a profile's options."""
    pages, errors, origins = [], [], set()

    def open_(url=None, *, ready=True, **options):
        page = browser.new_page(**options) if options else blank_page.context.new_page()
        pages.append(page)
        page.on("framenavigated", lambda frame: origins.add("/".join(frame.url.split("/")[:3])))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line.text))
        tab = Tab(page, errors)
        if url:
            page.goto(url)
        return tab.ready() if url and ready else tab

    yield open_
    for page in pages:
        page.close()
    tools = blank_page.context.new_cdp_session(blank_page)
    for origin in origins:
        tools.send("Storage.clearDataForOrigin", {"origin": origin, "storageTypes": "all"})
    assert errors == []


@pytest.fixture(scope="session")
def real(tmp_path_factory, real_model):
    """SmolLM2 135M."""
    flags = ("--ctx", 2048, "--cors-origin", "http://allowed.test:*")
    running = Server(tmp_path_factory.mktemp("real"), real_model, *flags)
    yield running
    assert running.stop() == 0


@pytest.fixture(scope="session")
def scripted(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("scripted")
    (folder / "template.jinja").write_text(THINKING_TEMPLATE)
    flags = ("--ctx", 2048, "--parallel", 2, "--queue", 0, "--chat-template-file", folder / "template.jinja")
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
