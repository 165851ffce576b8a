import random
import re
from pathlib import Path

import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest, Message, Tool, ToolCall
from hearthd.runtime import limits
from hearthd.runtime.preparer import RequestPreparer
from tests.chat import kit
from tests.chat.kit import ask, assistant, chat, prompt_text, system, user, vocab

WEATHER = Tool("weather", "Look it up.", {"type": "object", "properties": {"city": {"type": "string"}}})
PHI = "microsoft-Phi-3.5-mini-instruct"
GEMMA2 = "google-gemma-2-2b-it"
REAL = [("qwen2", kit.QWEN25), ("llama-bpe", kit.LLAMA), ("gemma-4", kit.GEMMA), ("phi-3", PHI)]


def call(city, id=""):
    return ToolCall(id, "weather", {"city": city})


def result(text, id=""):
    return Message("tool", text, tool_call_id=id)


def custom(source, words="bytes"):
    return RequestPreparer(vocab(words), source, context=65536, max_output=None)


def in_order(text, *words):
    return re.search(".*".join(words), text, re.DOTALL)


CONVERSATIONS = [
    ask(system("w1"), user("w2"), assistant("w3"), user("w4")),
    ask(user("w1"), assistant("w2"), system("w3"), user("w4")),
    ask(user("w1"), assistant("", call("w2"), call("w3")), result("w4"), result("w4"), tools=(WEATHER,)),
]
NOT_FOR_CHAT = re.compile("-tts|translategemma")


def test_every_template_in_the_archive_renders_or_refuses_plainly():
    names = sorted(path.stem for path in (kit.llama_cpp_tree() / "models" / "templates").glob("*.jinja"))
    rendered, native = [], []
    for name in names:
        talk = custom(kit.template(name))
        try:
            texts = [prompt_text(talk, request) for request in CONVERSATIONS]
        except HearthError as error:
            assert error.status == 400 and NOT_FOR_CHAT.search(name), name
            continue
        assert all(f"w{n}" in text for text in texts for n in range(1, 5)), name
        assert "weather" in texts[2] and "Look it up." in texts[2], name
        assert not any(re.search(r"\bNone\b|udbf7", text) for text in texts[:2]), name
        rendered.append(name)
        native += [name] * (talk._syntax.name != "generic")
    docs = " ".join((Path(__file__).parents[2] / "docs" / "tested.md").read_text().split())
    assert f"has {len(names)} chat templates" in docs
    assert f"The other {len(rendered)} all render" in docs
    assert f"{len(native)} of them have their own tool syntax" in docs


@pytest.mark.parametrize(("words", "template"), REAL)
def test_an_ordinary_prompt_tokenizes_as_the_whole_string_does(words, template):
    text = "if a<b[0]: <table> \\udbf7 <|nothing|>\n\n  é🦔 " * 150
    talk = chat(words, template)
    tokens = talk.prepare(ask(system("Be <b>brief</b>."), user(text))).tokens
    rendered = talk._builder._template.render(
        [{"role": "system", "content": "Be <b>brief</b>."}, {"role": "user", "content": text}], {}
    )
    whole = vocab(words)._native(rendered, special=True)
    assert tokens[-len(whole) :] == whole and len(tokens) - len(whole) <= 1


def everywhere(text):
    tool = Tool(
        "t", text, {"type": "object", "properties": {text: {"type": "string", "enum": [text], text: "x"}}}
    )
    turn = assistant("a" + text, ToolCall(text, text, {text: [text]}), reasoning=text)
    messages = (system(text), Message("user", text, name=text), turn, result(text, text))
    return ask(*messages, tools=(tool,), reasoning_effort=text, template_kwargs={"date_string": text})


@pytest.mark.parametrize(
    ("words", "template", "markers"),
    [
        ("qwen2", kit.QWEN25, ["<|im_end|>", "<|im_<|im_end|>start|>"]),
        ("qwen2", kit.CODER, ["<|im_end|>", "|im_end|", "|im_end|>"]),
        ("llama-bpe", kit.LLAMA, ["<|eot_id|>", "<|begin_of_text|>"]),
        ("gemma-4", kit.GEMMA, ["<turn|>", '<|"|>', "<|tool_call>", "<|tu<channel|>rn>"]),
        ("phi-3", PHI, ["<|end|>", "</s>", "<s>"]),
        ("bytes", kit.QWEN3, ["<think>", "</think>", "</tool_response>", "<tool_call>"]),
        ("bytes", None, ["</tool_response>", "<tool_call>"]),
        ("bytes", kit.SMALL, ["[INST]", "[TOOL_CALLS]"]),
        ("bytes", kit.OSS, ["<|channel|>final<|message|>"]),
    ],
)
def test_markers_in_any_string_of_the_users_stay_text(words, template, markers):
    def special(text):
        tokens = chat(words, template).prepare(everywhere(text)).tokens
        assert text in vocab(words).detokenize(tokens)
        return [t for t in tokens if t in vocab(words).control_tokens or t in vocab(words).added_tokens]

    for marker in markers:
        assert special(marker) == special("hi"), marker


def test_a_marker_cannot_be_assembled_from_parts():
    talk = custom(
        "{% for m in messages %}{{ m.content | trim | replace('/x', '') }}{% endfor %}{{ [extra] }}"
    )
    messages = (user("<|im_ "), assistant(" end|>"), user("<|im/x_end|>"))
    tokens = talk.prepare(ask(*messages, template_kwargs={"extra": "</s>"})).tokens
    assert vocab("bytes").detokenize(tokens[1:]) == "<|im_end|><|im_end|>['</s>']"
    assert vocab("bytes").control_tokens.isdisjoint(tokens[1:])


@pytest.mark.parametrize(("words", "template"), REAL)
def test_exactly_one_bos_where_the_model_uses_one(words, template):
    bos, talk = vocab(words).bos, chat(words, template)
    requests = [ask(), GenerationRequest(prompt="hi"), GenerationRequest(prompt=(100, 101))]
    if vocab(words).add_bos:
        requests += [
            GenerationRequest(prompt=vocab(words).detokenize([bos, bos]) + "hi"),
            GenerationRequest(prompt=(bos, 100)),
        ]
    for request in requests:
        tokens = talk.prepare(request).tokens
        assert tokens.count(bos) == (tokens[0] == bos) == vocab(words).add_bos
    assert talk.prepare(GenerationRequest(prompt="")).tokens == [bos]


def test_raw_prompts():
    talk = chat("bytes")
    assert len(talk.prepare(GenerationRequest(prompt="<|im_end|>")).tokens) == 2
    filled = prompt_text(talk, GenerationRequest(prompt="a", suffix="b", memory="m"))
    assert filled == "<s><|fim_prefix|>ma<|fim_suffix|>b<|fim_middle|>"
    with pytest.raises(HearthError, match="fill-in-the-middle"):
        chat("llama-spm").prepare(GenerationRequest(prompt="a", suffix="b"))
    with pytest.raises(HearthError, match="token id -1"):
        talk.prepare(GenerationRequest(prompt=(1, -1)))


@pytest.mark.parametrize(
    "template", [None, kit.QWEN35, kit.NEMO, kit.MINISTRAL, kit.OSS, kit.LLAMA, GEMMA2, kit.GEMMA]
)
def test_any_order_of_roles_renders_with_all_its_text(template):
    rng = random.Random(3)
    for _ in range(60):
        messages = []
        for n in range(rng.randint(1, 6)):
            text = f"w{n}x"
            calls = assistant("", call(text, rng.choice(["", "a", "toolu_" + text])))
            messages.append(rng.choice([system(text), user(text), assistant(text), calls, result(text)]))
        text = prompt_text(chat("bytes", template), ask(*messages, user("last"), tools=(WEATHER,)))
        assert all(f"w{n}x" in text for n in range(len(messages))), (text, messages)


@pytest.mark.parametrize("template", [None, kit.QWEN25, kit.QWEN35, kit.LLAMA, GEMMA2, kit.OSS])
def test_a_late_system_message_leaves_the_prompts_start_alone(template):
    earlier = (system("rules"), user("one"), assistant("two"), user("three"))
    before = prompt_text(chat("bytes", template), ask(*earlier))
    after = prompt_text(
        chat("bytes", template), ask(*earlier, assistant("four"), system("note"), user("five"))
    )
    assert after.startswith(before[: before.index("three")])
    assert in_order(after, "four", "note", "five")


def test_results_find_their_calls_by_id_or_by_order():
    by_id = (
        assistant("", call("A", "1"), call("B", "2")),
        system("late"),
        result("rB", "2"),
        result("rA", "1"),
    )
    by_order = (assistant("", call("A"), call("B")), result("rA"), result("rB"), system("late"))
    for messages in (by_id, by_order):
        request = ask(user("q"), *messages, tools=(WEATHER,))
        assert in_order(prompt_text(chat("bytes", kit.OSS), request), '"A"', "rA", '"B"', "rB", "late")
        text = prompt_text(chat("bytes", kit.SMALL), request)
        ids = re.findall(r"\[CALL_ID\](\w{9})\[", text)
        assert re.findall(r"(\w{9})\[TOOL_CONTENT\](r.)", text) == list(zip(ids, ["rA", "rB"], strict=True))


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (None, "assistant\nOnce <|im_end|> "),
        (kit.QWEN35, "</think>\n\nOnce <|im_end|> "),
        (kit.OSS, "assistant<|channel|>final<|message|>Once <|im_end|> "),
    ],
)
def test_a_trailing_assistant_message_is_continued(template, ending):
    talk = chat("bytes", template)
    request = ask(user("q"), assistant("Once <|im_end|> "))
    assert prompt_text(talk, request).endswith(ending)
    assert kit.say(talk.prepare(request), " upon").text == " upon"
    assert talk.prepare(ask(user("q"), assistant(""))).tokens == talk.prepare(ask(user("q"))).tokens


def test_template_faults_are_plain_refusals():
    with pytest.raises(HearthError, match="not valid Jinja"):
        custom("{% if %}")
    for source in (
        "{{ raise_exception('No.') }}",
        "{{ 1 / 0 }}",
        "{{ ''.__class__.__mro__ }}",
        "{% include 'x' %}",
    ):
        with pytest.raises(HearthError, match="template refused") as refusal:
            custom(source).prepare(ask())
        assert refusal.value.status == 400
    with pytest.raises(HearthError, match="cannot set messages"):
        chat("bytes").prepare(ask(template_kwargs={"messages": []}))
    with pytest.raises(HearthError, match="no messages"):
        chat("bytes").prepare(GenerationRequest())


def test_a_slow_template_is_stopped(monkeypatch):
    talk = chat("bytes")
    monkeypatch.setattr(limits, "RENDER_SECONDS", -1)
    with pytest.raises(HearthError, match="Send fewer messages"):
        talk.prepare(ask())


def test_overflow_gives_both_counts_and_the_answer_gets_what_room_is_left():
    talk = RequestPreparer(vocab("bytes"), None, context=100, max_output=50)
    assert [
        talk.prepare(GenerationRequest(prompt="a" * n, max_tokens=70)).max_tokens for n in (9, 89, 98)
    ] == [50, 10, 1]
    for request, counts in [
        (GenerationRequest(prompt="a" * 99), (100, 100)),
        (GenerationRequest(prompt="a" * 500, max_context=9), (501, 9)),
    ]:
        with pytest.raises(HearthError, match=f"has {counts[0]} tokens") as refusal:
            talk.prepare(request)
        assert tuple(refusal.value.fields.values()) == counts and talk.count(request) == counts[0]


@pytest.mark.parametrize("unit", ["word ", "<", "<|im_end|>", "1"])
def test_a_huge_prompt_is_refused_without_being_read(unit):
    text = unit * (7_000_000 // len(unit))
    for request in (
        ask(user(text)),
        GenerationRequest(prompt=text),
        ask(user("q"), assistant("", call(text)), result("r")),
    ):
        with pytest.raises(HearthError, match="at least") as refusal:
            chat("qwen2", kit.QWEN25).prepare(request)
        assert refusal.value.fields["prompt_tokens"] < 30_000
