"""Constraints, tools, reasoning and trimming through the official client, on the real model."""

import json

import jsonschema
import openai
import pytest

from tests.chat import kit
from tests.harness import user

CITY = {"enum": ["Paris", "Oslo"]}
WEATHER = {
    "type": "object",
    "properties": {"city": CITY},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}},
    {"type": "function", "function": {"name": "time", "description": None, "strict": True}},
]


def create(server, text="Hello", **fields):
    fields = {"messages": user(text), "max_tokens": 48, "temperature": 0, **fields}
    return server.openai.chat.completions.create(model="any", **fields)


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {"enum": ["up", "down"]},
    {"type": "object", "properties": {"a": SHORT, "b": {"type": "boolean"}}, "required": ["a", "b"]},
    {
        "type": "array",
        "items": {"type": "integer", "minimum": -9, "maximum": 99},
        "minItems": 2,
        "maxItems": 3,
    },
    {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}]},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_hot_samples_validate(server, schema):
    reply = create(server, response_format=fitting(schema), temperature=2, seed=1, n=3, stop=['"', ","])
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)


def test_a_schema_holds_when_forced_tokens_are_sampled_for_their_logprobs(server):
    choice = create(server, response_format=fitting(WEATHER), logprobs=True).choices[0]
    jsonschema.validate(json.loads(choice.message.content), WEATHER)
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_a_grammar_streams_whole_characters(server):
    grammar = {"grammar": 'root ::= "🦔 鱻 🧪"'}
    chunks = create(server, extra_body=grammar, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "🦔 鱻 🧪"
    assert create(server, extra_body=grammar).choices[0].message.content == "🦔 鱻 🧪"


def test_a_bad_grammar_is_refused_beside_a_running_stream(server):
    running = create(server, extra_body={"grammar": "root ::= [a-z ]{1000}"}, max_tokens=24, stream=True)
    next(running)
    for grammar in ('start ::= "a"', "root ::= (", "root ::= missing"):
        with pytest.raises(openai.BadRequestError, match="grammar"):
            create(server, extra_body={"grammar": grammar}, stream=True)
    assert list(running)[-1].choices[0].finish_reason == "length"


def test_a_model_that_knows_no_tools_makes_a_call_and_reads_its_result(server):
    messages = user("What is the weather in Oslo?")
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with server.openai.chat.completions.stream(
        model="any", messages=messages, max_tokens=48, **options
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    function = {"name": call.function.name, "arguments": call.function.arguments}
    messages.append(
        {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]}
    )
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Snow"})
    reply = create(server, messages=messages, tools=TOOLS, max_tokens=2)
    assert reply.usage.prompt_tokens_details.cached_tokens > 100


def test_tool_choice(server):
    named = create(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}})
    calls = named.choices[0].message.tool_calls
    assert [(call.function.name, call.function.arguments) for call in calls] == [("time", "{}")]
    message = create(server, tools=TOOLS, tool_choice="none", max_tokens=4).choices[0].message
    assert message.content and not message.tool_calls


def test_two_calls_stream_with_their_own_index_and_id(start_scripted):
    server = start_scripted("--ctx", 2048)
    calls = [{"name": "weather", "arguments": {"city": city}} for city in CITY["enum"]]
    server.say("Wait.\n" + "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls))
    with server.openai.chat.completions.stream(model="any", messages=user("Hi"), tools=TOOLS) as stream:
        choice = stream.get_final_completion().choices[0]
    made = choice.message.tool_calls
    assert [json.loads(call.function.arguments) for call in made] == [call["arguments"] for call in calls]
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls") and made[0].id != made[
        1
    ].id


def test_a_thinking_template_reasons_first_and_then_fits_the_schema(start_server, real_model):
    template = kit.llama_cpp_tree() / "models" / "templates" / f"{kit.QWEN35}.jinja"
    server = start_server(real_model, "--ctx", 512, "--chat-template-file", template)
    options = {"response_format": fitting(WEATHER), "extra_body": {"thinking_budget": 8}}
    message = create(server, "Name a city.", **options).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in create(server, "Name a city.", stream=True, **options)]
    streamed = [
        "".join(getattr(d, key, None) or "" for d in deltas) for key in ("reasoning_content", "content")
    ]
    for reasoning, content in ((message.reasoning_content, message.content), streamed):
        assert reasoning and "</think>" not in reasoning
        jsonschema.validate(json.loads(content), WEATHER)


def test_the_turns_after_a_trim_hit_the_cache(start_server, tiny_model):
    server = start_server(tiny_model, "--ctx", 1024, "--overflow", "trim")
    messages, hits = [{"role": "system", "content": "Rules."}], []
    for turn in range(40):
        messages += user(f"Question {turn}?")
        usage = create(server, messages=messages, max_tokens=1).usage
        messages.append({"role": "assistant", "content": f"Answer {turn}."})
        hits.append(usage.prompt_tokens_details.cached_tokens > usage.prompt_tokens / 2)
    assert sum(hits[20:]) >= 15
