"""Input as people really send it, and input past the limits."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from hearthd import limits
from tests.harness import KEY, user, wait_until

BODY = {"messages": user("héllo"), "max_tokens": 5, "temperature": 0}
TEXT = json.dumps(BODY, ensure_ascii=False)
CHAT = "/v1/chat/completions"


def gist(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"], response.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (TEXT.encode("utf-8-sig"), "application/json"),
        (TEXT.encode("utf-16"), "application/json"),
        (TEXT.encode("utf-16-be"), "application/json"),
        (TEXT.encode("latin-1"), "application/json; charset=ISO-8859-1"),
        (TEXT.encode(), "application/x-www-form-urlencoded"),
        (json.dumps(BODY, indent=2).replace("\n", "\r\n").encode(), "text/plain"),
    ],
)
def test_encodings_and_content_types(tiny_server, content, content_type):
    response = tiny_server.http.post(CHAT, content=content, headers={"content-type": content_type})
    assert gist(response) == gist(tiny_server.http.post(CHAT, json=BODY))


def test_half_an_emoji_becomes_a_replacement_character(tiny_server):
    half = json.dumps(BODY | {"messages": user("cut \ud83e")})
    assert gist(tiny_server.http.post(CHAT, content=half)) == gist(
        tiny_server.http.post(CHAT, json=BODY | {"messages": user("cut \ufffd")})
    )


@pytest.mark.parametrize("path", [f"{CHAT}/", f"/v1{CHAT}", "/chat/completions", "/v1//chat/completions?x=1"])
def test_paths(tiny_server, path):
    assert gist(tiny_server.http.post(path, json=BODY)) == gist(tiny_server.http.post(CHAT, json=BODY))


def test_null_means_absent(tiny_server):
    nulls = dict.fromkeys(["stop", "seed", "top_p", "tools", "response_format", "n", "logit_bias", "stream"])
    assert gist(tiny_server.http.post(CHAT, json=BODY | nulls)) == gist(
        tiny_server.http.post(CHAT, json=BODY)
    )


def test_content_parts_and_developer_messages(tiny_server):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "blue"}]
    roles = ["developer", "user", "assistant", "user"]
    as_parts = tiny_server.chat([{"role": role, "content": parts} for role in roles], temperature=0)
    plain = [{"role": role, "content": "red\nblue"} for role in ["system", *roles[1:]]]
    assert gist(as_parts) == gist(tiny_server.chat(plain, temperature=0))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "robot"}]}, 400, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            400,
            "'input_audio' content",
        ),
        ({"messages": user("") * (limits.MESSAGES + 1)}, 400, str(limits.MESSAGES)),
        ({"temperature": -1}, 400, "temperature"),
        ({"seed": 1e30}, 400, "seed"),
        ({"logit_bias": {"99999": 1}}, 400, "99999"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": limits.CHOICES + 1}, 400, str(limits.CHOICES)),
        ({"stop": ["x"] * (limits.STOP_STRINGS + 1)}, 400, str(limits.STOP_STRINGS)),
        ({"tools": [{"function": {"name": "f"}}] * (limits.TOOLS + 1)}, 400, str(limits.TOOLS)),
        ({"response_format": {"type": "yaml"}}, 400, "response_format.type"),
        ({"extra": nested(limits.JSON_DEPTH)}, 400, "nested"),
        ({"extra": [[]] * limits.JSON_VALUES}, 413, "values"),
        ({"messages": user("x" * 7_000_000)}, 400, "maximum context length"),
        ({"messages": user("x" * limits.BODY_BYTES)}, 413, "MiB"),
    ],
)
def test_refusals_name_their_cause(tiny_server, fields, status, words):
    response = tiny_server.http.post(CHAT, json=BODY | fields)
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


def test_brackets_inside_text_are_not_nesting(tiny_server):
    extra = {"text": '\\"[{,' * limits.JSON_VALUES, "deep": nested(limits.JSON_DEPTH - 2)}
    assert tiny_server.chat("hi", extra=extra).status_code == 200


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b'{"a": 1,}', "line 1"),
        (b"[]", "object"),
        (b'{"a": NaN}', "JSON"),
        (b'"\xe9"', "UTF-8"),
    ],
)
def test_bodies_that_are_not_json_objects(tiny_server, content, words):
    response = tiny_server.http.post(CHAT, content=content)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(("method", "path", "status"), [("GET", "/nothing", 404), ("GET", CHAT, 405)])
def test_routing_errors_are_json(tiny_server, method, path, status):
    response = tiny_server.http.request(method, path)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_ids_that_would_crash_c_are_refused(tiny_server):
    for path, body in [("/detokenize", {"tokens": [-1]}), ("/v1/completions", {"prompt": [10**6]})]:
        assert "token id" in tiny_server.http.post(path, json=body).json()["error"]["message"]


def connect(server):
    url = urlsplit(server.url)
    return socket.create_connection((url.hostname, url.port), timeout=20)


def test_the_key_is_checked_before_the_body_is_read(tiny_server):
    with connect(tiny_server) as sock:
        sock.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: 2000000\r\n\r\n".encode())
        assert sock.recv(100).startswith(b"HTTP/1.1 401")


@pytest.fixture
def impatient(start_scripted):
    limits = {"HEADER_SECONDS": 0.5, "BODY_SECONDS": 0.5, "SEND_SECONDS": 0.5, "HEARTBEAT_SECONDS": 0.1}
    return start_scripted(env={"SCRIPT_LIMITS": json.dumps(limits)})


@pytest.mark.parametrize("start", ["x-slow: ", f"x-api-key: {KEY}\r\ncontent-length: 9999\r\n\r\n"])
@pytest.mark.slow
def test_a_trickling_sender_is_timed_out(impatient, start):
    with connect(impatient) as sock:
        sock.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\n{start}".encode())
        sock.settimeout(0.1)
        for _ in range(100):
            try:
                assert sock.recv(100).startswith(b"HTTP/1.1 408")
                return
            except TimeoutError:
                sock.sendall(b"x")
    pytest.fail("the connection was never timed out")


@pytest.mark.slow
def test_a_silent_answer_gets_heartbeats(impatient):
    impatient.say("a", delay=0.8)
    text = impatient.chat("hi", stream=True).text
    assert text.count('"prompt_done":21') > 3
    assert text.endswith("data: [DONE]\n\n")
    assert impatient.chat("hi").json()["choices"][0]["message"]["content"] == "a"


@pytest.mark.slow
def test_a_stalled_reader_is_dropped_and_holds_nobody_up(impatient):
    impatient.say("z" * 3000)
    body = json.dumps({"messages": user("hi"), "stream": True, "n": 4, "top_logprobs": 20})
    with connect(impatient) as sock:
        sock.sendall(
            f"POST {CHAT} HTTP/1.1\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert impatient.chat("other").status_code == 200
        impatient.wait_idle()
        assert impatient.chat("other", stream=True, max_tokens=2000).status_code == 200
        server, port = psutil.Process(impatient.process.pid), sock.getsockname()[1]
        wait_until(lambda: all(port not in each.raddr for each in server.net_connections("tcp")))
        received = b""
        with contextlib.suppress(ConnectionResetError):
            while data := sock.recv(1 << 20):
                received += data
    assert received.startswith(b"HTTP/1.1 200")
    assert b"[DONE]" not in received
