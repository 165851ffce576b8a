"""Models often begin a call without closing their reasoning first."""

from functools import cache

import pytest

from hearthd.protocol.requests import Message, Tool, ToolCall
from hearthd.runtime.preparer import RequestPreparer
from tests.chat import kit
from tests.chat.kit import Answer, accepts, ask, assistant, chat, prompt_text, say, user

SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = (Tool("lamp", "Switch it.", SWITCH),)
LAMP = ("lamp", {"on": True})

THOUGHT = "<|channel>thought\n"
GEMMA = "<|tool_call>call:lamp{on:true}<tool_call|>"
XML = "<tool_call>\n<function=lamp>\n<parameter=on>\ntrue\n</parameter>\n</function>\n</tool_call>"
HERMES = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'

families = pytest.mark.parametrize(
    ("words", "template", "opener", "call"),
    [
        ("gemma-4", kit.GEMMA, "<|channel>thought", GEMMA),
        ("bytes", kit.GEMMA, "<|channel>thought", GEMMA),
        ("qwen35", kit.QWEN35, "", XML),
        ("bytes", kit.QWEN35, "", XML),
        ("bytes", kit.MINISTRAL, "[THINK]", '[TOOL_CALLS]lamp[ARGS]{"on": true}'),
    ],
    ids=["gemma", "gemma-spelt", "xml-spelt", "xml", "mistral"],
)
CONSTRAINTS = [
    {},
    {"tool_choice": "required"},
    {"tool_name": "lamp"},
    {"schema": {"const": "yes"}},
    {"grammar": 'root ::= "yes"'},
]


@families
@pytest.mark.parametrize("options", CONSTRAINTS, ids=str)
def test_a_call_ends_the_reasoning_and_is_held_to_its_schema(words, template, opener, call, options):
    prepared = chat(words, template).prepare(ask(tools=TOOLS, thinking=True, **options))
    answer = say(prepared, f"{opener}\nI will.\n{call}")
    assert (answer.reasoning, answer.text, answer.calls) == ("I will.", "", [LAMP])
    assert answer.ended and answer.reply.called
    assert not accepts(prepared, f"{opener}\nI will.\n{call.replace('true', '7')}")


@families
def test_the_budget_does_not_cut_into_a_call_however_it_is_split(words, template, opener, call):
    def prepared(**options):
        return chat(words, template).prepare(ask(tools=TOOLS, thinking=True, **options))

    used = say(prepared(), f"{opener}\nHm{call}").reply.reasoning_tokens
    assert say(prepared(thinking_budget=used), f"{opener}\nHm{call}").calls == [LAMP]

    marker_characters = (free := prepared()).spec.marker_characters
    spelt = marker_characters.spell(f"{opener}\nHm.{call}")
    for cut in range(len(spelt)):
        answer = Answer(free.guide())
        for token in marker_characters.tokens(spelt[:cut]) + marker_characters.tokens(spelt[cut:]):
            answer.take(token)
        answer.take(min(free.spec.ends))
        assert (answer.close().reasoning, answer.calls) == ("Hm.", [LAMP]), cut


@families
@pytest.mark.parametrize(
    "options", [{}, {"parallel_tool_calls": False}, {"schema": {"const": "yes"}}], ids=str
)
def test_a_call_counts_only_if_the_thought_or_the_turn_ends_with_it(words, template, opener, call, options):
    prepared = chat(words, template).prepare(ask(tools=TOOLS, thinking=True, **options))
    closer = prepared.spec.tags.closer

    drafted = say(prepared, f'{opener}\nI could {call}\nbut I will not.\n{closer}\n"yes"')
    assert (drafted.calls, drafted.text) == ([], '"yes"')
    assert drafted.reasoning.startswith("I could ") and drafted.reasoning.endswith("\nbut I will not.")
    assert "lamp" in drafted.reasoning

    closed = say(prepared, f"{opener}\nI will.\n{call}\n{closer}")
    assert (closed.reasoning, closed.calls, closed.ended) == ("I will.", [LAMP], True)

    corrected = say(prepared, f"{opener}\nFirst {call.replace('true', 'false')} No.\n{call}")
    assert corrected.calls == [LAMP]

    cut_short = say(prepared, f"{opener}\nI could {call}", end=False)
    assert cut_short.calls == [] and "lamp" in cut_short.reasoning


@families
def test_a_spent_budget_does_not_turn_a_drafted_call_into_a_real_one(words, template, opener, call):
    def prepared(**options):
        return chat(words, template).prepare(ask(tools=TOOLS, thinking=True, **options))

    used = say(prepared(), f"{opener}\nHm{call}").reply.reasoning_tokens
    tight = prepared(thinking_budget=used)
    newline = "\n" if tight.spec.tags.gap else ""
    answer = say(tight, f"{opener}\nHm{call}B{newline}{tight.spec.tags.closer}No.")
    assert (answer.calls, answer.text) == ([], "No.")


@pytest.mark.parametrize(
    ("words", "template", "opener"),
    [("bytes", kit.QWEN3, "<think>"), ("qwen2", kit.QWEN3, "<think>"), ("bytes", kit.QWEN35, "")],
)
def test_reasoning_may_quote_the_tag(words, template, opener):
    thought = "Calls go in <tool_call></tool_call> tags, but I need no <tool_call>"
    answer = say(chat(words, template).prepare(ask(tools=TOOLS)), f"{opener}{thought}\n</think>\n\nHi.")
    assert (answer.reasoning, answer.text, answer.calls) == (thought, "Hi.", [])


def test_qwen3_may_draft_a_whole_call_and_think_better_of_it():
    thought = f"I could write\n{HERMES}\nbut they said not to."
    answer = say(chat("bytes", kit.QWEN3).prepare(ask(tools=TOOLS)), f"<think>{thought}\n</think>\n\nNo.")
    assert (answer.reasoning, answer.text, answer.calls) == (thought, "No.", [])


def test_without_tools_a_call_in_the_reasoning_is_reasoning():
    answer = say(chat("bytes", kit.QWEN35).prepare(ask()), f"{XML}\n</think>\n\nHi.")
    assert (answer.reasoning, answer.text, answer.calls) == (XML, "Hi.", [])


def test_gemma_may_call_from_a_thought_in_the_middle_of_its_answer():
    prepared = chat("gemma-4", kit.GEMMA).prepare(ask(tools=TOOLS, thinking=True))
    answer = say(prepared, f"Wait{THOUGHT}I will{GEMMA}{GEMMA}")
    assert (answer.text, answer.reasoning, answer.calls) == ("Wait", "I will", [LAMP, LAMP])


@cache
def newer_gemma():
    """Google's template of July 2026 opens a thought after a tool's result, where the archive's does not."""
    opening = (
        "{% if enable_thinking and messages[-1].role == 'tool' %}{{ '<|channel>thought\\n' }}{% endif %}"
    )
    source = kit.template(kit.GEMMA).rstrip() + opening
    return RequestPreparer(kit.vocab("gemma-4"), source, context=4096, max_output=None)


def step(reasoning):
    return assistant("", ToolCall("", *LAMP), reasoning=reasoning), Message("tool", "done")


@pytest.mark.parametrize("options", CONSTRAINTS, ids=str)
def test_a_thought_that_the_template_opens_after_a_result_may_end_in_a_call(options):
    prepared = newer_gemma().prepare(ask(user("go"), *step("A"), tools=TOOLS, thinking=True, **options))
    for script, reasoning in ((GEMMA, ""), (f"B{GEMMA}", "B"), (f"B\n<channel|>{GEMMA}", "B")):
        answer = say(prepared, script)
        assert (answer.reasoning, answer.text, answer.calls) == (reasoning, "", [LAMP])


def test_such_a_thought_keeps_the_prefix_and_can_be_turned_off():
    def request(*later, thinking=True):
        return ask(user("go"), *step("A"), *later, tools=TOOLS, thinking=thinking)

    talk = newer_gemma()
    before = prompt_text(talk, request())
    assert before.endswith(THOUGHT) and prompt_text(talk, request(*step("B"))).startswith(before + "B")
    on, off = (say(talk.prepare(request(thinking=thinking)), "It is on.") for thinking in (True, False))
    assert (on.reasoning, on.text, off.reasoning, off.text) == ("It is on.", "", "", "It is on.")
