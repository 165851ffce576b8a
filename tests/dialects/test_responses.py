import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from hearthd.api.stored_responses import ResponseStore, StoredResponse
from hearthd.errors import HearthError
from tests.dialects.kit import CITY, THOUGHT, TWO_CALLS, chat_prompt_tokens, events
from tests.harness import user

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}


def create(server, text="Hi", *, stream=False, **fields):
    if not stream:
        return server.openai.responses.create(model="x", input=text, **fields)
    with server.openai.responses.stream(model="x", input=text, **fields) as reading:
        return [*reading][-1].response


def count(server, text, **fields):
    return server.openai.responses.input_tokens.count(model="x", input=text, **fields).input_tokens


def post(server, headers=None, **body):
    return server.http.post("/v1/responses", json={"input": "Hi", **body}, headers=headers)


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_real_model_answers_with_true_usage(server, stream):
    question = "What is the capital of France?"
    response = create(server, question, stream=stream, temperature=0, max_output_tokens=12)
    assert "Paris" in response.output_text
    assert response.usage.input_tokens == count(server, question)
    assert response.usage.total_tokens == response.usage.input_tokens + response.usage.output_tokens


@both_ways
def test_a_real_model_makes_a_tool_round_trip(server, stream):
    choice = {"type": "function", "name": "weather"}
    first = create(server, "Is Oslo cold?", stream=stream, tools=[WEATHER], tool_choice=choice)
    [call] = first.output
    jsonschema.validate(json.loads(call.arguments), CITY)
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "It is 4 degrees."}]
    follow = {"previous_response_id": first.id, "tools": [WEATHER], "max_output_tokens": 2}
    second = create(server, result, stream=stream, **follow)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_text_format_parses(server):
    class Verdict(pydantic.BaseModel):
        warm: bool

    response = server.openai.responses.parse(model="x", input="Is ice warm?", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_events_have_the_sdks_types_and_order(scripted):
    scripted.say(THOUGHT + "Looking.\n" + TWO_CALLS)
    found = events(post(scripted, stream=True, tools=[WEATHER]))
    types = pydantic.TypeAdapter(ResponseStreamEvent)
    for number, (name, data) in enumerate(found):
        assert (types.validate_python(data).type, data["sequence_number"]) == (name, number)
    names = [name.removeprefix("response.") for name, _ in found if not name.endswith((".delta", "progress"))]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert names == [
        "created",
        *item("content_part.added", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.done", "content_part.done"),
        *item("function_call_arguments.done") * 2,
        "completed",
    ]
    assert any(data.get("prompt_total") for name, data in found if name == "response.in_progress")
    done = [data["item"] for name, data in found if name == "response.output_item.done"]
    assert done == found[-1][1]["response"]["output"]
    deltas = "".join(data["delta"] for name, data in found if name.endswith(".delta"))
    assert deltas == 'Hmm.Looking.{"city": "Oslo"}{"city": "Lima"}'


@both_ways
def test_the_output_limit_makes_it_incomplete(scripted, stream):
    response = create(scripted, stream=stream, max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("Hel", "incomplete")


def test_every_way_to_replay_an_answer_makes_the_same_prompt(scripted):
    scripted.say(THOUGHT + "Looking.\n" + TWO_CALLS)
    first = post(
        scripted, tools=[WEATHER], instructions="Gone.", include=["reasoning.encrypted_content"]
    ).json()
    assert Response.model_validate(first).usage.output_tokens_details.reasoning_tokens > 0
    thought, text, *calls = first["output"]
    results = [{"type": "function_call_output", "call_id": c["call_id"], "output": "cold"} for c in calls]
    answer = {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": "Hmm.",
        "tool_calls": [{"id": call["call_id"], "function": call} for call in calls],
    }
    plain = [{"role": "tool", "tool_call_id": call["call_id"], "content": "cold"} for call in calls]
    expected = chat_prompt_tokens(scripted, [*user("Hi"), answer, *plain])

    assert count(scripted, results, previous_response_id=first["id"]) == expected
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    untyped = [reference | {"type": None} for reference in references]
    for output in (first["output"], [sealed, text, *calls], references, untyped):
        assert count(scripted, [*user("Hi"), *output, *results]) == expected


def test_instructions_and_developer_items_are_kept(scripted):
    parts = [{"type": "input_text", "text": "two"}]
    items = [{"role": "developer", "content": parts}, *user("Hi"), {"role": "developer", "content": "three"}]
    plain = [{"role": "system", "content": "one\n\ntwo"}, *user("Hi"), {"role": "system", "content": "three"}]
    assert count(scripted, items, instructions="one") == chat_prompt_tokens(scripted, plain)


def test_a_chain_holds_every_turn(scripted):
    previous, messages = None, []
    for number in range(4):
        response = create(scripted, f"turn {number}", stream=bool(number % 2), previous_response_id=previous)
        messages += user(f"turn {number}")
        assert response.usage.input_tokens == chat_prompt_tokens(scripted, messages)
        messages.append({"role": "assistant", "content": "Hello."})
        previous = response.id


def test_stored_responses_are_private_and_can_be_deleted(scripted, other_key):
    stored, unstored = create(scripted), create(scripted, store=False)
    for identity, headers in [("resp_invented", None), (unstored.id, None), (stored.id, other_key)]:
        error = post(scripted, headers, previous_response_id=identity)
        assert (error.status_code, error.json()["error"]["code"]) == (400, "previous_response_not_found")
    path = f"/v1/responses/{stored.id}"
    assert scripted.http.get(path, headers=other_key).status_code == 404
    assert scripted.http.delete(path, headers=other_key).status_code == 404
    reference = [{"type": "item_reference", "id": stored.output[0].id}]
    assert post(scripted, other_key, input=reference).status_code == 404

    assert scripted.openai.responses.retrieve(stored.id) == stored
    later = create(scripted, previous_response_id=stored.id)
    scripted.openai.responses.delete(stored.id)
    with pytest.raises(openai.NotFoundError):
        scripted.openai.responses.retrieve(stored.id)
    assert post(scripted, previous_response_id=later.id).status_code == 400


def test_a_short_request_cannot_name_a_huge_conversation(scripted):
    scripted.say("y" * 1000)
    reference = {"type": "item_reference", "id": create(scripted).output[0].id}
    assert post(scripted, input=[reference] * 36_000).status_code == 413

    scripted.say("Hello.")
    unread = [{"type": "web_search_call", "action": "x" * (17 << 20)}, *user("Hi")]
    first = post(scripted, input=unread).json()["id"]
    second = post(scripted, input=unread, previous_response_id=first).json()["id"]
    assert post(scripted, previous_response_id=second).status_code == 413


def test_hosted_tools_are_skipped_and_logged(scripted):
    response = create(scripted, tools=[WEATHER, {"type": "web_search"}])
    assert response.usage.input_tokens == count(scripted, "Hi", tools=[WEATHER])
    assert "'web_search'" in scripted.log


def test_allowed_tools_hide_the_rest(scripted):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]}
    narrowed = count(scripted, "Hi", tools=[WEATHER, WEATHER | {"name": "other"}], tool_choice=choice)
    assert narrowed == count(scripted, "Hi", tools=[WEATHER])


@both_ways
def test_namespaces_and_custom_tools_come_back_as_they_were_offered(scripted, stream):
    scripted.say(
        '<tool_call>\n{"name": "sky__weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    )
    sky = {"type": "namespace", "name": "sky", "description": "Above", "tools": [WEATHER]}
    response = create(scripted, stream=stream, tools=[sky, {"type": "custom", "name": "patch"}])
    function, custom = response.output
    assert (function.type, function.namespace, function.name) == ("function_call", "sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")


def test_an_overflow_has_the_marks_that_apps_look_for(scripted):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(scripted, "x" * 3000, stream=True)
    assert refusal.value.code == "context_length_exceeded"  # Codex
    assert "context_length_exceeded" in refusal.value.body["message"]  # LangChain
    assert "This model's maximum context length is 2048 tokens" in str(refusal.value)  # LiteLLM


def test_truncation_drops_old_turns(scripted):
    items = [*user("x" * 3000), {"role": "assistant", "content": "Yes."}, *user("Hi")]
    response = post(scripted, input=items, truncation="auto")
    assert response.headers["x-dropped-messages"] == "2"


@pytest.mark.parametrize(
    "field",
    [
        {"background": True},
        {"conversation": "c"},
        {"prompt": {"id": "p"}},
        {"include": ["message.output_text.logprobs"]},
    ],
)
def test_what_cannot_be_done_is_refused_by_its_name(scripted, field):
    assert [post(scripted, **field).json()["error"]["param"]] == [*field]


def holds(store, owner, identity):
    try:
        return bool(store.chain(owner, identity))
    except HearthError:
        return False


@pytest.mark.parametrize(("size", "kept"), [(1, 10), (250, 4), (5000, 0)])
def test_the_store_is_bounded_in_count_and_bytes(size, kept):
    store = ResponseStore(most_bytes=1000, most_responses=10)
    for number in range(30):
        store.add("a", str(number), StoredResponse(None, b"", b"x" * size))
    assert [number for number in range(30) if holds(store, "a", str(number))] == [*range(30 - kept, 30)]


@pytest.mark.parametrize("size", [1, 600, 5000])
def test_a_flood_evicts_only_the_floods_own(size):
    store = ResponseStore(most_bytes=1000, most_responses=10)
    for number in range(4):
        store.add("quiet", str(number), StoredResponse(None, b"", b""))
    for number in range(50):
        store.add("loud", str(number), StoredResponse(None, b"", b"x" * size))
    assert all(holds(store, "quiet", str(number)) for number in range(4))


def test_a_live_chain_keeps_its_first_turn():
    store = ResponseStore(most_bytes=1000, most_responses=10)
    for number in range(6):
        store.add("a", f"chain{number}", StoredResponse(f"chain{number - 1}" if number else None, b"", b""))
        for other in range(3):
            store.add("a", f"other{number}.{other}", StoredResponse(None, b"", b""))
    assert len(store.chain("a", "chain5")) == 6
