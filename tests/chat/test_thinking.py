"""Whether a model thinks, and how much room that leaves its answer."""

import pytest

from tests.chat import kit
from tests.chat.kit import Answer, ask, chat, prompt_text

SCHEMA = {"schema": {"type": "object"}}
ALL = "all that it wants"


@pytest.mark.parametrize(
    ("options", "budget"),
    [
        # Nobody asked.
        ({"max_tokens": 100}, 0),
        ({"max_tokens": 2000}, 1000),
        (SCHEMA, 0),
        ({"grammar": 'root ::= "a"', "max_tokens": 5000}, 0),
        # The model's option asked.
        ({"default_effort": "none"}, 0),
        ({"default_effort": "low"}, 1024),
        ({"default_effort": "low", **SCHEMA}, 1024),
        ({"default_effort": "high", "max_tokens": 100}, 0),
        ({"default_effort": "high", "max_tokens": 3000}, 1500),
        # The request asked.
        ({"thinking": True, "max_tokens": 100}, ALL),
        ({"thinking": True, "default_effort": "none"}, ALL),
        ({"thinking": True, "default_effort": "low"}, 1024),
        ({"thinking": False, "default_effort": "high"}, 0),
        ({"template_kwargs": {"enable_thinking": True}, "default_effort": "none"}, ALL),
        ({"reasoning_effort": "medium", "default_effort": "none"}, 4096),
        ({"reasoning_effort": "minimal", "max_tokens": 100}, 50),
        ({"reasoning_effort": "minimal", "max_tokens": 100, **SCHEMA}, 0),
        ({"reasoning_effort": "high", "max_tokens": 600, **SCHEMA}, 300),
        ({"thinking_budget": 90, "max_tokens": 100, **SCHEMA}, 90),
    ],
    ids=str,
)
def test_thinking_leaves_room_for_the_answer(options, budget):
    talk, request = chat("bytes", kit.QWEN35), ask(**options)
    assert talk.prepare(request).spec.budget == (None if budget == ALL else budget)
    assert prompt_text(talk, request).endswith("</think>\n\n" if budget == 0 else "<think>\n")
    assert talk.count(request) == len(talk.prepare(request).tokens)


def test_unasked_thinking_takes_at_most_half_of_what_the_context_has_left():
    prepared = chat("bytes", kit.QWEN35, context=300).prepare(ask())
    assert prepared.spec.budget == (300 - len(prepared.tokens)) // 2


def test_filling_the_cache_reads_the_prompt_that_an_answer_would_have():
    talk = chat("gemma-4", kit.GEMMA)
    assert (
        talk.prepare(ask(max_tokens=0, default_effort="high")).tokens
        == talk.prepare(ask(thinking=True)).tokens
    )


def test_a_thought_can_be_ended_from_outside():
    prepared = chat("bytes", kit.QWEN35).prepare(ask(thinking=True))
    answer, tokens = Answer(prepared.guide()), prepared.spec.marker_characters.tokens
    answer.take(*tokens("H"))
    assert not answer.reply.forced()
    answer.reply.end_reasoning()
    answer.take(*tokens("m"))
    assert list(answer.reply.forced())[:1] == tokens("\n")
    for token in [*answer.reply.forced(), *tokens("Yes.")]:
        answer.take(token)
    assert (answer.close().reasoning, answer.text) == ("Hm", "Yes.")


@pytest.mark.parametrize(
    ("template", "switch", "always"),
    [
        (kit.GEMMA, True, False),
        (kit.QWEN3, True, False),
        ("HuggingFaceTB-SmolLM3-3B", True, False),
        (kit.OSS, False, True),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", False, True),
        ("mistralai-Ministral-3-14B-Reasoning-2512", False, True),
        ("ByteDance-Seed-OSS", False, True),
        (kit.LFM, False, False),  # It names the tags only to take them out.
        (kit.GRANITE, False, False),  # Its switch does nothing beside a system prompt.
        (kit.QWEN25, False, False),
    ],
)
def test_what_a_template_can_do_is_told_truly(template, switch, always):
    talk = chat("bytes", template)
    assert (talk.has_thinking_switch, talk.always_thinks) == (switch, always)


@pytest.mark.parametrize("variable", ["enable_thinking", "thinking"])
def test_a_template_variable_outranks_the_models_effort(variable):
    request = ask(template_kwargs={variable: False}, default_effort="high")
    assert prompt_text(chat("bytes", kit.QWEN3), request).endswith("</think>\n\n")


@pytest.mark.parametrize(("thinking", "opened"), [(True, True), (None, False), (False, False)])
def test_thinking_that_is_switched_on_in_the_middle_of_a_chat_is_begun_for_the_model(thinking, opened):
    request = ask(kit.user("One"), kit.assistant("Yes."), kit.user("Two"), thinking=thinking)
    assert prompt_text(chat("bytes", "HuggingFaceTB-SmolLM3-3B"), request).endswith("<think>\n") == opened
