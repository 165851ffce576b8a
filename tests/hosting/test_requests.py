"""Requests to a server with several models."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from hearthd.protocol.plans import RAM
from tests.dialects.conftest import THINKING_TEMPLATE
from tests.dialects.kit import claude, llama
from tests.harness import SCRIPTED_APP, Server, sse_data, user, wait_until
from tests.hosting.thin import loader_for, write_adapter
from tests.server.test_input import CHAT
from tests.server.test_life_cycle import ENDLESS, cached, held_on_disk
from tests.server.test_model_process import text_of
from tests.tiny_models import write_tiny


@pytest.fixture(scope="module")
def several(tmp_path_factory, embedding_model):
    folder = tmp_path_factory.mktemp("several")
    one, two = (
        write_tiny("attention", folder / f"{name}.gguf", seed=seed)
        for seed, name in enumerate(["one,a", "two"])
    )
    thinker = write_tiny("hybrid", folder / "t.gguf", template=THINKING_TEMPLATE, context=1024)
    (folder / "hearthd.toml").write_text(f"""
        [models.thinker]
        source = "{thinker}"
        [models.search]
        source = "{embedding_model}"
        [models.brief]
        source = "{two}"
        ctx = 200
        temperature = 0
        system-prompt = "Be brief."
        [models.tuned]
        source = "{two}"
        lora = "{write_adapter(folder / "lora.gguf")}"
        [models."one,a"]
        ctx = 512
    """)
    running = Server(folder, one, "--model", two, "--config", folder / "hearthd.toml")
    yield running
    assert running.stop() == 0


def test_the_listings_show_every_model_truly_without_loading_it(several):
    wait_until((several.state_dir / "model-info.json").exists)  # A listing waits only so long for the facts.
    listed = {model.id: (model.context_length, model.features) for model in several.openai.models.list()}
    chat = ["completion", "tools"]
    assert listed == {
        "two": (4096, chat),
        "one,a": (512, chat),
        "thinker": (1024, [*chat, "thinking"]),
        "brief": (200, chat),
        "tuned": (4096, chat),
        "search": (512, ["embedding"]),
    }
    assert [model.id for model in claude(several).models.list()] == list(listed)
    assert next(iter(listed)) == "two"
    assert [model.model for model in llama(several).list().models] == [f"{name}:latest" for name in listed]
    assert llama(several).show("THINKER:latest").capabilities == [*chat, "thinking"]
    assert [model.model for model in llama(several).ps().models] == ["two:latest", "brief:latest"]
    assert len(several.model_processes()) == 1


def test_every_dialect_chooses_by_name(several):
    def answers(name):
        greedy = {"model": name, "temperature": 0}
        raw = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
        kobold = several.http.post("/api/v1/generate", json={"prompt": raw, "max_length": 16, **greedy})
        options = {"temperature": 0, "num_predict": 16}
        return {
            text_of(several.chat("hi", max_tokens=16, **greedy)),
            several.openai.completions.create(prompt=raw, max_tokens=16, **greedy).choices[0].text,
            several.openai.responses.create(input="hi", max_output_tokens=16, **greedy).output_text,
            claude(several)
            .messages.create(model=name, messages=user("hi"), max_tokens=16, extra_body=greedy)
            .content[0]
            .text,
            llama(several).chat(name, user("hi"), options=options).message.content,
            llama(several).generate(name, "hi", options=options).response,
            kobold.json()["results"][0]["text"],
        }

    [one], [two], [tuned], [unknown] = map(answers, ["One,A:latest", "two", "tuned", "gpt-4\nINFO forged"])
    assert len({one, two, tuned}) == 3 and unknown == two
    assert several.log.count("no chat model named 'gpt-4\\nINFO forged'") == 1
    assert several.chat("hi", model="search").json()["model"] == "two"
    assert several.openai.embeddings.create(model="ada", input="hi").model == "search"


def test_a_second_name_has_its_own_defaults_in_the_same_process(several):
    before = several.model_processes()
    system = [{"role": "system", "content": "Be brief."}]
    same = several.chat([*system, *user("hi")], model="two", temperature=0, max_tokens=30)
    assert text_of(several.chat("hi", model="brief", max_tokens=30)) == text_of(same)
    assert text_of(several.chat("hi", model="brief", max_tokens=30, temperature=2, seed=1)) != text_of(same)
    own = [{"role": "system", "content": "x"}, *user("hi")]
    assert (
        len({several.chat(own, model=name).json()["usage"]["prompt_tokens"] for name in ("two", "brief")})
        == 1
    )
    assert [several.chat("x" * 300, model=name).status_code for name in ("two", "brief")] == [200, 400]
    llama(several).chat("two", user("hi"), options={"num_ctx": 999, "num_predict": 1}, keep_alive="1s")
    assert several.model_processes() == before


def test_ollamas_empty_request_loads_and_unloads_only_the_named_model(several):
    def loaded():
        return {model.model for model in llama(several).ps().models}

    assert llama(several).generate("thinker").done_reason == "load"
    before = loaded()
    assert llama(several).generate("unknown", keep_alive=0).done_reason == "unload"
    assert llama(several).generate("thinker", keep_alive="0s").done_reason == "unload"
    assert before - loaded() == {"thinker:latest"}


def test_models_that_answer_at_once_both_finish_as_they_would_alone(several):
    def story(name):
        return text_of(several.chat("hi", model=name, temperature=0, max_tokens=400))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(story, names := ["one,a", "two", "tuned"])) == list(map(story, names))


@pytest.fixture
def pair(tmp_path):
    """Flags for a second and a default model, with room for only one of them."""
    other, main = (
        write_tiny("attention", tmp_path / f"{name}.gguf", seed=seed)
        for seed, name in enumerate(["other", "main"])
    )
    needs = loader_for(main, 1 << 40, ctx=4096).plan.memory[RAM]
    return other, "--model", main, "--ctx", 4096, "--model-memory", f"{int(1.5 * needs) >> 10}K"


def test_a_model_that_comes_back_resumes_its_chats_under_one_disk_budget(start_server, pair):
    server = start_server(*pair, "--cache-disk", "2M")
    prompt = "remember " * 150
    first = server.chat(prompt, temperature=0)
    server.http.get("/v1/models")
    for number in range(6):
        assert server.chat(f"{number} {prompt}", model="other").json()["model"] == "other"
    assert len(server.model_processes()) == 1
    again = server.chat(prompt, temperature=0)
    assert (text_of(again), cached(again) > 1300) == (text_of(first), True)
    assert server.metric("model_loads_total", model="main") == 2
    server.stop()
    assert 1 << 20 < held_on_disk(server) <= 2 << 20


def test_streams_get_heartbeats_while_their_model_waits_for_room(start_server, pair):
    limits = json.dumps({"SILENT_LOAD_SECONDS": 0.1, "HEARTBEAT_SECONDS": 0.1})
    server = start_server(*pair, command=SCRIPTED_APP, env={"SCRIPT_LIMITS": limits})
    server.say("x" * 3000, delay=0.02)
    chat = {"model": "other", "stream": True, "messages": user("hi"), "max_tokens": 2}
    requests = [
        (CHAT, chat),
        ("/v1/messages", chat),
        ("/api/chat", chat | {"options": {"num_predict": 2}, "return_progress": True}),
        ("/v1/responses", chat | {"input": "hi", "max_output_tokens": 16}),
        ("/api/extra/generate/stream", chat | {"prompt": "hi"}),
        (CHAT, chat | {"messages": user("x" * 5000)}),
    ]
    with server.http.stream("POST", CHAT, json=ENDLESS):
        streams = [
            server.http.send(server.http.build_request("POST", path, json=body), stream=True)
            for path, body in requests
        ]
        lines = [stream.iter_lines() for stream in streams]
        for each in lines * 2:
            next(line for line in each if '"loading":true' in line)
        assert server.metric("waiting") == len(requests)
    *answers, refused = ["".join(each) for each in lines]
    assert all('"x"' in text and '"error":{' not in text for text in answers)
    assert "context_length_exceeded" in refused


@pytest.mark.slow
def test_bad_huge_and_missing_models_get_clear_errors_and_the_others_serve(
    start_server, pair, tmp_path, real_model
):
    gone, odd = (write_tiny("attention", tmp_path / f"{name}.gguf") for name in ("gone", "odd"))
    odd.write_bytes(odd.read_bytes().replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"))
    more = [flag for path in (gone, real_model, tmp_path / "typo.gguf", odd) for flag in ("--model", path)]
    server = start_server(*pair, *more)
    assert server.chat("hi").json()["model"] == "gone"  # The last that runs.
    assert server.chat("hi", model="main").status_code == 200
    os.truncate(gone, 5000)
    causes = {"gone": "cut short", real_model.stem: "does not fit", "typo": "no file", "odd": "blk.1.ffn_up"}
    server.http.get("/v1/models")  # It waits for inspections, which are processes too.
    [serving] = server.model_processes()
    for name, cause in causes.items():
        refused = server.chat("hi", model=name)
        assert (refused.status_code, cause in refused.json()["error"]["message"]) == (503, True)
        assert cause in server.log
    assert (server.health()["status"], server.chat("hi", model="main").status_code) == ("ok", 200)
    assert serving in server.model_processes()


def test_the_strict_setting_refuses_unknown_names(start_server, tiny_model):
    server = start_server(tiny_model, "--strict-models")
    refused = server.chat("hi", model="gpt-4")
    assert (refused.status_code, refused.json()["error"]["code"]) == (404, "model_not_found")
    assert "This server has: tiny." in refused.json()["error"]["message"]
    assert server.http.post("/api/show", json={"model": "", "name": "gpt-4"}).status_code == 404
    assert [server.chat("hi", **named).status_code for named in ({}, {"model": "tiny:latest"})] == [200, 200]


@pytest.mark.slow
def test_a_change_lets_a_running_answer_finish(start_scripted):
    server = start_scripted()
    server.say("x" * 100, delay=0.03)
    with server.http.stream("POST", CHAT, json=ENDLESS) as running:
        assert server.cli("model", "set", "tiny", "--ctx", 700).returncode == 0
        assert list(sse_data(running))[-1]["choices"][0]["finish_reason"] == "stop"
    assert server.chat("hi").status_code == 200
    wait_until(lambda: "context 700," in server.log)
