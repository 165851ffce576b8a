"""What reasoning models do, as each dialect's client sees it."""

import pytest

from tests.chat import kit
from tests.dialects.kit import CITY, claude, llama
from tests.harness import SCRIPTED_APP, Server, user

FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, tiny_model):
    """A scripted model with the template of Qwen3.5, which opens the thought itself."""
    (template := tmp_path_factory.mktemp("qwen") / "qwen.jinja").write_text(kit.template(kit.QWEN35))
    flags = ("--chat-template-file", template, "--ctx", 4096)
    running = Server(template.parent, tiny_model, *flags, command=SCRIPTED_APP)
    yield running
    assert running.stop() == 0


def chat_completions(server, stream, required):
    fields = {"model": "any", "messages": user("Hi"), "tools": TOOLS}
    fields["tool_choice"] = "required" if required else "auto"
    if stream:
        deltas = [
            chunk.choices[0].delta for chunk in server.openai.chat.completions.create(**fields, stream=True)
        ]
    else:
        deltas = [server.openai.chat.completions.create(**fields).choices[0].message]
    calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
    return "".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas), calls


def responses(server, stream, required):
    fields = {"model": "any", "input": "Hi", "tools": [{"type": "function", **FUNCTION}]}
    fields["tool_choice"] = "required" if required else "auto"
    reply = server.openai.responses.create(**fields, stream=stream)
    thought, *calls = (list(reply)[-1].response if stream else reply).output
    return thought.content[0].text, calls


def messages(server, stream, required):
    fields = {
        "model": "any",
        "messages": user("Hi"),
        "max_tokens": 500,
        "tools": [{"name": "weather", "input_schema": CITY}],
        "tool_choice": {"type": "any" if required else "auto"},
        "thinking": {"type": "enabled", "budget_tokens": 100},
    }
    if stream:
        with claude(server).messages.stream(**fields) as events:
            reply = events.get_final_message()
    else:
        reply = claude(server).messages.create(**fields)
    assert reply.stop_reason == "tool_use"
    return reply.content[0].thinking, reply.content[1:]


def ollama_chat(server, stream, _):
    reply = llama(server).chat("any", user("Hi"), tools=TOOLS, think=True, stream=stream)
    parts = [part.message for part in (reply if stream else [reply])]
    calls = [call.function for part in parts for call in part.tool_calls or ()]
    return "".join(part.thinking or "" for part in parts), calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dialect", "required"),
    [
        *((each, required) for each in (chat_completions, responses, messages) for required in (False, True)),
        (ollama_chat, False),  # It has no tool_choice.
    ],
)
def test_calls_that_begin_inside_a_thought_arrive(dialect, required, stream, qwen):
    call = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"
    qwen.say(f"I will.\n{call.format('Oslo')}\n{call.format('Lima')}")
    reasoning, calls = dialect(qwen, stream, required)
    assert (reasoning, [call.name for call in calls if call.name]) == ("I will.", ["weather", "weather"])


def test_an_effort_that_the_template_lacks_is_served_at_the_nearest(start_scripted, tmp_path):
    """As Qwen3.8's does, this template knows three levels, and checks them only while it thinks."""
    (template := tmp_path / "three.jinja").write_text(
        "{% if enable_thinking %}{% set size = {'low': 100, 'medium': 200, 'xhigh': 300}[reasoning_effort] %}"
        "{{ '.' * size if size else raise_exception('No such effort.') }}{% endif %}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    server = start_scripted("--chat-template-file", template, "--ctx", 1024)
    server.say("Hello.")
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    replies = [server.chat("Hi", reasoning_effort=effort).json() for effort in efforts]
    assert [reply["usage"]["prompt_tokens"] // 100 for reply in replies] == [0, 1, 1, 2, 3, 3, 3]
    thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    reply = claude(server).messages.create(
        model="any", messages=user("Hi"), max_tokens=9, extra_body=thinking
    )
    assert reply.content[0].text == "Hello."
