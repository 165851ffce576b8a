"""Every failure, in each dialect's own shape."""

import json
import re

import pytest

from hearthd.protocol.updates import Text
from tests.fake_model import HELLO
from tests.harness import user


def openai_message(body):
    assert body["error"].keys() >= {"type", "param", "code"}
    return body["error"]["message"]


def anthropic_message(body):
    assert body["type"] == "error" and body["error"]["type"].endswith("_error")
    return body["error"]["message"]


def ollama_message(body):
    assert isinstance(body["error"], str)
    return body["error"]


def kobold_message(body):
    assert body["detail"]["type"]
    return body["detail"]["msg"]


ROUTES = {
    "/v1/messages": (anthropic_message, lambda text: {"messages": user(text)}),
    "/v1/responses": (openai_message, lambda text: {"input": text}),
    "/api/chat": (ollama_message, lambda text: {"messages": user(text)}),
    "/api/generate": (ollama_message, lambda text: {"prompt": text}),
    "/api/extra/generate/stream": (kobold_message, lambda text: {"memory": text, "prompt": ""}),
}
each_route = pytest.mark.parametrize("route", ROUTES)


def streamed(route, text="Hi"):
    return {"stream": True, **ROUTES[route][1](text)}


def refusal(route, response, status):
    assert response.status_code == status, response.text
    return ROUTES[route][0](response.json())


@each_route
def test_refusals_come_before_the_stream(scripted, route):
    post = scripted.http.post
    assert "2048" in refusal(route, post(route, json=streamed(route, "x" * 3000)), 400)
    assert "JSON" in refusal(route, post(route, content="{"), 400)
    assert "key" in refusal(route, post(route, json=streamed(route), headers={"authorization": ""}), 401)
    assert "route" in refusal(route, post(f"{route}/no/such", json={}), 404)


@each_route
def test_null_means_absent(faked, route):
    names = "stop stop_sequence stop_sequences seed temperature max_tokens max_output_tokens num_predict"
    nulls = dict.fromkeys(f"{names} system instructions tools tool_choice format text thinking".split())
    response = faked.http.post(route, json={**nulls, "options": nulls, **streamed(route)})
    assert response.status_code == 200, response.text
    assert "error" not in response.text.replace('"error":null', "")


@pytest.mark.parametrize("kind", ["text", "json_object"])
def test_a_format_without_a_schema_does_not_hide_json_schema(scripted, kind):
    response = scripted.chat("Hi", response_format={"type": kind}, json_schema={"const": 7}, max_tokens=9)
    assert response.json()["choices"][0]["message"]["content"].strip() == "7"


def test_a_keys_limit(scripted):
    key = scripted.add_key("slow", "--requests-per-minute", 1)
    assert scripted.http.post("/v1/embeddings", json={"input": "Hi"}, headers=key).status_code == 200
    for route in ROUTES:
        response = scripted.http.post(route, json=streamed(route), headers=key)
        assert "a minute" in refusal(route, response, 429)
        assert int(response.headers["retry-after"]) > 0


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v1/messages",
            {"messages": user([{"type": "image", "source": {"type": "base64", "data": "AA=="}}])},
        ),
        ("/v1/messages", {"messages": user([{"type": "tool_result", "content": [{"type": "video"}]}])}),
        ("/v1/responses", {"input": user([{"type": "input_image", "image_url": "data:,"}])}),
        ("/api/chat", {"messages": [{"role": "user", "images": ["AA=="]}]}),
        ("/api/generate", {"prompt": "Hi", "images": ["AA=="]}),
        ("/api/extra/generate/stream", {"prompt": "Hi", "audio": ["AA=="]}),
    ],
)
def test_media_that_the_model_cannot_read_is_refused(faked, route, body):
    message = refusal(route, faked.http.post(route, json=body), 400)
    assert re.search(r"reads (only )?text|cannot read '\w+' content", message)


@each_route
def test_a_crash_ends_a_stream_with_the_dialects_error_event(faked, route):
    assert faked.chat("Hi").status_code == 200  # So that this crash is not a second one in a row.
    faked.play(Text("Half an ans"), "crash")
    text = faked.http.post(route, json=streamed(route)).raise_for_status().text
    last = json.loads(text.strip().splitlines()[-1].removeprefix("data: "))
    assert "Half an ans" in text
    message = last["response"]["error"]["message"] if route == "/v1/responses" else ROUTES[route][0](last)
    assert "process ended" in message
    faked.play(*HELLO)
    assert "Hello." in faked.http.post(route, json=streamed(route)).text


def test_a_busy_server_and_a_stream_that_fails(start_scripted):
    server = start_scripted("--parallel", 1, "--queue", len(ROUTES) - 1)
    server.say("y" * 500, delay=0.05)
    streams = {
        route: server.http.send(
            server.http.build_request("POST", route, json=streamed(route) | {"return_progress": True}),
            stream=True,
        )
        for route in ROUTES
    }
    for route in ROUTES:
        assert "busy" in refusal(route, server.http.post(route, json=streamed(route)), 503)
    server.process.terminate()
    for place, (route, stream) in enumerate(streams.items()):
        lines = [line.removeprefix("data: ") for line in stream.iter_lines()]
        *earlier, last = [json.loads(line) for line in lines if line.startswith("{")]
        assert not place or any(data.get("queue_position") for data in earlier)
        if route == "/v1/responses":
            assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
        else:
            assert "shutting down" in ROUTES[route][0](last)
