"""Pictures, documents, reranking and infill through HTTP, with SmolVLM and the official clients."""

import json
import re

import llama_cpp
import psutil
import pytest
from PIL import Image

from hearthd.machine import cache_home
from hearthd.models import side_files
from hearthd.models.catalog import locate
from hearthd.models.find import checked, find_model
from hearthd.protocol.messages import ProcessSpec
from hearthd.runtime.llama import projector
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.vision_loader import VisionLoader
from settings import Settings
from tests.dialects.kit import claude, llama
from tests.harness import SCRIPTED_APP, Server, sse_data, user
from tests.pictures.kit import asking, b64, file_part, noise, pdf, picture_part, saved, word, write_projector
from tests.server.test_life_cycle import cached
from tests.server.test_model_process import text_of
from tests.tiny_models import write_tiny

EYES = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What word is written?"
BRIEF = {"temperature": 0, "max_tokens": 8}
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}\n{% endfor %}assistant:"
)


def fetch(name, folder):
    return find_model(name, cache_dir=cache_home(), state_dir=folder, progress=lambda _: None).path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """SmolVLM, a text model whose template takes only typed parts, and a reranker."""
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "hearthd.toml").write_text(f"""
        [models.eyes]
        source = "{fetch(EYES, folder)}"
        picture_tokens = 64
        [models.ranker]
        source = "{fetch("cross-encoder/ms-marco-MiniLM-L6-v2", folder)}"
        [models.unscaled]
        source = "{fetch("cross-encoder/ms-marco-MiniLM-L6-v2", folder)}"
        scores = "raw"
    """)
    text = write_tiny("attention", folder / "text.gguf", template=PARTS_ONLY)
    running = Server(folder, text, "--config", folder / "hearthd.toml", "--ctx", 2048)
    yield running
    assert running.stop() == 0


def test_every_dialect_reads_a_word_from_a_picture_that_is_encoded_once(home):
    data, url = word("GARDEN"), picture_part(word("GARDEN"))["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/jpeg", "data": b64(data)}
    options = {"temperature": 0, "num_predict": 8}
    inputs = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION}]
    raw = {
        "model": "eyes",
        "images": [b64(data)],
        "prompt": f"{QUESTION}<end_of_utterance>\nAssistant:",
        **BRIEF,
    }
    blocks = asking({"type": "image", "source": source}, QUESTION)
    answers = [
        home.openai.chat.completions.create(
            model="eyes", messages=asking(picture_part(data), QUESTION), **BRIEF
        )
        .choices[0]
        .message.content,
        home.openai.responses.create(
            model="eyes", input=asking(*inputs), temperature=0, max_output_tokens=16
        ).output_text,
        claude(home)
        .messages.create(model="eyes", messages=blocks, max_tokens=8, extra_body=BRIEF)
        .content[0]
        .text,
        llama(home).chat("eyes", [{**user(QUESTION)[0], "images": [data]}], options=options).message.content,
        llama(home).generate("eyes", QUESTION, images=[data], options=options).response,
        home.http.post("/api/v1/generate", json=raw).json()["results"][0]["text"],
    ]
    assert all("garden" in answer.lower() for answer in answers), answers
    assert home.metric("encoded_tiles_total") == 2
    assert "vision" in llama(home).show("eyes").capabilities
    assert not [each for each in psutil.Process(home.process.pid).memory_maps() if "imaging" in each.path]


@pytest.mark.slow
def test_a_picture_in_a_tool_result_fills_a_schema_and_follow_ups_reuse_it(home):
    source = {"type": "base64", "media_type": "image/png", "data": b64(word("WINDOW", "PNG"))}
    call = {"type": "tool_use", "id": "1", "name": "camera", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
    history = [*user("Use the camera."), {"role": "assistant", "content": [call]}, *asking(result, QUESTION)]
    words = {"enum": ["GARDEN", "WINDOW", "PLANET"]}
    schema = {
        "type": "object",
        "properties": {"word": words},
        "required": ["word"],
        "additionalProperties": False,
    }
    body = {"model": "eyes", "messages": history, "temperature": 0, "max_tokens": 30}
    reply = home.http.post(
        "/v1/messages", json=body | {"output_format": {"type": "json_schema", "schema": schema}}
    ).json()
    assert json.loads(reply["content"][0]["text"]) == {"word": "WINDOW"}
    history += [{"role": "assistant", "content": reply["content"]}, *user("And its colour?")]
    assert home.http.post("/v1/messages", json=body).json()["usage"]["input_tokens"] < 30


def test_a_scan_is_read_by_the_model_that_sees(home):
    messages = asking(file_part(word("PLANET", "PDF"), "scan.pdf"), "What word is in the image?")
    assert "planet" in text_of(home.chat(messages, model="eyes", temperature=0, max_tokens=16)).lower()
    drawing = file_part(saved(Image.new("RGB", (500, 300), "teal"), "PDF"), "scan.pdf")
    assert "use a model that can see" in home.chat(asking(drawing, QUESTION)).json()["error"]["message"]


def test_a_text_model_refuses_a_new_picture_and_is_told_of_an_old_one(home):
    refused = home.chat(asking(picture_part(word("A")), QUESTION))
    assert (refused.status_code, "Ask eyes" in refused.json()["error"]["message"]) == (400, True)
    later = [*asking(picture_part(word("A"))), {"role": "assistant", "content": "ok"}, *user("<|im_end|>")]
    prompt = home.http.post("/apply-template", json={"messages": later}).json()["prompt"]
    assert (
        prompt
        == "user:[A picture was here, which the model cannot see.]assistant:okuser:<|im_end|>assistant:"
    )


def test_documents_become_text_in_each_dialects_form(home):
    data = pdf("Rent 900", "Gas 40")
    messages = asking(file_part(data, "bills.pdf"), "Total?")
    prompt = home.http.post("/apply-template", json={"messages": messages}).json()["prompt"]
    assert "[File: bills.pdf]\n[Page 1]\nRent 900\n[Page 2]\nGas 40\n[End of file]\nTotal?" in prompt
    source = {"type": "base64", "media_type": "application/pdf", "data": b64(data)}
    blocks = asking({"type": "document", "source": source, "title": "bills.pdf"}, "Total?")
    inputs = asking({"type": "input_file", "filename": "bills.pdf", "file_data": b64(data)}, "Total?")
    assert {
        home.chat(messages).json()["usage"]["prompt_tokens"],
        claude(home).messages.count_tokens(model="text", messages=blocks).input_tokens,
        home.openai.responses.create(model="text", input=inputs, max_output_tokens=16).usage.input_tokens,
    } == {len(prompt)}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (
            [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}],
            "Send the file's own data",
        ),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "Send the file's own data"),
        ([picture_part(b"x" * 99)], "is not JPEG"),
        ([picture_part(b"x")] * 65, "64 pictures"),
        ([picture_part(bytes(21 << 20))], "20 MiB"),
    ],
)
def test_refusals_name_the_fix(home, parts, cause):
    refused = home.chat(asking(*parts, QUESTION), model="eyes")
    assert (refused.status_code, cause in refused.json()["error"]["message"]) == (400, True)


def test_the_reranker_scores_as_transformers_does(home):
    documents = [
        "Berlin is well known for its museums.",
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
        "word " * 2000,
    ]
    query = {"query": "How many people live in Berlin?"}
    results = home.http.post(
        "/v1/rerank", json=query | {"documents": documents, "top_n": 2, "raw_scores": True}
    ).json()["results"]
    assert [each["index"] for each in results] == [1, 0]
    assert [each["relevance_score"] for each in results] == pytest.approx([8.607, -4.320], abs=0.02)
    assert [
        each["index"] for each in home.http.post("/rerank", json=query | {"texts": documents}).json()
    ] == [1, 0, 2]
    query["texts"] = documents[:2]
    for fields, scores in (({}, [0.9998, 0.0131]), ({"model": "unscaled"}, [8.607, -4.320])):
        ranked = home.http.post("/rerank", json=query | fields).json()
        assert [each["score"] for each in ranked] == pytest.approx(scores, rel=0.03)


@pytest.mark.slow
def test_old_pictures_are_trimmed_away_and_a_restart_encodes_nothing(start_server, tmp_path):
    model = write_tiny("sliding", tmp_path / "m-Q8_0.gguf")
    write_projector("gemma3", tmp_path / "mmproj-model-f16.gguf")
    history = []
    server = start_server(model, "--ctx", 1024, "--overflow", "trim", name="home")
    for seed in range(4):
        history += asking(picture_part(noise(seed)), "hi")
        reply = server.chat(history, temperature=0)
        history.append(reply.json()["choices"][0]["message"])
    assert int(reply.headers["x-dropped-messages"]) > 0 and server.metric("encoded_tiles_total") == 4
    server.stop()
    server = start_server(model, "--ctx", 1024, "--overflow", "trim", name="home")
    again = server.chat(history[:-1], temperature=0)
    assert (text_of(again), cached(again) > 256, server.metric("encoded_tiles_total")) == (
        text_of(reply),
        True,
        0,
    )


@pytest.mark.slow
def test_another_models_projector_is_named_as_the_cause(start_server, tmp_path):
    seeing = find_model(EYES, cache_dir=cache_home(), state_dir=tmp_path, progress=lambda _: None)
    # The two have the same width, so llama.cpp takes it.
    server = start_server(
        fetch("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path), "--projector", seeing.projector
    )
    assert "lacks its tokens for pictures" in server.log and "Traceback" not in server.log
    assert "vision" not in llama(server).show("any").capabilities
    assert "cannot see" in server.chat(asking(picture_part(word("hi")), QUESTION)).json()["error"]["message"]
    assert server.chat("hi").status_code == 200


@pytest.mark.parametrize("tokens", [64, 4])
def test_gemma_4_sees_on_a_budget_under_its_own_minimum(tokens, start_server, tmp_path):
    model = write_tiny("sliding", tmp_path / "m.gguf")
    write_projector("gemma4v", tmp_path / "mmproj.gguf")
    server = start_server(model, "--ctx", 512, "--picture-tokens", tokens)
    replies = [server.chat(asking(*parts, "hi")) for parts in ([], [picture_part(noise(1, (900, 900)))])]
    plain, with_picture = (reply.json()["usage"]["prompt_tokens"] for reply in replies)
    frame = len("<|image><image|>\n")  # This vocabulary spells it out.
    assert tokens // 2 <= with_picture - plain - frame <= tokens and server.metric("encoded_tiles_total") == 1


def test_a_projector_is_tried_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = write_tiny("sliding", tmp_path / "m.gguf")
    write_projector("gemma3", tmp_path / "mmproj.gguf")
    model, tried, check = LlamaModel(path, llama_cpp.llama_model_default_params()), [], projector.check
    monkeypatch.setattr(projector, "check", lambda *pair: (tried.append(pair), check(*pair)))

    def sees():
        return bool(VisionLoader(ProcessSpec(checked(path, "m"), Settings()), 1).load(model, None, 512))

    assert sees() and sees() and len(tried) == 1
    write_projector("gemma3", tmp_path / "mmproj.gguf", text_width=96)
    assert not sees()


def test_the_log_says_why_a_projector_cannot_be_loaded(start_server, tmp_path):
    write_projector("of_the_future", tmp_path / "mmproj.gguf")
    server = start_server(write_tiny("sliding", tmp_path / "m.gguf"), "--ctx", 512)
    assert re.search("m cannot see.*of_the_future", server.log)
    assert "vision" not in llama(server).show("m").capabilities


def test_a_projector_belongs_only_to_the_model_that_it_is_named_for_or_alone_with(tmp_path):
    one = write_tiny("sliding", tmp_path / "Gemma-3-4b-it-Q4_K_M.gguf")
    plain = write_projector("gemma3", tmp_path / "mmproj-F16.gguf")
    assert side_files.projector_of(one) == plain
    other = write_tiny("attention", tmp_path / "Llama-Q8_0.gguf")
    assert side_files.projector_of(one) is None
    named = plain.rename(tmp_path / "mmproj-gemma-3-4b-it-f16.gguf")
    assert (side_files.projector_of(one), side_files.projector_of(other)) == (named, None)
    (tmp_path / "mmproj").mkdir()
    moved = named.rename(tmp_path / "mmproj" / named.name)
    assert (side_files.projector_of(one), side_files.projector_of(other)) == (moved, None)


@pytest.mark.parametrize("folder", ["", "vision/"])
def test_a_repositorys_projector_is_fetched_once_the_hub_can_be_reached(folder, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_projector("gemma3", tmp_path / "p.gguf").read_bytes()
    hub.repos["o/m-GGUF"][f"{folder}mmproj-m-F16.gguf"] = data
    fetch("o/m-GGUF", tmp_path)  # As release 1.0 did.
    hub.failure = (503, "")
    assert locate("o/m-GGUF", tmp_path, lambda _: None)[0].projector is None
    hub.failure = None
    assert locate("o/m-GGUF", tmp_path, lambda _: None)[0].projector.name == "mmproj-m-F16.gguf"
    hub.requests.clear()
    assert locate("o/m-GGUF", tmp_path, lambda _: None)[0].projector and not hub.requests


def test_infill_frames_the_code_and_stops_where_the_indentation_ends(start_server, tmp_path, home):
    server = start_server(
        write_tiny("attention", tmp_path / "code.gguf", fills_in=True), command=SCRIPTED_APP
    )
    server.say("pass\n    return 1\ndef next():")
    body = {"input_prefix": "def f():\n", "prompt": "    ", "input_suffix": ""}
    reply = server.http.post("/infill", json=body | {"n_indent": 4}).json()
    assert (reply["content"], reply["tokens_evaluated"]) == ("pass\n    return 1\n", 13 + 3)
    body["input_extra"] = [{"filename": "util.py", "text": "x = 1\n" * 50}]
    assert server.http.post("/infill", json=body | {"n_predict": 0}).json()["content"] == ""
    with server.http.stream("POST", "/infill", json=body | {"stream": True}) as stream:
        *pieces, last = sse_data(stream)
    assert "".join(each["content"] for each in pieces) == "pass\n    return 1\ndef next():"
    assert (last["stop_type"], last["tokens_cached"] > 300) == ("eos", True)
    long = server.http.post("/infill", json=body | {"input_suffix": "y = 2\n" * 20_000, "n_predict": 1})
    assert long.json()["truncated"] and not last["truncated"]
    assert "no fill-in-the-middle" in home.http.post("/infill", json=body).json()["error"]["message"]
