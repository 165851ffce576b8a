"""The same wish, in each dialect's words, reaches the model as the same request."""

import pytest

from hearthd.protocol.requests import Message, Tool
from tests.dialects.kit import CITY
from tests.harness import user

SYSTEM = [{"role": "system", "content": "Be brief."}]
WEATHER = {"name": "weather", "description": "Today's."}
FUNCTION = {"type": "function", "function": WEATHER | {"parameters": CITY}}
SAMPLING = {"temperature": 0.25, "top_p": 0.5}
BODIES = {
    "/v1/chat/completions": {
        "messages": SYSTEM + user("Hi"),
        "max_tokens": 7,
        "tools": [FUNCTION],
        **SAMPLING,
    },
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": "Hi",
        "max_output_tokens": 7,
        "tools": [{"type": "function", "parameters": CITY, "strict": False, **WEATHER}],
        **SAMPLING,
    },
    "/v1/messages": {
        "system": "Be brief.",
        "messages": user("Hi"),
        "max_tokens": 7,
        "tools": [WEATHER | {"input_schema": CITY}],
        **SAMPLING,
    },
    "/api/chat": {
        "messages": SYSTEM + user("Hi"),
        "tools": [FUNCTION],
        "options": {"num_predict": 7, **SAMPLING},
    },
}


@pytest.mark.parametrize("route", BODIES)
def test_a_chat_with_a_tool(faked, route):
    assert "Hello." in faked.http.post(route, json=BODIES[route]).raise_for_status().text
    request = faked.last_request()
    assert request.messages == (Message("system", "Be brief."), Message("user", "Hi"))
    assert (request.max_tokens, request.tools) == (7, (Tool("weather", "Today's.", CITY),))
    # What a request leaves unset must stay so, for the model's own recommendations to apply.
    assert request.sampling.model_dump(exclude_unset=True) == SAMPLING


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"max_tokens": 7, "stop": "."}),
        ("/api/generate", {"raw": True, "options": {"num_predict": 7, "stop": ["."]}}),
        ("/api/v1/generate", {"max_length": 7, "stop_sequence": ["."]}),
    ],
)
def test_a_raw_prompt(faked, route, body):
    assert "Hello." in faked.http.post(route, json={"prompt": "Once", **body}).raise_for_status().text
    request = faked.last_request()
    assert (request.prompt, request.messages, request.max_tokens, request.stop) == ("Once", (), 7, (".",))
