"""The benchmark's arithmetic and guards, over real HTTP against a scripted server. No test judges speed."""

import asyncio
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from bench import __main__ as bench
from bench import answers, chart, prompts, report, servers, workloads
from bench.client import Answer, Client, Unmeasured, connect
from bench.report import Results, Sample

PROSE = prompts.Prose("seed")
STORY = " ".join(PROSE.paragraphs[5:8])
FORM = json.dumps(dict.fromkeys(prompts.FORM_FIELDS, "x"))


def events(text):
    """As real servers do: the role first, then text, then usage that differs from the count of pieces."""
    words = text.split()
    return [
        {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
        *({"choices": [{"delta": {"content": f"{word} "}}]} for word in words),
        {"choices": [{"delta": {}, "finish_reason": "stop"}]},
        {"choices": [], "usage": {"prompt_tokens": 1234, "completion_tokens": 2 * len(words)}},
    ]


def obedient(body):
    if "response_format" in body:
        return events(FORM)
    return events(PROSE.passage() if PROSE.passage() in body["messages"][-1]["content"] else STORY)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        if (self.path, self.headers["Authorization"]) != ("/v1/chat/completions", "Bearer secret"):
            self.send_error(401)
            return
        self.send_response(200)
        self.end_headers()
        lines = [": heartbeat", *(f"data: {json.dumps(event)}" for event in self.server.script(body))]
        self.wfile.write("\n\n".join([*lines, "data: [DONE]", ""]).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.script = [], obedient
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def run_workload(peer, name):
    async def run():
        async with connect(peer.url, "secret") as http:
            return await report.ROWS[name].run(workloads.Trial(Client(http, "m"), PROSE))

    return asyncio.run(run())


def test_any_url_gives_a_table_raw_samples_and_a_chart(peer, tmp_path, capsys):
    raw, picture = tmp_path / "raw.json", tmp_path / "chart.svg"
    only = "one,four,copy,schema,chats,shared,question,cold,restart"
    arguments = ["--url", f"{peer.url}/v1", "--key", "secret", "--rounds", "2", "--only", only]
    assert bench.main([*arguments, "--json", str(raw), "--chart", str(picture)]) == 0
    table = capsys.readouterr().out
    samples = json.loads(raw.read_text())["samples"]
    assert [sample["workload"] for sample in samples] == only.split(",") * 2
    assert {sample["workload"] for sample in samples if not sample["value"]} == {"restart"}
    assert "needs a server that the benchmark started" in table
    assert "1234" in table
    assert "secret" not in table + raw.read_text()
    assert "One stream" in "".join(ElementTree.parse(picture).getroot().itertext())
    assert all(body["temperature"] == 0 for body in peer.requests)
    # The server is never restarted here, so a paste that came twice would be answered from its cache.
    pastes = [body["messages"] for body in peer.requests if len(body["messages"][-1]["content"]) > 5000]
    assert len({paste[0]["content"][:6] for paste in pastes}) == len(pastes) == 4
    assert bench.main(["--from-json", str(raw)]) == 0
    assert capsys.readouterr().out == table


def test_a_long_chat_is_read_once_and_then_only_extended(peer, capsys):
    peer.script = lambda body: events(" ".join(f"word{number}" for number in range(40)))
    only = "deep-cold,deep-one,deep-turn,deep-four"
    assert bench.main(["--url", peer.url, "--key", "secret", "--rounds", "1", "--only", only]) == 0
    assert "not measured" not in capsys.readouterr().out
    _, cold, writing, *turns = [body["messages"] for body in peer.requests[:6]]
    assert 17_000 < sum(len(message["content"]) for message in cold) < 19_500
    assert writing == cold == turns[0][:-2]
    assert turns[2][:-2] == turns[1]
    assert len({body["messages"][0]["content"] for body in peer.requests[-4:]}) == 4


def test_a_refused_key_is_reported_and_fails(peer, capsys):
    assert bench.main(["--url", peer.url, "--key", "wrong", "--rounds", "1", "--only", "one"]) == 1
    assert "HTTP 401" in capsys.readouterr().out


def test_only_text_is_timed_and_tokens_come_from_usage(peer):
    _, [answer] = run_workload(peer, "one")
    assert len(answer.arrivals) == len(STORY.split())
    assert answer.tokens == 2 * len(STORY.split())
    assert Answer(sent=1, arrivals=[3, 4, 5], usage={"completion_tokens": 21}).rate == 10


@pytest.mark.parametrize(
    ("name", "script", "reason"),
    [
        ("one", events("and then it rained " * 30), "repeated itself"),
        ("four", events("Yes."), "too short"),
        ("deep-one", events(STORY), "quoted its chat"),
        ("copy", events(STORY), "not a copy"),
        ("copy", events("The boiler was serviced on a wet morning in October. " * 9), "not a copy"),
        ("schema", events('{"name": "x"}'), "six fields"),
        ("schema", events("No."), "six fields"),
        ("pause", events(STORY), "ended before the paste"),
        ("cold", events(""), "empty"),
        ("cold", events(STORY)[:5], "cut short"),
        ("cold", [*events(STORY)[:5], {"error": {"message": "pool full"}}], "pool full"),
    ],
)
def test_an_answer_of_the_wrong_kind_gives_no_figure(peer, name, script, reason):
    peer.script = lambda body: script
    with pytest.raises(Unmeasured, match=reason):
        run_workload(peer, name)


def test_the_pause_counts_gaps_that_overlap_the_paste():
    class Scripted:
        async def ask(self, messages, limit, into=None, **options):
            if into is None:
                return Answer(sent=51.5, arrivals=[59])
            into.arrivals = [0, 50, 50.5, 51, 58, 60]
            return into

    pause, _ = asyncio.run(workloads.longest_pause(workloads.Trial(Scripted(), PROSE)))
    assert pause == 7


def test_prompts_repeat_for_one_seed_and_hold_no_loop():
    assert prompts.Prose("seed").paste("a") == PROSE.paste("a") != PROSE.paste("b")
    assert prompts.share_repeated(PROSE.paste("a")[1]["content"]) < 0.02


def test_the_report_takes_medians_and_judges_each_unit_the_right_way_round():
    figures = {
        "one": ([50, 40, 1], 50, 20),
        "question": ([1, 1, 90], 9, 0.5),
        "memory": ([400], 279, 500),
        "schema": ([1], None, 3),
    }
    results = Results({"subject": "<model>", "rounds": 3, "hardware": "a box"})
    for name, (ours, default, tuned) in figures.items():
        results.samples += [Sample("hearthd", name, 1, value) for value in ours]
        results.samples += [Sample("llama-server", name, 1, default), Sample("tuned", name, 1, tuned)]
    text = report.markdown(results)
    assert "| 40.0 tokens/s | 50.0 tokens/s | 20.0 tokens/s | 0.80x | 2.00x |" in text
    assert "| 9.00x | 0.50x |" in text
    assert "| +121 MB | -100 MB |" in text
    assert "| 1.00 s | - | 3.00 s | not measured | 3.00x |" in text
    bars = ElementTree.fromstring(chart.svg(results)).findall("{*}rect[@height='12']")
    assert [int(bar.get("width")) for bar in bars[:3]] == [144, 180, 72]


def test_one_stream_is_set_against_the_machines_bandwidth():
    setting = {"subject": "m", "rounds": 1, "hardware": "a box", "bytes_a_token": 2e9, "bytes_a_second": 40e9}
    results = Results(
        setting, samples=[Sample("hearthd", "one", 1, 15), Sample("llama-server", "one", 1, 10)]
    )
    assert "One stream reaches 75% on hearthd; 50% on llama-server." in report.markdown(results)


def test_servers_take_turns_and_an_absent_one_is_skipped(monkeypatch, capsys):
    turns = []

    async def get_ready(*_):
        pass

    async def measure(entrant, workload, number):
        turns.append(f"{entrant.name} {workload}")
        return Sample(entrant.name, workload, number)

    monkeypatch.setattr(bench, "find_file", Path)
    monkeypatch.setattr(bench, "get_ready", get_ready)
    monkeypatch.setattr(bench, "measure", measure)
    monkeypatch.setattr(servers, "wait_until_quiet", lambda _: None)
    absent = ["--ollama", "/no/such/ollama", "--llama-server", sys.executable]
    bench.main(["--servers", "hearthd,tuned,ollama", "--only", "four,deep-one", "--rounds", "2", *absent])
    assert turns[:4] == ["hearthd four", "tuned four", "hearthd deep-one", "tuned deep-one"]
    assert turns[4:] == ["tuned four", "hearthd four", "tuned deep-one", "hearthd deep-one"]
    assert "Ollama was skipped: /no/such/ollama is not a program" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments",
    ["--only on", "--servers x", "--rounds 0", "--url x", "--json /no/such/f", "--avx2 --servers ollama"],
)
def test_bad_arguments_stop_before_any_work(arguments):
    with pytest.raises(SystemExit, match="2"):
        bench.parse(arguments.split())


class Parent(servers.Server):
    """Serves from a child process that holds 100 MB and outlives SIGTERM to its parent."""

    ready_path = "/"

    def command(self):
        child = (
            "import http.server as h; held = b'x' * 10**8; import os; os.chdir(os.environ['FOLDER']);"
            f"h.HTTPServer(('127.0.0.1', {self.port}), h.SimpleHTTPRequestHandler).serve_forever()"
        )
        return [self.program, "-c", f"import subprocess; subprocess.run({[self.program, '-c', child]})"]

    def variables(self):
        return {"FOLDER": str(self.home)}


def test_memory_and_stopping_cover_the_whole_process_tree(tmp_path):
    server = Parent(sys.executable, Path("model"), 1, tmp_path)
    try:
        server.start()
        _, child = server.tree()
    finally:
        server.stop()
    assert 100 < server.peak_megabytes() < 200
    assert not psutil.wait_procs([child], timeout=0.3)[1] or child.status() == psutil.STATUS_ZOMBIE


def test_a_server_that_exits_is_reported_with_its_log(tmp_path):
    server = servers.LlamaServer(sys.executable, Path("model"), 1, tmp_path)
    with pytest.raises(Unmeasured, match=r"(?s)did not start.*odel"):
        server.start()


def test_the_users_settings_do_not_tune_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("HEARTHD_PARALLEL", "64")
    server = servers.Hearthd(sys.executable, Path("model"), 1, tmp_path)
    environment = server.environment()
    assert [name for name in environment if name.startswith("HEARTHD_")] == ["HEARTHD_API_KEY"]
    assert environment["PATH"] == os.environ["PATH"]


CIRCLE = [
    {"geometry.area": {"radius": [3], "unit": ["sq cm", ""], "at": [{"x": [1.0], "tags": [["a"], ""]}]}}
]


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        ({"radius": 3, "at": {"x": 1}}, True),
        ({"radius": 3, "unit": "Sq. cm", "at": {"x": 1, "tags": ["A"]}}, True),
        ({"radius": 4, "at": {"x": 1}}, False),
        ({"radius": "3", "at": {"x": 1}}, False),
        ({"radius": 3, "at": {"x": True}}, False),
        ({"radius": 3}, False),
        ({"radius": 3, "at": {"x": 1}, "colour": "red"}, False),
    ],
)
def test_a_call_is_right_only_with_the_right_arguments(arguments, right):
    assert answers.are_right_calls([("geometry_area", arguments)], CIRCLE) == right


def test_calls_may_come_in_any_order_but_none_may_be_missing_or_added():
    one, two = ("f", {"n": 1}), ("f", {"n": 2})
    right = [{"f": {"n": [1]}}, {"f": {"n": [2]}}]
    verdicts = [
        answers.are_right_calls(given, right) for given in ([two, one], [one], [one, one], [one, two, one])
    ]
    assert verdicts == [True, False, False, False]


def test_the_answers_benchmark_scores_a_real_server(start_scripted):
    server = start_scripted("--ctx", 2048)
    server.say('<tool_call>{"name": "a_b", "arguments": {"n": 1.5}}</tool_call>')
    function = {"name": "a.b", "parameters": {"type": "dict", "properties": {"n": {"type": "float"}}}}
    case = {"id": "x", "messages": [{"role": "user", "content": "Go"}], "functions": [function]}
    cases = [case | {"calls": calls} for calls in ([{"a.b": {"n": [1.5]}}], [{"a.b": {"n": [2]}}], [])]
    outcomes = answers.measure(f"{server.url}/v1", "test-key", cases, {})
    assert "| 1 of 3 (33%) | 1 of 2 (50%) | 0 of 1 (0%) |" in answers.summary("x", outcomes)
