import random

import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest
from hearthd.runtime.output.bans import SortedVocab
from tests.chat import kit
from tests.chat.kit import Answer, accepts, ask, assistant, babble, chat, prompt_text, say, user, vocab

YES = {"const": "yes"}


def test_characters_split_across_tokens_come_out_whole():
    prepared = chat("bytes").prepare(ask())
    assert [piece.text for piece in say(prepared, "🦔 鱻").pieces] == ["🦔", " ", "鱻"]
    cut = Answer(prepared.guide())
    for token in vocab("bytes").tokenize("a🦔", special=False)[:-1]:
        cut.take(token)
    assert cut.close().close().text == "a"


@pytest.mark.parametrize("words", ["bytes", "qwen2"])
def test_text_ends_just_before_the_first_stop_string(words):
    rng = random.Random(7)
    for _ in range(200):
        text = "".join(rng.choices("ab é\n", k=30))
        stop = "".join(rng.choices("ab é\n", k=rng.randint(1, 4)))
        answer = say(chat(words).prepare(GenerationRequest(prompt="x", stop=(stop, "zz", ""))), text)
        assert (answer.text, answer.reply.stop_string) == (
            text.partition(stop)[0],
            stop if stop in text else None,
        )


def test_control_tokens_never_show_but_can_be_stop_strings():
    assert (
        say(chat("bytes").prepare(ask()), "a<|im_start|>b<table><tool_call>").text == "ab<table><tool_call>"
    )
    assert say(chat("bytes", kit.MINISTRAL).prepare(ask()), "a[/THINK][ARGS]b").text == "ab"
    answer = say(
        chat("bytes").prepare(GenerationRequest(prompt="x", stop=("<|im_start|>", "ab"))), "a<|im_start|>b"
    )
    assert (answer.text, answer.reply.stop_string) == ("a", "<|im_start|>")


def test_a_tokenizers_leading_space_is_dropped_from_a_chat_answer_only():
    assert say(chat("llama-spm").prepare(ask()), " Hi").text == "Hi"
    assert say(chat("llama-spm").prepare(GenerationRequest(prompt="x")), " Hi").text == " Hi"


@pytest.mark.parametrize("words", ["bytes", "qwen2"])
def test_banned_strings_never_appear(words):
    rng, banned = random.Random(8), ("ab", "cca", "é", "b c")
    prepared = chat(words).prepare(ask(banned=banned, grammar="root ::= [abcè ]{40}"))
    for _ in range(10):
        text = babble(prepared, rng).text
        assert len(text) == 40 and not any(string in text for string in banned)
    free = chat(words).prepare(ask(banned=("shivers down", "é")))
    assert (
        accepts(free, "shivers up, è") and not accepts(free, "it shivers down") and not accepts(free, "café")
    )


def test_many_long_bans_with_a_common_start_cost_the_engine_no_searching(monkeypatch):
    banned = tuple("a" * 990 + f"{number:04}" for number in range(1024))
    guide = chat("qwen2").prepare(ask(banned=banned)).guide()
    [a], [zero], [two] = (kit.vocab("qwen2").tokenize(text, special=False) for text in "a02")
    monkeypatch.setattr(SortedVocab, "starting_with", None)
    for token in [a] * 1200 + [zero] * 3:
        assert guide.allowed()[token]
        guide.take(token)
    assert not guide.allowed()[two]


def test_a_ban_that_leaves_no_way_on_fails_the_answer():
    with pytest.raises(HearthError, match="banned"):
        say(chat("bytes").prepare(ask(banned=("es",), schema=YES)), '"yes"')


THINKERS = pytest.mark.parametrize(
    ("words", "template", "opener", "closer"),
    [
        ("bytes", kit.QWEN3, "<think>\n", "\n</think>\n\n"),
        ("qwen2", kit.QWEN3, "<think>\n", "\n</think>\n\n"),
        ("bytes", kit.QWEN35, "", "\n</think>\n\n"),
        ("bytes", kit.MINISTRAL, "[THINK]", "[/THINK]"),
        ("gemma-4", kit.GEMMA, "<|channel>thought\n", "\n<channel|>"),
        (
            "bytes",
            kit.OSS,
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)


@THINKERS
@pytest.mark.parametrize("schema", [None, YES])
def test_reasoning_is_free_and_kept_out_of_the_content(words, template, opener, closer, schema):
    prepared = chat(words, template).prepare(ask(thinking=True, schema=schema, stop=("so",)))
    if words == "qwen2" and schema:  # Here the opener is ordinary text, whose last token the grammar fixes.
        opener = "<think>"
    answer = say(prepared, f'{opener}Hm, so <b>\n\nyes.{closer}"yes"')
    assert (answer.reasoning, answer.text) == ("Hm, so <b>\n\nyes.", '"yes"')
    assert answer.reply.reasoning_tokens > 5 and chat(words, template).thinks
    assert (
        accepts(prepared, f"{opener}Hm.{closer}no") == accepts(prepared, f"{opener}Hm.") == (schema is None)
    )
    cut = say(prepared, f"{opener}Hm </thi", end=False)
    assert (cut.reasoning, cut.text) == ("Hm </thi", "")


@THINKERS
def test_the_budget_closes_the_block(words, template, opener, closer):
    prepared = chat(words, template).prepare(ask(thinking=True, thinking_budget=5, schema=YES))
    for seed in range(5):
        begin = vocab(words).tokenize(opener.strip(), special=True)
        answer = babble(prepared, random.Random(seed), steps=50, begin=begin)
        assert answer.ended and answer.text == '"yes"' and answer.reply.reasoning_tokens <= 9


def test_a_model_may_skip_its_reasoning():
    assert say(chat("bytes", kit.QWEN3).prepare(ask(schema=YES)), '"yes"').text == '"yes"'
    assert say(chat("qwen2", kit.QWEN3).prepare(ask()), "<thin ice").text == "<thin ice"


def test_thinking_can_be_switched():
    def ending(template, **options):
        return prompt_text(chat("bytes", template), ask(**options))

    assert ending(kit.QWEN35).endswith("<think>\n")
    for off in (
        {"thinking": False},
        {"reasoning_effort": "none"},
        {"template_kwargs": {"enable_thinking": False}},
    ):
        assert ending(kit.QWEN35, **off).endswith("</think>\n\n")
        assert ending("MiniMax-M2", **off).endswith("</think>\n\n")  # Its template has no switch.
    assert "<|think|>" in ending(kit.GEMMA, reasoning_effort="low") and "<|think|>" not in ending(kit.GEMMA)
    assert "Reasoning: high" in ending(kit.OSS, reasoning_effort="high")
    assert chat("bytes", kit.QWEN3).prepare(ask(reasoning_effort="low")).spec.budget == 1024
    assert not accepts(chat("bytes", kit.OSS).prepare(ask(thinking=False)), "<|channel|>analysis")


@pytest.mark.parametrize(
    ("template", "wanted", "given"),
    [
        ("tencent-Hy3", "medium", "high"),
        ("tencent-Hy3", "minimal", "low"),
        ("IFM-K2-Horizon", "max", "high"),
        ("thinkingmachines-Inkling", "xhigh", "max"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(template, wanted, given):
    texts = {
        effort: prompt_text(chat("bytes", template), ask(reasoning_effort=effort))
        for effort in (wanted, given, "low", "high")
    }
    assert texts[wanted] == texts[given] and texts["low"] != texts["high"]


def test_an_effort_that_is_off_the_scale_is_left_to_the_template():
    talk = chat("bytes", "tencent-Hy3")
    assert "reasoning_effort:no_think" in prompt_text(talk, ask(reasoning_effort="no_think"))
    with pytest.raises(HearthError, match="should be no_think/low/high"):
        talk.prepare(ask(reasoning_effort="hihg"))


def test_reasoning_sent_back_in_the_content_is_left_out_of_old_turns():
    request = ask(user("a"), assistant("<think>\nold\n</think>\n\nanswer"), user("b"))
    assert "assistant\nanswer<|im_end|>" in prompt_text(chat("bytes", kit.QWEN3), request)
