"""What the dialects' tests share."""

import json

import anthropic
import ollama

from tests.harness import KEY

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
THOUGHT = "<think>\nHmm.\n</think>\n\n"
TWO_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>'
)


def claude(server, key=KEY):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def llama(server, key=KEY):
    return ollama.Client(server.url, headers={"authorization": f"Bearer {key}"}, trust_env=False)


def events(response):
    """Each event's name and JSON. Nothing else may be in the stream."""
    assert response.status_code == 200, response.text
    assert response.text.endswith("\n\n")
    found = []
    for frame in response.text.split("\n\n")[:-1]:
        name, data = frame.split("\n")
        assert name.startswith("event: ") and data.startswith("data: ")
        found.append((name[7:], json.loads(data[6:])))
    return found


def chat_prompt_tokens(server, messages, **fields):
    """With one token a byte, equal counts show that two dialects built the same prompt."""
    response = server.chat(messages, max_tokens=1, **fields)
    assert response.status_code == 200, response.text
    return response.json()["usage"]["prompt_tokens"]
