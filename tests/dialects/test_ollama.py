import json

import jsonschema
import ollama
import pytest

from tests.dialects.kit import CITY, THOUGHT, TWO_CALLS, chat_prompt_tokens, llama
from tests.harness import user

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
both_ways = pytest.mark.parametrize("stream", [False, True])


def call(server, route, stream=False, **fields):
    """The replies, as a list either way."""
    with llama(server) as client:
        result = getattr(client, route)("any", stream=stream, **fields)
        return list(result) if stream else [result]


@both_ways
def test_a_real_model_chats_and_generates_alike(server, stream):
    question, options = "What is the capital of France?", {"temperature": 0, "num_predict": 12}
    chat = call(server, "chat", stream, messages=user(question), options=options)
    generated = call(server, "generate", stream, prompt=question, options=options)
    assert "Paris" in "".join(part.message.content for part in chat)
    assert "Paris" in "".join(part.response for part in generated)
    assert [part.done for part in chat] == [False] * (len(chat) - 1) + [True]
    for last in (chat[-1], generated[-1]):
        assert last.prompt_eval_count == chat_prompt_tokens(server, question)
        assert 0 < last.eval_count <= 12
        assert 0 < last.eval_duration < last.total_duration


def test_a_format_is_enforced(server):
    [reply] = call(server, "chat", messages=user("Name a city."), format=CITY)
    jsonschema.validate(json.loads(reply.message.content), CITY)
    [reply] = call(server, "generate", prompt="Hi", format="json", options={"num_predict": 2})
    assert reply.response.startswith("{")


@both_ways
def test_logprobs(server, stream):
    fields = {"prompt": "One, two,", "raw": True, "options": {"num_predict": 3, "temperature": 0}}
    parts = call(server, "generate", stream, logprobs=stream or None, top_logprobs=2, **fields)
    entries = [entry for part in parts for entry in part.logprobs or []]
    assert "".join(entry.token for entry in entries) == "".join(part.response for part in parts)
    assert [len(entry.top_logprobs) for entry in entries] == [2, 2, 2]


@both_ways
def test_a_tool_round_trip_with_thinking(scripted, stream):
    scripted.say(THOUGHT + "Looking.\n" + TWO_CALLS)
    parts = call(scripted, "chat", stream, messages=user("Hi"), tools=[WEATHER], think=True)
    calls = [made for part in parts for made in part.message.tool_calls or []]
    assert [made.function.arguments for made in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    assert "".join(part.message.thinking or "" for part in parts) == "Hmm."
    assert "".join(part.message.content for part in parts) == "Looking."
    assert parts[-1].done_reason == "stop"

    scripted.say("Cold.")
    results = [{"role": "tool", "content": "4"}, {"role": "tool", "content": "20", "tool_name": "weather"}]
    answer = ollama.Message(role="assistant", thinking="Hmm.", tool_calls=calls)
    [reply] = call(scripted, "chat", messages=[*user("Hi"), answer, *results])
    plain = {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [made.model_dump() for made in calls]}
    assert reply.prompt_eval_count == chat_prompt_tokens(scripted, [*user("Hi"), plain, *results])


def test_a_call_that_is_cut_short_is_left_out(scripted):
    scripted.say(TWO_CALLS)
    options = {"num_predict": TWO_CALLS.index("Lima")}
    [reply] = call(scripted, "chat", messages=user("Hi"), tools=[WEATHER], options=options)
    assert (len(reply.message.tool_calls), reply.done_reason) == (1, "length")


def test_streaming_is_the_default_and_every_line_is_a_reply(scripted):
    body = {"messages": user("Hi"), "keep_alive": "-1s", "options": {"stop": ["lo"], "num_predict": -1}}
    response = scripted.http.post("/api/chat", content=json.dumps(body))
    assert response.headers["content-type"] == "application/x-ndjson"
    lines = [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]
    assert "".join(line["message"]["content"] for line in lines) == "Hel"
    assert [not line["message"]["content"] for line in lines] == [line["done"] for line in lines]
    assert '"prompt_total":' in scripted.http.post("/api/chat", json=body | {"return_progress": True}).text


def test_raw_skips_the_template(scripted):
    [raw] = call(scripted, "generate", prompt="Hi", raw=True)
    [dressed] = call(scripted, "generate", prompt="Hi", system="Be kind.")
    framed = scripted.http.post("/tokenize", json={"content": "Hi", "add_special": True}).json()["tokens"]
    assert raw.prompt_eval_count == len(framed)
    messages = [{"role": "system", "content": "Be kind."}, *user("Hi")]
    assert dressed.prompt_eval_count == chat_prompt_tokens(scripted, messages)


def test_num_ctx_matters_only_when_trimming(scripted):
    messages = [*user("x" * 500), {"role": "assistant", "content": "Yes."}, *user("Hi")]
    body = {"messages": messages, "stream": False, "options": {"num_ctx": 256}}
    assert scripted.http.post("/api/chat", json=body).json()["prompt_eval_count"] > 500
    assert scripted.http.post("/api/chat", json=body | {"truncate": True}).json()["prompt_eval_count"] < 256


@both_ways
def test_empty_input_loads_or_unloads(scripted, stream):
    assert call(scripted, "generate", stream)[0].done_reason == "load"
    assert call(scripted, "chat", stream, keep_alive=0)[0].done_reason == "unload"


@pytest.mark.parametrize("field", [{"context": [1]}, {"template": "x"}, {"suffix": "x"}])
def test_what_generate_cannot_do_is_refused(scripted, field):
    with pytest.raises(ollama.ResponseError, match=next(iter(field))):
        call(scripted, "generate", prompt="Hi", **field)


def test_a_modelfile_shows_the_limit_that_it_was_created_with(start_scripted):
    server = start_scripted()
    with ollama.Client(server.url, headers=server.add_key("owner", "--admin")) as client:
        client.create("brief", from_="tiny", parameters={"num_predict": 12})
        assert "PARAMETER num_predict 12" in client.show("brief").modelfile.splitlines()


def test_models_are_listed_and_shown(scripted):
    with llama(scripted) as client:
        chat, embedding = client.list().models
        assert chat.model == "tiny:latest" and chat.details.family == "llama" and chat.size > 0
        assert client.ps().models[0].context_length == 2048
        shown = client.show("tiny")
        assert shown.capabilities == ["completion", "tools", "thinking"]
        assert (shown.modelinfo["llama.context_length"], shown.parameters) == (2048, "num_ctx 2048")
        assert "tools" in shown.template and ".Suffix" not in shown.template
        shown = client.show(embedding.model)
        assert (shown.capabilities, shown.details.family) == (["embedding"], "bert")
    assert scripted.http.post("/api/show", json={"name": embedding.model}).json()["template"] == ""
    assert all(part.isdecimal() for part in scripted.http.get("/api/version").json()["version"].split("."))


def test_the_quantization_is_named(server):
    with llama(server) as client:
        assert client.list().models[0].details.quantization_level == "Q8_0"


def test_managing_models_says_what_to_do_instead(scripted):
    with llama(scripted) as client:
        assert client.pull("tiny").status == "success"
        with pytest.raises(ollama.ResponseError, match="model add"):
            client.push("a")
