"""llama-server's own routes, and what else editors and agents send."""

import gguf
import httpx
import pytest

from hearthd.runtime.llama.vocab import Vocab
from scripts import native
from tests.dialects.kit import llama
from tests.harness import sse_data, user
from tests.hosting.thin import loader_for
from tests.pictures.kit import b64, noise
from tests.tiny_models import write_tiny


def test_completion_and_props_have_llama_servers_shapes(server):
    body = {"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
    whole = server.http.post("/completion", json=body).json()
    assert "Paris" in whole["content"] and (whole["stop_type"], whole["tokens_predicted"]) == ("limit", 4)
    events = list(sse_data(server.http.post("/completion", json=body | {"stream": True})))
    assert "".join(each["content"] for each in events) == whole["content"] and events[-1]["stop"]
    chosen = server.http.post("/completion", json=body | {"json_schema": {"enum": [7]}}).json()
    assert chosen["content"].strip() == "7"
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 2048 and "im_start" in props["chat_template"]


def test_infill_finds_the_code_model_and_embedding_has_its_shape(
    start_server, tiny_model, embedding_model, tmp_path
):
    coder = write_tiny("attention", tmp_path / "coder.gguf", fills_in=True)
    server = start_server(coder, "--model", tiny_model, "--embedding-model", embedding_model)
    assert server.chat("hi").json()["model"] == "tiny"
    assert (
        server.http.post("/infill", json={"input_prefix": "def ", "n_predict": 2}).json()["model"] == "coder"
    )
    [row] = server.http.post("/embedding", json={"content": "hi"}).json()
    assert (row["index"], len(row["embedding"][0])) == (0, 384)


def test_a_tools_picture_before_a_new_message_becomes_a_note(tiny_server):
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{b64(noise(0))}"}
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    items = [*user("Look."), call, {"type": "function_call_output", "call_id": "c", "output": [picture]}]

    def status(items):
        return tiny_server.http.post(
            "/v1/responses", json={"input": items, "max_output_tokens": 2}
        ).status_code

    assert (status(items), status([*items, *user("Go on.")])) == (400, 200)


def test_generate_with_a_template_gives_a_context_that_goes_on(tiny_server):
    asked = {"model": "tiny", "template": "Q:{{ .Prompt }} A:", "options": {"num_predict": 3}}
    first = llama(tiny_server).generate(prompt="one", **asked)
    second = llama(tiny_server).generate(prompt="two", context=first.context, **asked)
    assert second.prompt_eval_count == 2 * first.prompt_eval_count + 3
    assert llama(tiny_server).generate(prompt="one", raw=True, **asked).context is None


def test_the_log_says_why_the_ollama_command_is_refused(tiny_server):
    httpx.get(f"{tiny_server.url}/api/tags", headers={"user-agent": "ollama/0.24.0"}, trust_env=False)
    assert "--trust-network" in tiny_server.log


@pytest.mark.slow
def test_an_old_llama_3_file_gets_its_way_of_splitting_words(tmp_path, monkeypatch):
    def vocabulary(writer, *_):
        for key, field in fields.items():
            if key.startswith("tokenizer.") and key != "tokenizer.ggml.pre":
                writer.add_key_value(key, field.contents(), *field.types)

    fields = gguf.GGUFReader(
        native.source_tree() / "vendor/llama.cpp/models/ggml-vocab-llama-bpe.gguf"
    ).fields
    monkeypatch.setattr("tests.tiny_models._vocabulary", vocabulary)
    monkeypatch.setattr("tests.tiny_models.VOCAB_SIZE", 128256)
    loader = loader_for(write_tiny("attention", tmp_path / "old.gguf"), 1 << 40, ctx=512)
    vocab = Vocab(loader.placement.dry_load(loader.plan.layout))
    assert [vocab.detokenize([each]) for each in vocab.tokenize("I'm 1234", special=False)] == [
        "I",
        "'m",
        " ",
        "123",
        "4",
    ]


def test_n_predict_0_only_fills_the_cache_in_a_chat_too(tiny_server):
    text = "Only read this, and write nothing."
    reply = tiny_server.chat(text, max_tokens=None, n_predict=0).json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("", 0)
    usage = tiny_server.chat(text).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
