"""Valid requests for every route, damaged at random. Nothing may give a 500, hang or end the process."""

import copy
import json
import os
import random

import pytest

from hearthd.protocol.requests import Sampling
from tests.harness import Server

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 0}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
HI = {"role": "user", "content": "hi"}
SAMPLING = Sampling(repeat_penalty=1.1, dry_multiplier=1, xtc_probability=0.5, seed=1).model_dump(mode="json")
SAMPLING["logit_bias"] = {"97": 1}
PARTS = [{"type": "text", "text": "hi"}]
CALLS = [{"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}]
ROUND_TRIP = [
    HI,
    {"role": "assistant", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "c", "content": "1"},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC = {
    "system": PARTS,
    "messages": [
        HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": PARTS}]},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "stop_sequences": ["x"],
    "max_tokens": 4,
    "stream": True,
}
KOBOLD = {
    "prompt": "hi",
    "memory": "m",
    "max_length": 4,
    "max_context_length": 99,
    "rep_pen": 1.1,
    "genkey": "k",
}
KOBOLD |= {"stop_sequence": ["x"], "banned_tokens": ["ab"], "custom_token_bans": "1,2", "sampler_seed": 3}
REQUESTS = [
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": PARTS}], "n": 2, **SAMPLING}),
    (
        "/v1/chat/completions",
        {"messages": ROUND_TRIP, "tools": TOOLS, "tool_choice": "required", "stream": True},
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [HI],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "chat_template_kwargs": {"enable_thinking": True},
            "top_logprobs": 2,
            "truncation": "auto",
        },
    ),
    (
        "/v1/completions",
        {"prompt": [97, 98], "grammar": "root ::= [a-z]+", "stop": ["x"], "logprobs": 1, **SAMPLING},
    ),
    ("/v1/messages", ANTHROPIC),
    ("/v1/messages/count_tokens", ANTHROPIC),
    (
        "/v1/responses",
        {
            "instructions": "be brief",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": "1"},
            ],
            "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "reasoning": {"effort": "low"},
            "stream": True,
        },
    ),
    ("/api/v1/generate", KOBOLD),
    ("/api/extra/generate/stream", KOBOLD),
    ("/api/extra/generate/check", {"genkey": "k"}),
    ("/api/extra/abort", {"genkey": "k"}),
    ("/api/extra/tokencount", {"prompt": "hi", "special": True}),
    (
        "/api/chat",
        {"model": "m", "messages": ROUND_TRIP, "tools": TOOLS, "think": False, "options": SAMPLING},
    ),
    (
        "/api/generate",
        {"model": "m", "prompt": "hi", "system": "s", "format": SCHEMA, "options": {"num_ctx": 99}},
    ),
    ("/api/show", {"model": "m"}),
    ("/api/embed", {"model": "m", "input": ["a", "b"], "truncate": True, "dimensions": 8}),
    ("/api/embeddings", {"model": "m", "prompt": "a"}),
    ("/v1/embeddings", {"input": ["a", "b"], "encoding_format": "base64", "dimensions": 8}),
    ("/tokenize", {"content": "hi", "add_special": True}),
    ("/detokenize", {"tokens": [1, 2]}),
    ("/markdown", {"text": "# hi $x$", "blocks": ["*a*"]}),
    (
        "/api/generate",
        {"prompt": "hi", "system": "s", "template": "{{ .System }} {{ .Prompt }}", "context": []},
    ),
    (
        "/v1/completions",
        {
            "prompt": ["a", "b"],
            "top_a": 0.1,
            "tfs": 0.9,
            "nsigma": 1,
            "smoothing_factor": 1,
            "dynatemp_range": 1,
            "adaptive_target": 0.5,
            "sampler_order": [5, 0],
        },
    ),
    (
        "/v1/chat/completions",
        {
            "messages": [HI],
            "json_schema": SCHEMA | {"dependencies": {"a": ["a"]}, "not": {"required": ["b"]}},
            "functions": [FUNCTION],
        },
    ),
    (
        "/chats",
        {
            "id": "c",
            "title": "t",
            "updated": 1,
            "leaf": "m",
            "messages": [{"id": "m", "created": 1, "files": [], "tokens": 1, **HI}],
        },
    ),
    (
        "/chats/c/answers",
        {
            "id": "a",
            "question": "q",
            "parent": "m",
            "content": "hi",
            "files": [],
            "model": "m",
            "resume": False,
        },
    ),
    ("/chats/c/read-ahead", {"parent": "m", "content": "hi", "files": [], "model": "m"}),
    ("PATCH /chats/c", {"title": "t", "leaf": "m"}),
    ("PATCH /me/preferences", {"system": "s", "temperature": 1, "length": 2, "model": "m"}),
    ("/me/keys", {"name": "phone", "link": "http://a.test/#key="}),
    ("/admin/keys", {"name": "new", "person": "", "admin": False, "link": "l"}),
    ("PATCH /admin/keys/other", {"tokens_per_day": 1, "expires": "1d", "background": True}),
    (
        "PATCH /admin/people/(api-key)",
        {
            "name": "(api-key)",
            "hours": "1am-2am",
            "models": ["tiny"],
            "storage": "1M",
            "system_prompt": "s",
            "max_parallel": 1,
        },
    ),
    ("/admin/models/load", {"model": "tiny"}),
]
NUMBERS = [0, -1, 1, 2, 0.5, 100, -100, 1e-45, 1e38, -1e308, 2**31 - 1, 2**31, 2**63, -(2**63) - 1, 10**30]
TEXTS = ["", " ", "\0", "\ud800", "🦔", "<|im_end|>", "{{ 1/0 }}", "a" * 3000, "-1", "1e999", "[", '"', "é"]
ODD = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [None], [{}], [0], [""], {"": None}, {"$ref": "#"}]


def places(node):
    for key in node.keys() if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damaged(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 2, 3])):
        if spots := list(places(body)):
            node, key = rng.choice(spots)
            alike = TEXTS if isinstance(node[key], str) else NUMBERS
            other, other_key = rng.choice(spots)
            node[key] = copy.deepcopy(rng.choice([rng.choice(ODD), rng.choice(alike), other[other_key]]))
            if rng.random() < 0.15:
                del node[key]
    data = json.dumps(body).encode()
    at = rng.randrange(len(data))
    return data if rng.random() < 0.95 else data[:at] + rng.randbytes(rng.randrange(3)) + data[at + 1 :]


@pytest.fixture(scope="module")
def target(tmp_path_factory, tiny_model, embedding_model):
    flags = "--max-tokens", 6, "--embedding-model", embedding_model
    server = Server(tmp_path_factory.mktemp("fuzz"), tiny_model, *flags)
    server.add_key("other")
    server.http.headers.update(server.add_key("admin", "--admin"))
    server.http.post("/chats", json={"id": "c", "messages": [{"id": "m", **HI}]})
    yield server
    assert server.stop() == 0


@pytest.mark.parametrize("number", range(len(REQUESTS)))
def test_damaged_requests(target, number):
    path, body = REQUESTS[number]
    method, _, path = path.rpartition(" ")
    assert target.http.request(method or "POST", path, json=body).status_code == 200
    rng = random.Random(number)
    for _ in range(int(os.environ.get("TEST_FUZZ_ROUNDS", "40"))):
        data = damaged(body, rng)
        known = len(target.log)
        response = target.http.request(method or "POST", path, content=data)
        assert response.status_code in (200, 400, 404, 409, 413), data[:2000]
        assert response.status_code == 200 or response.json()
        assert "ERROR" not in target.log[known:], data[:2000]
        assert not path.startswith("/chats") or target.http.get("/chats?q=hi").is_success
