from itertools import pairwise

import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest, Message, ToolCall
from tests.chat import kit
from tests.chat.kit import ask, assistant, chat, prompt_text, system, user

WORDS = "and the quick brown fox jumps over the lazy dog"


def talk():
    return chat("qwen2", kit.QWEN25, 2048)


def turn(n):
    call = assistant("", ToolCall("", "look", {"n": f"call{n}."}))
    middle = [call, Message("tool", f"result{n}.")] if n % 3 == 0 else []
    return [user(f"question{n}. {WORDS}"), *middle, assistant(f"answer{n}. {WORDS}")]


def conversation(turns):
    return ask(system("rules"), *(m for n in range(turns) for m in turn(n)), user("last"), trim=True)


@pytest.mark.slow
def test_whole_old_turns_go_and_the_cut_stays_put_for_several_turns():
    cuts = []
    for turns in range(30, 70):
        request = conversation(turns)
        prepared, text = talk().prepare(request), prompt_text(talk(), request)
        assert 2048 // 4 <= prepared.max_tokens <= 2048 * 0.6
        assert "rules" in text and "last" in text
        assert request.messages[1 + prepared.dropped_messages].content.startswith("question")
        assert text.count("<|im_start|>") == len(request.messages) - prepared.dropped_messages + 1
        assert prepared.dropped_tokens == talk().count(request) - len(prepared.tokens)
        cuts.append(prepared.dropped_messages)
    assert cuts == sorted(cuts) and 2 < len(set(cuts)) <= 6


def test_what_fits_is_left_alone():
    assert talk().prepare(conversation(3)).dropped_messages == 0


def test_the_last_turn_may_use_the_answers_room_but_not_overflow():
    earlier = conversation(3).messages[:-1]
    prepared = talk().prepare(ask(*earlier, user("word " * 1900), trim=True))
    assert prepared.dropped_messages == len(earlier) - 1
    with pytest.raises(HearthError) as refusal:
        talk().prepare(ask(*earlier, user("word " * 2100), trim=True))
    assert refusal.value.code == "context_length_exceeded"


def test_a_very_long_history_is_rendered_only_a_few_times(monkeypatch):
    sizes, template = [], talk()._builder._template
    render = template.render
    monkeypatch.setattr(
        template, "render", lambda messages, v: sizes.append(len(messages)) or render(messages, v)
    )
    prepared = talk().prepare(conversation(3700))
    assert sum(sizes) < 1000
    assert prepared.dropped_tokens == pytest.approx(talk().count(conversation(370)) * 10, rel=0.1)


def test_a_raw_prompt_loses_its_start_and_keeps_its_memory():
    texts = []
    for lines in range(150, 250, 2):
        story = "".join(f"Line {n} {WORDS}.\n" for n in range(lines))
        request = GenerationRequest(prompt=story, memory="MEMORY\n", max_tokens=100, trim=True)
        prepared = talk().prepare(request)
        texts.append(prompt_text(talk(), request))
        assert texts[-1].startswith("MEMORY\n") and story.endswith(texts[-1].removeprefix("MEMORY\n"))
        assert prepared.max_tokens == 100 and prepared.dropped_tokens > 0 and len(prepared.tokens) > 1400
    assert sum(not later.startswith(earlier) for earlier, later in pairwise(texts)) <= 4
    with pytest.raises(HearthError, match="maximum context"):
        talk().prepare(GenerationRequest(prompt="a", memory="word " * 3000, trim=True))


def test_the_latest_note_outlives_the_turns_around_it():
    monday = [system("It is Monday."), user("word " * 1500), assistant("Yes.")]
    friday = [system("It is Friday."), user("word " * 1500), assistant("Yes.")]
    text = prompt_text(talk(), ask(*monday, *friday, user("word " * 1000), trim=True))
    assert text.count("word") == 1000
    assert text.index("It is Monday.") < text.index("It is Friday.")
