import json
import select
import socket
from contextlib import ExitStack

import httpx
import numpy as np
import ollama
import openai
import pytest

from hearthd import limits
from tests.dialects.kit import llama
from tests.harness import wait_until

TEXTS = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Interest rates rose."]


def embed(server, texts, **fields):
    reply = server.openai.embeddings.create(model="x", input=texts, **fields)
    assert [entry.index for entry in reply.data] == [*range(len(reply.data))]
    return np.array([entry.embedding for entry in reply.data])


def test_vectors_have_length_one_and_mean_something(scripted):
    cat, kitten, rates = vectors = embed(scripted, TEXTS)
    assert vectors.shape == (3, 384)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1)
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_every_route_and_encoding_agrees(scripted):
    expected = embed(scripted, TEXTS[0])[0]  # The SDK asks for base64.
    with llama(scripted) as client:
        many = client.embed("x", TEXTS[0])
        one = client.embeddings("x", TEXTS[0]).embedding
    for vector in (embed(scripted, TEXTS[0], encoding_format="float")[0], many.embeddings[0], one):
        assert vector == pytest.approx(expected, abs=1e-6)
    assert many.prompt_eval_count == 9  # Seven, and the two that frame them.


def test_order_holds_across_batches(scripted):
    vectors, alone = embed(scripted, TEXTS * 15), embed(scripted, TEXTS)
    assert (vectors * np.tile(alone, (15, 1))).sum(axis=1).min() > 0.999


def test_dimensions_cut_and_normalise(scripted):
    start = embed(scripted, "Hi")[0, :16]
    assert embed(scripted, "Hi", dimensions=16)[0] == pytest.approx(start / np.linalg.norm(start), abs=1e-6)


@pytest.mark.parametrize(
    ("texts", "fields", "words"),
    [
        (["ok", "word " * 700], {}, "is 512 tokens. However, input 1 has 702 tokens"),
        ("word " * 1_000_000, {}, "input 0 has 5000000 characters"),
        ([[1, 2]], {}, "check_embedding_ctx_length"),
        ([], {}, "input is empty"),
        ("Hi", {"dimensions": 385}, "384 dimensions"),
    ],
    ids=["long", "huge", "ids", "none", "wide"],
)
def test_refusals(scripted, texts, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        embed(scripted, texts, **fields)


def test_ollamas_route_cuts_long_input_unless_told_not_to(scripted):
    with llama(scripted) as client:
        with pytest.raises(ollama.ResponseError, match="truncate"):
            client.embed("x", "word " * 700, truncate=False)
        cut = client.embed("x", "word " * 700)
    assert cut.prompt_eval_count == 512
    assert cut.embeddings[0] == pytest.approx(embed(scripted, "word " * 510)[0], abs=1e-6)


@pytest.mark.parametrize("route", ["/v1/embeddings", "/api/embed", "/api/embeddings"])
def test_a_missing_model_names_its_flag(tiny_server, route):
    response = tiny_server.http.post(route, json={"input": "Hi", "prompt": "Hi"})
    assert response.status_code == 400 and "--embedding-model" in response.text


def begin(server, key, texts):
    """A connection whose request is left to run."""
    body = json.dumps({"input": texts})
    lines = ["POST /v1/embeddings HTTP/1.1", f"authorization: {key['authorization']}"]
    lines += [f"content-length: {len(body)}", "", body]
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port))
    connection.sendall("\r\n".join(lines).encode())
    return connection


def test_one_key_cannot_pile_up_work_without_end(scripted, other_key):
    with ExitStack() as stack:
        with ExitStack() as frozen:  # Or the first could finish before the last has connected.
            for process in scripted.model_processes():
                process.suspend()
                frozen.callback(process.resume)
            connections = [
                stack.enter_context(begin(scripted, other_key, ["Hi"] * 2048))
                for _ in range(limits.SMALL_REQUESTS + 1)
            ]
            [refused], _, _ = select.select(connections, [], [], 20)
        assert refused.recv(12) == b"HTTP/1.1 503"
        assert len(embed(scripted, "Hi")) == 1
    wait_until(lambda: scripted.http.post("/api/embed", json={"input": "Hi"}, headers=other_key).is_success)


def test_others_get_turns_and_a_disconnect_stops_the_work(scripted):
    key = scripted.add_key("indexer", "--max-parallel", 1)

    def small():
        return scripted.http.post("/v1/embeddings", json={"input": "Hi"}, headers=key).status_code

    def counted():
        rows = json.loads(scripted.cli("usage", "--json").stdout)
        return sum(row["prompt_tokens"] for row in rows if row["name"] == "indexer")

    with begin(scripted, key, ["word " * 98] * 2000):  # Minutes of work.
        for _ in range(3):
            assert scripted.chat("Hi").status_code == 200
            assert len(embed(scripted, "Hi")) == 1
        assert small() == 429
    wait_until(lambda: small() == 200)
    assert wait_until(counted) < 100_000
