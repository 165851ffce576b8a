import anthropic
import jsonschema
import pydantic
import pytest

from tests.dialects.kit import CITY, THOUGHT, TWO_CALLS, chat_prompt_tokens, claude, events
from tests.harness import user

WEATHER = {"name": "weather", "description": "Today's weather", "input_schema": CITY}
THINK = {"type": "adaptive"}


def create(server, text="Hi", *, stream=False, **fields):
    fields = {"model": "claude-x", "max_tokens": 200, "messages": user(text), **fields}
    with claude(server) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as reading:
            return reading.get_final_message()


def count(server, messages, **fields):
    with claude(server) as client:
        return client.messages.count_tokens(model="x", messages=messages, **fields).input_tokens


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_real_model_answers_with_true_usage(server, stream):
    question = "What is the capital of France?"
    message = create(server, question, stream=stream, max_tokens=12, extra_body={"temperature": 0})
    assert "Paris" in message.content[0].text
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count(server, user(question))
    assert 0 < message.usage.output_tokens <= 12


@both_ways
def test_a_real_model_makes_a_tool_round_trip(server, stream):
    choice = {"type": "tool", "name": "weather"}
    first = create(server, "Is Oslo cold?", stream=stream, tools=[WEATHER], tool_choice=choice)
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "weather")
    jsonschema.validate(call.input, CITY)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "It is 4 degrees."}
    messages = [*user("Is Oslo cold?"), {"role": "assistant", "content": first.content}, *user([result])]
    second = create(server, stream=stream, messages=messages, tools=[WEATHER], max_tokens=2)
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens
    assert second.usage.input_tokens > 0


def test_structured_output_parses(server):
    class Verdict(pydantic.BaseModel):
        warm: bool

    with claude(server) as client:
        message = client.messages.parse(
            model="x", max_tokens=30, messages=user("Is ice warm?"), output_format=Verdict
        )
    assert isinstance(message.parsed_output, Verdict)


@both_ways
@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "one two 🦔", "end_turn", None),
        ({"stop_sequences": ["zzz", "e tw"]}, "on", "stop_sequence", "e tw"),
        ({"max_tokens": 5}, "one t", "max_tokens", None),
    ],
)
def test_stop_reasons(scripted, stream, fields, text, reason, sequence):
    scripted.say("one two 🦔")
    message = create(scripted, stream=stream, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_a_full_context_has_its_own_stop_reason(scripted):
    scripted.say("y" * 200)
    assert create(scripted, "x" * 1950).stop_reason == "model_context_window_exceeded"


@both_ways
def test_thinking_text_and_calls_are_blocks(scripted, stream):
    scripted.say(THOUGHT + "Looking.\n" + TWO_CALLS)
    message = create(scripted, stream=stream, thinking=THINK, tools=[WEATHER], max_tokens=400)
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text) == ("Hmm.", "Looking.")
    assert thinking.signature
    assert (first.input, second.input) == ({"city": "Oslo"}, {"city": "Lima"})
    assert first.id != second.id


def test_stream_framing(scripted):
    scripted.say(THOUGHT + "Looking.\n" + TWO_CALLS)
    body = {"messages": user("Hi"), "stream": True, "thinking": THINK, "tools": [WEATHER]}
    found = events(scripted.http.post("/v1/messages?beta=true", json=body))
    assert all(name == data["type"] for name, data in found)
    assert any(name == "ping" and data["prompt_total"] for name, data in found)
    marks = [(name, data.get("index")) for name, data in found if name not in ("ping", "content_block_delta")]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert marks == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_thinking_is_off_unless_asked_for_and_keeps_its_budget(scripted):
    scripted.say("<think>\n" + "m" * 100 + "</think>Yes")
    assert "thinking" not in [block.type for block in create(scripted, max_tokens=30).content]
    budget = {"type": "enabled", "budget_tokens": 10}
    assert 0 < len(create(scripted, thinking=budget, max_tokens=60).content[0].thinking) <= 10


@pytest.mark.parametrize(
    ("choice", "calls"),
    [({"type": "none"}, 0), ({"type": "any", "disable_parallel_tool_use": True}, 1), ({"type": "any"}, 2)],
)
def test_tool_choice(scripted, choice, calls):
    scripted.say(TWO_CALLS)
    message = create(scripted, tools=[WEATHER], tool_choice=choice)
    assert sum(block.type == "tool_use" for block in message.content) == calls


def test_a_call_that_is_cut_short_has_empty_input(scripted):
    scripted.say(TWO_CALLS)
    message = create(scripted, tools=[WEATHER], max_tokens=TWO_CALLS.index("Oslo"))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_blocks_make_the_same_prompt_as_chat_messages(scripted):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    notes = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "notes"}}
    answer = [
        {"type": "thinking", "thinking": "Hmm.", "signature": "x"},
        text("Looking."),
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("down")], "is_error": True}
    blocks = [
        *user([text("red"), notes]),
        {"role": "assistant", "content": answer},
        *user([result, text("So?")]),
        {"role": "system", "content": "Late."},
    ]
    call = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    plain = [
        {"role": "system", "content": "One.\nTwo."},
        *user("red\nnotes"),
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: down"},
        *user("So?"),
        {"role": "system", "content": "Late."},
    ]
    assert count(scripted, blocks, system=[text("One."), text("Two.")]) == chat_prompt_tokens(scripted, plain)


@both_ways
def test_the_billing_line_does_not_spoil_the_cache(scripted, stream):
    def ask(stamp):
        billing = f"x-anthropic-billing-header: cc_version=2; cch={stamp};"
        system = [{"type": "text", "text": text} for text in (billing, f"{stream} word " * 100)]
        return create(scripted, system=system, stream=stream).usage

    assert ask("a5145").input_tokens > 900
    again = ask("b0000")
    assert again.cache_read_input_tokens > 900 and again.input_tokens < 20


def test_hosted_tools_are_skipped_and_logged(scripted):
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    assert count(scripted, user("Hi"), tools=[hosted]) == count(scripted, user("Hi"))
    assert "web_search_20250305" in scripted.log


@both_ways
def test_overflow_uses_the_words_that_claude_code_knows(scripted, stream):
    tokens = count(scripted, user("x" * 3000))
    with pytest.raises(
        anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 2048 maximum"
    ):
        create(scripted, "x" * 3000, stream=stream)


def test_the_sdk_lists_models_and_reads_a_refusal(scripted):
    with claude(scripted) as client:
        assert [model.type for model in client.models.list()] == ["model", "model"]
    with claude(scripted, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as refusal:
        client.models.list()
    assert refusal.value.body["type"] == "error"
