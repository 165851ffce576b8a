"""The page's files and POST /markdown, without a browser."""

import asyncio
import html
import io
import json
import re
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hearthd.api.page import MARKDOWN_CHARACTERS
from hearthd.markdown import renderer as markdown
from hearthd.markdown.html import to_html
from tests.harness import ROOT, wait_until

WEB = ROOT / "hearthd/web"
BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def keyless(server, path, method="GET", **options):
    return httpx.request(method, server.url + path, trust_env=False, **options)


def render(server, text):
    reply = server.http.post("/markdown", json={"text": text}).raise_for_status().json()
    return reply["settled"] + reply["rest"]


def renderers(server):
    return server.children("hearthd.markdown.renderer")


def test_a_browser_gets_the_page_and_others_the_json(scripted):
    page = keyless(scripted, "/", headers=BROWSER)
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    assert "accept" in page.headers["vary"]
    policy = page.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy
    assert keyless(scripted, "/", "HEAD", headers=BROWSER).status_code == 200
    for accept in ("*/*", "application/json", "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"):
        assert "POST /markdown" in keyless(scripted, "/", headers={"accept": accept}).json()["routes"]


def test_the_manifest_names_icons_that_are_served(scripted):
    for icon in keyless(scripted, "/web/manifest.json").json()["icons"]:
        picture = Image.open(io.BytesIO(keyless(scripted, f"/web/{icon['src']}").content))
        assert f"{picture.width}x{picture.height}" == icon["sizes"]


def test_files_are_revalidated_by_their_tags(scripted):
    first = keyless(scripted, "/web/main.js")
    assert first.content == (WEB / "main.js").read_bytes()
    again = keyless(scripted, "/web/main.js", headers={"if-none-match": first.headers["etag"]})
    assert (again.status_code, again.content) == (304, b"")
    other = keyless(scripted, "/web/page.css", headers={"if-none-match": first.headers["etag"]})
    assert other.status_code == 200


@pytest.mark.parametrize("name", ["missing.js", "index.html", "..%2Fchild.py", "a/main.js"])
def test_nothing_else_is_served(scripted, name):
    assert keyless(scripted, f"/web/{name}").status_code == 404


def test_the_page_names_no_other_host():
    files = list(WEB.iterdir())
    hosts = {host for file in files for host in re.findall(r"https?://([\w.]+)", file.read_text("latin-1"))}
    assert hosts == {"www.w3.org", "192.168.1.20"}  # SVG's namespace, and an example.


def test_files_and_markdown_work_from_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        for file in (ROOT / "settings.py", *(ROOT / "hearthd").rglob("*")):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(ROOT))
    script = """
import asyncio, sys
sys.path.insert(0, "app.zip")
from hearthd.api import page
from hearthd.markdown.renderer import Renderer
assert "app.zip" in page.__file__ and "main.js" in page._files()
print(asyncio.run(Renderer().render("*zipped*")), "markdown_it" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "<em>zipped</em>" in result.stdout and result.stdout.endswith("False\n"), result.stderr


def test_markdown_needs_a_key_and_a_text_within_the_limit(scripted):
    assert keyless(scripted, "/markdown", "POST", json={"text": "hi"}).status_code == 401
    assert scripted.http.post("/markdown", json={"text": 3}).json()["error"]["param"] == "text"
    assert scripted.http.post("/markdown", json={"text": "a" * (MARKDOWN_CHARACTERS + 1)}).status_code == 413
    assert render(scripted, "") == ""
    assert render(scripted, "a" * MARKDOWN_CHARACTERS) == f"<p>{'a' * MARKDOWN_CHARACTERS}</p>\n"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("<b>🦔</b>", "<p>&lt;b&gt;🦔&lt;/b&gt;</p>"),
        ("[a](javascript:b)", "<p>[a](javascript:b)</p>"),
        ('![a "b"](http://c.test/d)', '<a href="http://c.test/d">a &quot;b&quot;</a>'),
        ("|a|\n|-:|\n|1|", '<td class="align-right">1</td>'),
        ("```Python\nreturn", '<span class="t-k">return</span>'),
        ('```"><b>\n<i>', '<code class="language-&quot;&gt;&lt;b&gt;">&lt;i&gt;'),
        ("[1]: http://c.test", "<p>[1]: <a"),
        ("(see http://a.test/x_(y)).", '(see <a href="http://a.test/x_(y)">http://a.test/x_(y)</a>).'),
        ("http://a.test/b。然后", ">http://a.test/b</a>。然后"),
        (r"$\hat{y}_i + \bar{x}_j$", "<mi>i</mi></msub><mo>+</mo>"),
        ("$$\nx\n- y\n$$", '<math display="block"><mrow><mi>x</mi><mo>−</mo>'),
        (r"$\text{<b>}$", "<mtext>&lt;b&gt;</mtext>"),
        ("**src/** and 中**文**字", "<strong>src/</strong> and 中<strong>文</strong>字"),
        ("1. a\n5. b", '<li value="5" data-marker="5.">'),
        ("1. a\n2. b\n2. c\n3. d", '<li value="2" data-marker="2.">c</li>\n<li data-marker="3.">d</li>'),
        ("1. a\n1. b\n3. c", '<li value="1" data-marker="1.">b</li>\n<li value="3" data-marker="3.">c</li>'),
        ("01) a\n01) b", '<li data-marker="01)">a</li>\n<li data-marker="01)">b</li>'),
        ("1984. That was the year.", '<li data-marker="1984.">That was'),
        ("1. 14400.", '<li data-marker="1.">14400.</li>'),
        ("- salt\n- 2 eggs\n  - fresh", '<li data-marker="-">2 eggs\n<ul>\n<li>fresh</li>'),
        ("- salt\n- 2 eggs", '<li data-marker="-">salt</li>'),
        ("Take:\n*   2 eggs", "<li>2 eggs</li>"),
        ("Take 12\n* 3", '<li data-marker="*">3</li>'),
        ("Title\n---", "<h2>Title</h2>"),
        ("Left:\n500 g\n- 120 g\n---\n380 g", "<p>Left:<br>\n500 g<br>\n- 120 g</p>\n<hr>"),
        ("  500\n- 123\n+ 45", "<p>500<br>\n- 123<br>\n+ 45</p>"),
        ("  123\n-  45\n-----\n   78", "<p>123<br>\n-  45</p>\n<hr>\n<p>78</p>"),
        ("- 123\n+ 45", '<li data-marker="-">123</li>\n</ul>\n<ul>\n<li data-marker="+">45</li>'),
        ("1.\n   First\n2.\n   Second", '<li data-marker="1.">First</li>\n<li data-marker="2.">Second</li>'),
        ("Primes:\n- 2\n- 3", '<li data-marker="-">2</li>\n<li data-marker="-">3</li>'),
        (r"$a \not= b$", "<mo>≠</mo>"),
        ("**注意：**这是", "<strong>注意：</strong>这是"),
        ("这是**“重点”**内容", "这是<strong>“重点”</strong>内容"),
        ("**Step 1:**Mix and **N**ational", "<strong>Step 1:</strong>Mix and <strong>N</strong>ational"),
        ("**$5**/**$10** and *强调*文字", "<strong>$5</strong>/<strong>$10</strong> and <em>强调</em>"),
        ("**2*3*4** and ***both*** or **a *b* c**", "<strong>2*3*4</strong> and <em><strong>both"),
        ("**http://a.test**です", '<strong><a href="http://a.test">http://a.test</a></strong>です'),
        ("http://a.test/b了解 http://a.test/北京", "/b</a>了解 <a"),
        ("|a|b|\n|-|-|\n| `x|y` | last |", "<td><code>x|y</code></td>\n<td>last</td>"),
        ("|a|b|\n|-|-|\n| $|x|$ | last |", "</math></td>\n<td>last</td>"),
        ("|a|b|\n|-|-|\n|$5|$10|", "<td>$5</td>\n<td>$10</td>"),
        ("|a|b|\n|-|-|\n| 1 | 2 | 3 | `4|5` |", "<td>2 | 3 | <code>4|5</code></td>"),
        ("$50% + 20% = 70%$", "<mn>70</mn><mi>%</mi>"),
        (r"$\text{5% off} + 6\%$", "<mtext>5%\xa0off</mtext><mo>+</mo><mn>6</mn><mi>%</mi>"),
        ("> 1. Mix", "<blockquote>\n<ol>"),
        ("$5$", "<math"),
        ("$1,250.5$", "<math"),
        (r"$2 \times 3 = 6$", "<math"),
        ("It costs $5, so $2x + 3$", "<math"),
        ("the $n$th", "</math>th"),
        ("$ x^2 + 1 $", "<msup>"),
        (r"\(\|x\|\)", "<math"),
        (r"$\boxed{1}$", '<mrow notation="box">'),
        ("$$ a = b\n+ c\n$$ where *c*", "<mi>c</mi></mrow></math> where <em>c</em>"),
    ],
)
def test_rendering(scripted, text, html):
    assert html in render(scripted, text)


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24, 2**3 + 4**2 and (a+b)*(c+d)*(e)",
        "__init__.py and __name__",
        r"C:\Users\me\.ssh, \\server\share, C:\_old\*.txt and \d+\.\d+",
        "*.py and *.js, src/**/*.ts and *.*",
        "$5 and $10, $5-$10, $HOME/$USER",
        "Luigi ($$) or Mario ($$), from $, $$, $$$, or mid $$ - posh $$$",
        'use "$1" and "$#", or "$foo" and "$@". Between $5 and 10$.',
        ">= 18 years, from $20 to 30$. It costs $5 (about €4) vs. 6$ there",
        ">65 is free",
        "14400.",
        "7.",
        "> 5 is too many",
        "-",
        "$5–10 or $20–30$",
        "$20-30$ and $5 * 3 = 15$",
        r"$\ce{H2O}$ and $a \not\subset b$",
        r"$$\begin{array}{r} 1 \\ \hline 2 \end{array}$$",
        "COUNT(*) and COUNT(*), f(**a) and g(**b)",
        "长*宽*高 and длина*ширина*высота",
        "rows[i](x) and __FILE__",
        r"Write &lt; for it, as \[1\] says",
    ],
)
def test_text_that_only_looks_like_markdown_is_unchanged(text):
    assert html.unescape(to_html(text)["rest"]) == f"<p>{text}</p>\n"


def test_a_lexer_that_would_not_end_leaves_the_code_plain():
    script = """
from pygments.lexers.python import PythonLexer
from pygments.token import Name
from hearthd.markdown import renderer as markdown
PythonLexer.tokens["root"].insert(0, ("(a+)+b", Name))  # Exponential, inside one call into C.
import functools, json, types
receive = lambda: functools.partial(markdown._within_limits, json.loads(input()))
markdown.serve(types.SimpleNamespace(receive=receive, send=print))
"""
    texts = "".join(json.dumps(f"```python\n{code}") + "\n" for code in ("a" * 80, "return"))
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=ROOT, input=texts, capture_output=True, text=True, timeout=60)
    stuck, after = (json.loads(line)["rest"] for line in result.stdout.splitlines())
    assert stuck == f'<pre><code class="language-python">{"a" * 80}</code></pre>\n'
    assert "t-k" in after


def test_markdown_that_explodes_is_refused(scripted):
    table = "|a" * 250 + "\n" + "|-" * 250 + "\n" + "b\n" * 250 + "\n"  # Each short row is filled with cells.
    reply = scripted.http.post("/markdown", json={"text": table * 60})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "too_complex")


def test_one_renderer_serves_all_and_is_replaced_if_it_dies(scripted):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda number: render(scripted, f"n{number}"), range(24)))
    assert replies == [f"<p>n{number}</p>\n" for number in range(24)]
    [child] = renderers(scripted)
    child.kill()
    scripted.http.post("/markdown", json={"text": "This one may meet the dying process."})
    assert render(scripted, "again") == "<p>again</p>\n"
    assert len(renderers(scripted)) == 1


def test_an_idle_renderer_leaves(monkeypatch):
    monkeypatch.setattr(markdown, "_IDLE_SECONDS", 0.01)
    others = set(psutil.Process().children())

    async def use_and_wait():
        renderer = markdown.Renderer()
        for _ in range(2):
            assert b"<p>hi</p>" in await renderer.render("hi")
            await asyncio.to_thread(wait_until, lambda: set(psutil.Process().children()) <= others, 10)

    asyncio.run(use_and_wait())


PIECES = [
    "\n",
    "\n",
    "\n\n",
    "word",
    "1",
    ". ",
    "- ",
    "  ",
    "```",
    "# ",
    "> ",
    "|a|",
    "|-|",
    "---",
    "=",
    "*",
    "$$",
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_settled_blocks_never_change(text):
    """Sending only the unsettled lines, at every length, ends in the same HTML as sending the whole."""
    html, start = "", 0
    for end in range(len(text) + 1):
        part = text[start:end]
        reply = to_html(part)
        html += reply["settled"]
        start += sum(len(line) + 1 for line in part.split("\n")[: reply["lines"]])
    whole = to_html(text)
    assert html + reply["rest"] == whole["settled"] + whole["rest"]
