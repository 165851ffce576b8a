"""What apps really send, and what the servers that they were written for take."""

import json

import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import Message, Tool, ToolCall
from hearthd.runtime.preparer import RequestPreparer
from tests.chat import kit
from tests.dialects.kit import CITY, TWO_CALLS, claude, llama
from tests.harness import sse_data, user

OK, NEXT = {"role": "assistant", "content": "Seen."}, {"role": "user", "content": "And now?"}
WEATHER = {"name": "weather", "parameters": CITY}


@pytest.mark.parametrize(
    ("route", "messages", "read"),
    [
        ("/api/chat", [{"role": "USER", "content": "Hi"}], [Message("user", "Hi")]),
        ("/api/chat", [{"role": "narrator", "content": "Hi"}], [Message("user", "narrator:\nHi")]),
        ("/api/chat", [{"role": "thinking", "content": "Hm."}, OK], [Message("assistant", "Seen.", "Hm.")]),
        (
            "/v1/chat/completions",
            [{"role": "Human", "content": ["a", {"text": "b"}]}],
            [Message("user", "a\nb")],
        ),
        (
            "/v1/chat/completions",
            [{"role": "tool", "content": {"on": True}}],
            [Message("tool", '{"on":true}')],
        ),
        ("/v1/chat/completions", [OK | {"reasoning": {"id": 1}}], [Message("assistant", "Seen.")]),
        (
            "/v1/chat/completions",
            [
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "sh", "input": "ls"}}],
                }
            ],
            [Message("assistant", tool_calls=(ToolCall("c", "sh", {"input": "ls"}),))],
        ),
        (
            "/v1/messages",
            [
                {
                    "role": "user",
                    "content": [
                        {
                            "type": "search_result",
                            "title": "T",
                            "source": "s",
                            "content": [{"type": "text", "text": "x"}],
                        }
                    ],
                }
            ],
            [Message("user", "T\ns\nx")],
        ),
        (
            "/v1/messages",
            [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "web_search_tool_result", "content": {"type": "error"}},
                        {"type": "text", "text": "x"},
                    ],
                }
            ],
            [Message("assistant", "x")],
        ),
    ],
)
def test_messages(faked, route, messages, read):
    faked.http.post(route, json={"messages": messages}).raise_for_status()
    assert list(faked.last_request().messages) == read


ODD = {
    "/v1/chat/completions": [
        {"type": "image_url", "image_url": {"url": "https://pictures.test/a.png"}},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        {"type": "file", "file": {"file_data": "data:application/pdf;base64,JVBERi0xLjQ="}},
    ],
    "/v1/messages": [
        {"type": "container_upload", "file_id": "f"},
        {"type": "image", "source": {"type": "file", "file_id": "f"}},
    ],
    "/v1/responses": [{"type": "input_file", "file_id": "f"}],
}


@pytest.mark.parametrize(("route", "part"), [(route, part) for route in ODD for part in ODD[route]])
def test_an_odd_item_is_refused_once_and_then_becomes_a_note(scripted, route, part):
    odd, name = {"role": "user", "content": [part]}, "input" if route == "/v1/responses" else "messages"
    replies = [
        scripted.http.post(route, json={name: history}) for history in ([odd], [odd, NEXT], [odd, OK, NEXT])
    ]
    assert [reply.status_code for reply in replies] == [400, 200, 200]
    if route == "/v1/chat/completions":
        assert (
            "was here, which the model cannot"
            in scripted.http.post("/apply-template", json={"messages": [odd, NEXT]}).text
        )


def test_allowed_tools_and_hosted_ones(faked):
    tools = [
        {"type": "function", "function": WEATHER},
        {"type": "function", "name": "flat"},
        {"type": "web_search"},
    ]
    faked.chat("Hi", tools=tools, tool_choice="any")
    assert ([tool.name for tool in faked.last_request().tools], faked.last_request().tool_choice) == (
        ["weather", "flat"],
        "required",
    )
    faked.chat(
        "Hi",
        tools=tools,
        tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}},
    )
    assert (faked.last_request().tools, faked.last_request().tool_choice) == (
        (Tool("weather", "", CITY),),
        "auto",
    )


def test_custom_tools_and_the_older_functions(scripted):
    create = scripted.openai.chat.completions.create
    scripted.say('<tool_call>\n{"name": "sh", "arguments": {"input": "ls \\"a\\""}}\n</tool_call>')
    tools = [{"type": "custom", "custom": {"name": "sh"}}]
    [call] = create(model="m", messages=user("Hi"), tools=tools).choices[0].message.tool_calls
    assert (call.type, call.custom.input) == ("custom", 'ls "a"')
    deltas = [
        event["choices"][0]["delta"]
        for event in sse_data(scripted.chat("Hi", tools=tools, stream=True, max_tokens=99))
    ]
    assert [delta["tool_calls"][0]["custom"]["input"] for delta in deltas if "tool_calls" in delta] == [
        'ls "a"'
    ]

    scripted.say(TWO_CALLS)
    [choice] = create(
        model="m", messages=user("Hi"), functions=[WEATHER], function_call={"name": "weather"}
    ).choices
    assert (choice.finish_reason, json.loads(choice.message.function_call.arguments)) == (
        "function_call",
        {"city": "Oslo"},
    )
    history = [
        *user("Hi"),
        choice.message.to_dict(),
        {"role": "function", "name": "weather", "content": "Rain"},
    ]
    assert (
        "<tool_response>\nRain"
        in scripted.http.post("/apply-template", json={"messages": history}).json()["prompt"]
    )


def test_several_prompts_in_one_completion(scripted):
    options = {"model": "m", "prompt": ["a", "bb"], "n": 2, "echo": True}
    whole = scripted.http.post("/v1/completions", json=options).json()
    texts = ["aHello.", "aHello.", "bbHello.", "bbHello."]
    assert [(each["index"], each["text"]) for each in whole["choices"]] == list(enumerate(texts))
    *chunks, last = sse_data(
        scripted.http.post(
            "/v1/completions", json=options | {"stream": True, "stream_options": {"include_usage": True}}
        )
    )
    assert [
        "".join(each["choices"][0]["text"] for each in chunks if each["choices"][0]["index"] == at)
        for at in range(4)
    ] == texts
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"] > 4 * len("Hello.")


def test_no_output_tokens_only_fills_the_cache(scripted):
    with claude(scripted) as client:
        first, second = (
            client.messages.create(model="m", max_tokens=most, messages=user("Warm " * 9)) for most in (0, 9)
        )
    assert (first.content, first.stop_reason, first.usage.output_tokens) == ([], "max_tokens", 0)
    assert second.usage.input_tokens == 1


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"template": "{{ .Prompt }}"}, "Hi {{"),
        (
            {"template": "[{{.System}}] \n{{- .Prompt }}={{ .Response }} end", "system": "Prompt"},
            "[Prompt]Hi {{=",
        ),
        ({"template": "{{ if .System }}{{ end }}{{ .Prompt }}"}, None),
        ({"template": "{{ .Prompt }}", "system": "It would be lost."}, None),
    ],
)
def test_ollamas_templates(faked, fields, prompt):
    reply = faked.http.post("/api/generate", json={"prompt": "Hi {{", **fields})
    assert (faked.last_request().prompt if reply.is_success else None) == prompt


def test_ollamas_context_carries_a_conversation(faked):
    with llama(faked) as client:
        first = client.generate("m", "Hé 🦔", system="Be brief.")
        *_, second = client.generate("m", "Again", context=first.context, stream=True)
    turns = [("system", "Be brief."), ("user", "Hé 🦔"), ("assistant", "Hello."), ("user", "Again")]
    assert faked.last_request().messages == tuple(Message(*turn) for turn in turns)
    assert len(second.context) > len(first.context)
    assert "Leave it out" in faked.http.post("/api/generate", json={"prompt": "Hi", "context": [1, 2]}).text


@pytest.mark.parametrize("result", [{"text": "sunny", "temp": 21}, [{"type": "light", "state": "on"}]])
def test_a_tools_own_data_is_not_taken_for_a_part(faked, result):
    messages = [{"role": "user", "content": "Hi"}, {"role": "tool", "tool_call_id": "1", "content": result}]
    body = {"messages": messages, "top_a": -1, "adaptive_decay": 1, "dynatemp_exponent": -1}
    faked.http.post("/v1/chat/completions", json=body).raise_for_status()
    assert json.loads(faked.last_request().messages[-1].content) == result


def test_ollama_and_kobold_take_numbers_out_of_range(faked):
    odd = {"top_p": 1.5, "temperature": -1, "repeat_penalty": 0}
    for route, body in (("/api/generate", {"options": odd}), ("/api/v1/generate", odd | {"max_length": 0})):
        faked.http.post(route, json={"prompt": "Hi", **body}).raise_for_status()
        assert faked.last_request().sampling.model_dump(exclude_unset=True) == {
            "top_p": 1,
            "temperature": 0,
            "repeat_penalty": 1,
        }


@pytest.mark.parametrize(
    ("option", "is_greedy"),
    [
        ({}, False),
        ({"top_a": 100}, True),
        ({"tfs": 1e-6}, True),
        ({"nsigma": 1e-3}, True),
        ({"temperature": 0.01, "smoothing_factor": 50}, True),
        ({"temperature": 0, "dynatemp_range": 50, "dynatemp_exponent": 0}, False),
        ({"temperature": 1, "adaptive_target": 1, "top_k": 2, "min_p": 0.999}, True),
        ({"top_p": 0.5, "temperature": 50, "sampler_order": [5, 2, 0]}, False),
        ({"min_p": 0.9, "temperature": 100, "temperature_last": False}, False),
        ({"min_p": 0.9, "temperature": 100, "sampler_priority": ["temperature", "min_p"]}, False),
        ({"min_p": 1}, True),
        ({"min_p": 1, "min_keep": 50}, False),
        ({"top_k": 1, "samplers": ["top_k", "temperature"]}, True),
        ({"top_k": 1, "samplers": ["temperature"]}, False),
    ],
)
def test_kobolds_samplers_change_what_is_picked(tiny_server, option, is_greedy):
    def text(**fields):
        body = {
            "prompt": "Once",
            "max_length": 24,
            "sampler_seed": 1,
            "top_k": 0,
            "top_p": 1,
            "min_p": 0,
            "temperature": 5,
        }
        return (
            tiny_server.http.post("/api/v1/generate", json=body | fields)
            .raise_for_status()
            .json()["results"][0]["text"]
        )

    assert (text(**option) == text(temperature=0)) == is_greedy


@pytest.mark.slow
def test_overflow_trim_covers_embeddings(start_server, tiny_model, embedding_model):
    server = start_server(tiny_model, "--embedding-model", embedding_model, "--overflow", "trim")
    body = {"input": "01.02. Groceries -23,45 EUR\n" * 80}
    assert server.http.post("/v1/embeddings", json=body).json()["usage"]["total_tokens"] == 512
    assert server.http.post("/v1/embeddings", json=body | {"truncate": False}).status_code == 400


def test_a_template_must_show_what_was_said_and_a_second_one_serves_tools():
    def preparer(template, **more):
        return RequestPreparer(kit.vocab("bytes"), template, context=9000, max_output=None, **more)

    with pytest.raises(HearthError, match=r"leaves .*an earlier question and an earlier answer out"):
        preparer("{{ messages[-1].content }}")
    both = preparer(
        "{% for m in messages %}PLAIN {{ m.content }}{% endfor %}", tool_template=kit.template(kit.QWEN25)
    )
    assert "PLAIN hi" in kit.prompt_text(both, kit.ask())
    assert "<|im_start|>" in kit.prompt_text(both, kit.ask(tools=(Tool("weather", "", CITY),)))
