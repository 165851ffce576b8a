"""What a program can see of a server and of the commands, as data that two releases can be compared by."""

import json
import re

from tests.harness import user

TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}}
CHAT = {"model": "any name", "messages": user("hi"), "temperature": 0}
CALLING = CHAT | {
    "tools": [{"type": "function", "function": TOOL}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
}
ANSWERS = {
    "/v1/chat/completions": CALLING | {"stream_options": {"include_usage": True}},
    "/chat/completions": CHAT | {"max_tokens": 2, "logprobs": True, "top_logprobs": 1},
    "/v1/completions": {"prompt": "hi", "max_tokens": 2, "temperature": 0},
    "/completions": {"prompt": [97], "max_tokens": 2, "temperature": 0},
    "/v1/responses": {"input": "hi", "max_output_tokens": 2, "temperature": 0},
    "/responses": {"input": "hi", "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    "/v1/messages": CHAT | {"max_tokens": 2},
    "/api/chat": CHAT | {"options": {"num_predict": 2, "temperature": 0}, "return_progress": True},
    "/api/generate": {
        "prompt": "hi",
        "options": {"num_predict": 2, "temperature": 0},
        "return_progress": True,
    },
}
POSTS = {
    "/v1/embeddings": {"input": "hi"},
    "/embeddings": {"input": ["hi"], "encoding_format": "base64"},
    "/api/embed": {"input": "hi"},
    "/api/embeddings": {"prompt": "hi"},
    "/v1/messages/count_tokens": CHAT,
    "/v1/responses/input_tokens": {"input": "hi"},
    "/api/v1/generate": {"prompt": "hi", "max_length": 2, "temperature": 0},
    "/api/extra/generate/stream": {"prompt": "hi", "max_length": 2, "temperature": 0},
    "/api/extra/tokencount": {"prompt": "hi"},
    "/api/show": {"model": "any name"},
    "/api/pull": {"model": "tiny"},
    "/tokenize": {"content": "hi"},
    "/detokenize": {"tokens": [97]},
    "/markdown": {"text": "*hi*"},
}
COMMANDS = ("", "key add", "key set", "key list", "key revoke", "usage", "cache clear", "doctor", "worker")


def fields(value, path=""):
    """The path and type of each value that is not null."""
    if isinstance(value, dict):
        # A model's own metadata has no fixed names.
        return {
            field for key, item in value.items() if "." not in key for field in fields(item, f"{path}.{key}")
        }
    if isinstance(value, list):
        return {field for item in value for field in fields(item, f"{path}[]")}
    return (
        set()
        if value is None
        else {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}
    )


def fields_of(reply):
    if reply.text.startswith("# HELP"):
        return set(re.findall(r"(?m)^# TYPE (hearthd_\w+ \w+)", reply.text))
    return {
        field
        for found in re.findall(r"(?m)^(?:data:|:)? *(\{.*)", reply.text)
        for field in fields(json.loads(found))
    }


def replies(server, routes, more_bodies=None):
    """The fields of each route's reply, with its status. Those that fail by design count too."""
    found = {}
    for route in routes:
        method, path = route.split()
        body = (ANSWERS | POSTS | (more_bodies or {})).get(path, {}) if method != "GET" else None
        if "<" in path:
            stored = server.http.post("/v1/responses", json=ANSWERS["/v1/responses"]).json()["id"]
            path = re.sub("<.*>", stored if "responses" in path else "any-name", path)
        for stream in (False, True) if path in ANSWERS else (None,):
            reply = server.http.request(
                method, path, json=body if stream is None else body | {"stream": stream}
            )
            outcome = "succeeds" if reply.is_success else "fails"
            found[route + " streamed" * bool(stream)] = sorted({outcome, *fields_of(reply)})
    return found
