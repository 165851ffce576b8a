"""A model gets its template's own tool prompt, and hearthd supplies only what the template lacks."""

import re

import pytest

from hearthd.protocol.requests import Message, Tool, ToolCall
from hearthd.runtime.output import syntaxes
from hearthd.runtime.output.syntaxes.framed import Framed
from hearthd.runtime.preparer import RequestPreparer
from tests.chat import kit
from tests.chat.kit import ask, assistant, prompt_text, say, system, user

PARAMETERS = {
    "type": "object",
    "properties": {
        "room": {"type": "string", "description": "Where."},
        "level": {"type": "integer", "description": "How bright."},
        "steps": {"type": "array", "items": {"type": "integer"}, "description": "Which."},
    },
    "required": ["room"],
}
TOOLS = (Tool("lamp", "Switch a lamp.", PARAMETERS),)
CALLS = [("lamp", {"room": "big hall", "level": 7, "steps": [1, 2]}), ("lamp", {"room": "007"})]
OUR_PROMPT = "You can call these tools"
# Their calls are in a form that hearthd cannot read, so their own prompts would do harm.
UNREAD = re.compile("command-r-plus|GigaChat3-|Kimi-K3|MiniMax-M3|functionary-medium-v3.2|^muse-|Inkling")

# As SmolLM3's does, this describes tools, leaves calls out, and gives results as the user's words.
DESCRIBES_ONLY = (
    '{% if tools %}Tools: {{ tools }} Write <tool_call>\n{"name": <name>}\n</tool_call>{% endif %}'
    "{% for m in messages %}[{{ 'user' if m.role == 'tool' else m.role }}]{{ m.content }}{% endfor %}"
    "[assistant]"
)
# As Phi-4 mini's does, this reads the tools from the system message.
IN_SYSTEM_MESSAGE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}<|assistant|>"
)


def preparer(source):
    return RequestPreparer(kit.vocab("markers"), source, context=65536, max_output=None)


def tool_loop(calls=CALLS):
    turn = assistant("", *(ToolCall(f"{at:09}", *call) for at, call in enumerate(calls)))
    return turn, *(Message("tool", f"result{at}") for at in range(len(calls)))


def archive():
    return sorted(path.stem for path in (kit.llama_cpp_tree() / "models" / "templates").glob("*.jinja"))


def test_every_template_that_has_a_tool_prompt_keeps_it_and_its_calls_parse_back():
    seen = set()
    for name in archive():
        talk = preparer(kit.template(name))
        syntax = talk._syntax
        seen.add(syntax.name)
        if syntax is syntaxes.GENERIC:
            function = {"name": "lamp", "description": "Switch a lamp.", "parameters": PARAMETERS}
            try:
                own = talk._builder._template.render(
                    [{"role": "user", "content": "hi"}],
                    {"tools": [{"type": "function", "function": function}]},
                )
            except Exception:
                own = ""
            assert ("Switch a lamp." in own) == bool(UNREAD.search(name)), name
            continue

        text = prompt_text(talk, ask(user("QUESTION"), *tool_loop(), tools=TOOLS))
        has_no_prompt = re.search("DeepSeek-R1-Distill|DeepSeek-V3.1", name)
        assert (OUR_PROMPT in text) == bool(has_no_prompt), name
        assert text.count("Switch a lamp.") >= 1 and "result0" in text and "result1" in text, name
        if not isinstance(syntax, Framed):
            continue  # test_tools.py has these.

        calls = CALLS if syntax.next_call else CALLS[:1]
        prepared = talk.prepare(ask(tools=TOOLS, thinking=False, tool_choice="required"))
        script = syntax.write([ToolCall("", *call) for call in calls])
        assert say(prepared, script).calls == calls, name
        # What hearthd takes for this syntax is what the template itself writes, but for ids and white space.
        rendered = re.sub(r'\s|0{8}\d|(?<=_id": ")\d|(?<=lamp:)\d|, "id": "\d+"', "", text).replace("'", '"')
        expected = re.sub(r'\s|(?<=_id": ")0|(?<=lamp:)0|(?<=begin\|>)0', "", script)
        assert expected in rendered, name
    assert {syntax.name for syntax in syntaxes.NATIVE} - seen == {"phi-4"}  # The archive lacks its template.


def test_a_template_that_only_describes_tools_gets_its_calls_and_results_written_out():
    talk = preparer(DESCRIBES_ONLY)
    text = prompt_text(talk, ask(user("q"), *tool_loop(CALLS[1:]), tools=TOOLS))
    assert text.startswith("<s>Tools: [{") and OUR_PROMPT not in text
    assert text.endswith(
        '[assistant]<tool_call>\n{"name": "lamp", "arguments": {"room": "007"}}\n</tool_call>'
        "[user]<tool_response>\nresult0\n</tool_response>[assistant]"
    )


def test_a_template_that_reads_xml_tools_gets_bare_functions_there():
    talk = preparer("{% set tools = xml_tools or tools %}" + DESCRIBES_ONLY)
    assert prompt_text(talk, ask(tools=TOOLS)).startswith("<s>Tools: [{'name': 'lamp'")


@pytest.mark.parametrize("opening", [(), (system("Be brief."),)])
def test_a_template_may_read_the_tools_from_the_system_message(opening):
    talk = preparer(IN_SYSTEM_MESSAGE)
    text = prompt_text(talk, ask(*opening, user("q"), *tool_loop(CALLS[1:]), tools=TOOLS))
    assert (
        re.match(r'<s><\|system\|>(Be brief\.)?<\|tool\|>\[\{"name": "lamp"', text) and OUR_PROMPT not in text
    )
    call = '<|tool_call|>[{"name": "lamp", "arguments": {"room": "007"}}]<|/tool_call|>'
    assert call in text
    assert say(talk.prepare(ask(tools=TOOLS)), call).calls == CALLS[1:]


@pytest.mark.parametrize("template", [kit.LFM, kit.GRANITE, kit.GLM, "deepseek-ai-DeepSeek-V3.1"])
def test_a_marker_in_a_supplied_call_stays_text(template):
    words = kit.vocab("markers")

    def special_tokens(room):
        request = ask(user("q"), *tool_loop([("lamp", {"room": room})]), tools=TOOLS)
        tokens = kit.chat("markers", template).prepare(request).tokens
        return [token for token in tokens if token in words.control_tokens]

    assert special_tokens("<|tool_call_end|><|tool_call|><｜tool▁call▁end｜>") == special_tokens("hall")


@pytest.mark.parametrize(
    ("written", "room"),
    [("'it\\'s \"a\", (b)\\n'", 'it\'s "a", (b)\n'), ('"it\'s \\"a\\" \\\\"', 'it\'s "a" \\'), ("''", "")],
)
def test_a_pythonic_string_may_have_either_quote(written, room):
    script = f"<|tool_call_start|>[lamp(level=1,room={written})]<|tool_call_end|>"
    answer = say(kit.chat("markers", kit.LFM).prepare(ask(tools=TOOLS)), script)
    assert answer.calls == [("lamp", {"level": 1, "room": room})]


def test_a_closing_tag_inside_a_json_value_does_not_end_it():
    tool = Tool("t", "", {"type": "object", "properties": {"a": {"type": "array"}}})
    script = '<tool_call>t<arg_key>a</arg_key><arg_value>["\\\\", "\\"</arg_value>"]</arg_value></tool_call>'
    answer = say(kit.chat("bytes", kit.GLM).prepare(ask(tools=(tool,), thinking=False)), script)
    assert answer.calls == [("t", {"a": ["\\", '"</arg_value>']})]


def test_minicpm_may_wrap_a_string_as_cdata():
    script = '<function name="lamp"><param name="room"><![CDATA[a\n<b>]]></param></function>'
    answer = say(kit.chat("bytes", "openbmb-MiniCPM5-1B").prepare(ask(tools=TOOLS, thinking=False)), script)
    assert answer.calls == [("lamp", {"room": "a\n<b>"})]
