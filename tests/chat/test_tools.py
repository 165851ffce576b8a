import json
import logging
import random

import jsonschema
import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import Message, Tool, ToolCall
from hearthd.protocol.updates import CallArguments, CallStart
from tests.chat import kit
from tests.chat.kit import Answer, accepts, ask, assistant, babble, chat, prompt_text, say, user


def obj(required=None, **properties):
    return {"type": "object", "properties": properties, "required": required or list(properties)}


TEXT = {"type": "string"}
NOTE = Tool(
    "note",
    "Write a note.",
    obj(
        ["body"],
        body=TEXT,
        code=TEXT,
        count={"type": "integer"},
        done={"type": "boolean"},
        tags={"type": "array", "items": TEXT},
        where=obj(x={"type": "number"}, y={"type": ["string", "null"]}),
    ),
)
NOW = Tool("note_now", "Tell the time.")
TOOLS = (NOTE, NOW)
ARGUMENTS = {
    "body": 'a "b" \\ {c},\n<d> 🦔 </tool_cal',
    "code": "007",
    "count": -12,
    "done": True,
    "tags": ["x:y", ""],
    "where": {"x": 1.5, "y": None},
}

# Template, vocabulary, syntax, and the text that follows the calls in a rendered turn.
FAMILIES = [
    (None, "qwen2", "generic", "<|im_end|>"),
    (None, "llama-spm", "generic", "<|im_end|>"),
    (kit.QWEN25, "qwen2", "hermes", "<|im_end|>"),
    (kit.QWEN3, "bytes", "hermes", "<|im_end|>"),
    (kit.CODER, "qwen2", "qwen-xml", "<|im_end|>"),
    (kit.QWEN35, "bytes", "qwen-xml", "<|im_end|>"),
    (kit.LLAMA, "llama-bpe", "llama3", "<|eot_id|>"),
    (kit.NEMO, "bytes", "mistral-nemo", "</s>"),
    (kit.SMALL, "bytes", "mistral", "</s>"),
    (kit.MINISTRAL, "bytes", "mistral", "</s>"),
    (kit.GEMMA, "gemma-4", "gemma4", "<|tool_response>"),
    (kit.GEMMA, "bytes", "gemma4", "<|tool_response>"),
    (kit.OSS, "bytes", "gpt-oss", "<|call|>"),
    (kit.GLM, "bytes", "glm", "<|observation|>"),
    (kit.GLM, "markers", "glm", "<|observation|>"),
    ("GLM-4.6", "markers", "glm", "<|observation|>"),
    (kit.LFM, "markers", "lfm", "<|im_end|>"),
    (kit.LFM, "qwen2", "lfm", "<|im_end|>"),
    (kit.GRANITE, "markers", "granite-3", "<|end_of_text|>"),
    ("deepseek-ai-DeepSeek-V3.1", "markers", "deepseek-v3", "<｜end▁of▁sentence｜>"),
    ("deepseek-ai-DeepSeek-V3.2", "markers", "deepseek-v3.2", "<｜end▁of▁sentence｜>"),
]
families = pytest.mark.parametrize(("template", "vocab", "syntax", "end"), FAMILIES)


def rendered_calls(talk, calls, end):
    """What the template itself writes for an assistant turn with these calls."""
    turn = assistant("", *(ToolCall(f"{at:09}", name, args) for at, (name, args) in enumerate(calls)))
    results = [Message("tool", "ok") for _ in calls]
    text = prompt_text(talk, ask(user("QUESTION"), turn, *results, tools=TOOLS)).partition("QUESTION")[2]
    starts = (*talk._syntax.triggers, " to=functions")
    return text[min(text.index(start) for start in starts if start in text) :].partition(end)[0]


@families
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_templates_own_calls_parse_back_cut_at_every_position(template, vocab, syntax, end, choice):
    talk = chat(vocab, template)
    assert talk._syntax.name == syntax
    calls = [("note", ARGUMENTS), ("note_now", {})][: 1 if syntax in ("llama3", "gpt-oss") else 2]
    script = rendered_calls(talk, calls, end)
    prepared = talk.prepare(ask(tools=TOOLS, tool_choice=choice, thinking=False))

    answer = say(prepared, script)
    assert (answer.calls, answer.text, answer.ended, answer.reply.called) == (calls, "", True, True)
    assert len([piece for piece in answer.pieces if isinstance(piece, CallArguments)]) > 10

    marker_characters = prepared.spec.marker_characters
    spelt = marker_characters.spell(script)
    for cut in range(len(spelt)) if choice == "auto" and vocab not in kit.BYTE_VOCABS else ():
        answer = Answer(prepared.guide())
        for token in marker_characters.tokens(spelt[:cut]) + marker_characters.tokens(spelt[cut:]):
            answer.take(token)
        assert (answer.close().calls, answer.text) == (calls, ""), cut


@families
def test_a_call_is_held_to_a_declared_name_and_its_schema(template, vocab, syntax, end):
    talk = chat(vocab, template)
    prepared = talk.prepare(ask(tools=TOOLS, thinking=False))
    for call in [("other", {}), ("note", {}), ("note", {"body": "", "count": "x"}), ("note_now", {"a": 1})]:
        assert not accepts(prepared, rendered_calls(talk, [call], end)), call


@families
@pytest.mark.parametrize("prose", ["\nDone.", " It is <b>on</b>.", "\n\n<", "\n"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_prose_after_a_call_ends_the_turn_and_adds_no_call(template, vocab, syntax, end, prose, choice):
    talk = chat(vocab, template)
    prepared = talk.prepare(ask(tools=TOOLS, tool_choice=choice, thinking=False))
    call = rendered_calls(talk, [("note_now", {})], end)
    answer = kit.decode(prepared, call + prose, fallback=talk._syntax.next_call + call)
    assert (answer.calls, answer.text, answer.ended) == ([("note_now", {})], "", True)


@families
def test_a_schema_does_not_turn_prose_into_a_call(template, vocab, syntax, end):
    talk = chat(vocab, template)
    prepared = talk.prepare(ask(tools=TOOLS, schema={"const": "yes"}, thinking=False))
    call = rendered_calls(talk, [("note_now", {})], end)
    pushed = kit.decode(prepared, "Well, yes.", fallback=call)
    assert (pushed.calls, pushed.text) == ([], '"yes"')
    assert kit.decode(prepared, call, fallback='"yes"').calls == [("note_now", {})]


SCHEMAS = [
    NOTE.parameters,
    obj(
        mode={"enum": ["on", "off", "on\nand", 3, None]},
        level={"type": "integer", "minimum": 2, "maximum": 9},
    ),
    obj(a={"type": "string", "minLength": 2, "maxLength": 4}, b={"type": "string", "pattern": "^[a-c]{3}$"}),
    obj(a={"type": ["string", "integer"]}, b={"anyOf": [TEXT, {"type": "array", "items": {"const": 1}}]}),
    obj(a={}, b={"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}),
    {"type": "object", "additionalProperties": {"type": "integer"}},
    {**obj(a={"$ref": "#/$defs/n"}), "$defs": {"n": obj(["v"], v={"const": "k"}, w={"$ref": "#/$defs/n"})}},
]


@families
def test_random_calls_validate(template, vocab, syntax, end):
    rng = random.Random(4)
    for schema in SCHEMAS:
        tool = Tool("t", "", schema, strict=True)
        request = ask(tools=(tool,), tool_choice="required", parallel_tool_calls=False, thinking=False)
        prepared = chat(vocab, template).prepare(request)
        ended = 0
        for _ in range(30):
            answer = babble(prepared, rng)
            if answer.ended:
                ((name, arguments),) = answer.calls
                assert (name, answer.text) == ("t", "")
                jsonschema.validate(arguments, schema)
                ended += 1
            if ended == (8 if vocab in kit.BYTE_VOCABS else 1):
                break
        assert ended, schema


@families
def test_any_tokens_at_all_give_well_formed_pieces(template, vocab, syntax, end):
    rng, words = random.Random(5), kit.vocab(vocab)
    prepared = chat(vocab, template).prepare(ask(tools=TOOLS, stop=("ab", "\n\n"), thinking=True))
    for _ in range(60 if vocab in kit.BYTE_VOCABS else 3):
        answer = babble(prepared, rng, steps=120)
        (answer.text + answer.reasoning).encode()
        assert not any(words.piece(token).decode() in answer.text for token in words.control_tokens)
        if answer.ended:
            assert all(name in ("note", "note_now") for name, _ in answer.calls)


CALL = '<tool_call>\n{"name": "note_now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("vocab", ["qwen2", "bytes"])
def test_text_comes_before_a_call_without_the_gap(vocab):
    answer = say(chat(vocab, kit.QWEN25).prepare(ask(tools=TOOLS)), "One < two.\n\n" + CALL)
    assert (answer.text, answer.calls) == ("One < two.", [("note_now", {})])


@pytest.mark.parametrize(
    ("vocab", "template"), [("qwen2", kit.QWEN25), ("bytes", kit.QWEN3), ("qwen2", None)]
)
def test_an_answer_that_is_a_call_without_its_tags_is_a_call(vocab, template):
    prepared = chat(vocab, template).prepare(ask(tools=TOOLS, thinking=False))
    answer = kit.decode(prepared, '{"name": "note", "arguments": {"body": "a"}}', fallback="\n</tool_call>")
    assert (answer.calls, answer.text) == ([("note", {"body": "a"})], "")
    for text in (
        '{"name": "other", "arguments": {}}',
        '{"name": "note"}',
        'So: {"name": "note", "arguments": {}}',
    ):
        assert say(prepared, text).text == text


SPACINGS = [
    '{ "name": "note", "arguments": {"body": "a"}}',
    '{"name":"note","arguments":{"body": "a"}}',
    '{\n  "name": "note",\n  "arguments": {"body": "a"}}',
    '{"name" : "note" , "arguments" : {"body": "a"}}',
]


@pytest.mark.parametrize("call", SPACINGS)
def test_a_call_without_its_tags_may_have_any_spacing(call):
    prepared = chat("qwen2", kit.QWEN25).prepare(ask(tools=TOOLS))
    for script, count in ((call, 1), (f"[\n  {call}\n]", 1), (f"{call}\n{call}", 2)):
        answer = kit.decode(prepared, script, fallback="}")
        assert (answer.calls, answer.text) == ([("note", {"body": "a"})] * count, "")
    undeclared = call.replace("note", "other")
    assert say(prepared, undeclared).text == undeclared


def test_text_that_only_starts_like_a_call_is_text():
    prepared = chat("qwen2").prepare(ask(tools=TOOLS))
    for script in ("Use `<tool_call>`, as in <tool_c", "a b \n"):
        assert say(prepared, script).text == script
    assert say(chat("llama-bpe", kit.LLAMA).prepare(ask(tools=TOOLS)), '{"nap": 1}').text == '{"nap": 1}'


@pytest.mark.parametrize("vocab", ["qwen2", "bytes"])
def test_tool_choice(vocab):
    def prepared(**options):
        return chat(vocab, kit.QWEN25).prepare(ask(tools=TOOLS, **options))

    assert accepts(prepared(), "Hello") and accepts(prepared(), CALL + "\n" + CALL)
    assert not accepts(prepared(tool_choice="required"), "Hello")
    assert not accepts(prepared(tool_choice="required"), "")
    assert not accepts(prepared(parallel_tool_calls=False), CALL + "\n" + CALL)
    assert accepts(prepared(tool_name="note_now"), CALL) and not accepts(prepared(tool_name="note"), CALL)
    assert not accepts(prepared(tool_choice="none"), CALL)


@pytest.mark.parametrize(
    ("vocab", "template", "call"),
    [("bytes", kit.QWEN25, CALL), ("llama-bpe", kit.LLAMA, '{"name": "note_now", "parameters": {}}')],
)
def test_tools_with_a_schema_allow_a_call_or_an_answer(vocab, template, call):
    prepared = chat(vocab, template).prepare(ask(tools=TOOLS, schema=obj(name=TEXT)))
    assert say(prepared, call).calls == [("note_now", {})]
    answer = say(prepared, '{"name": "note"}')
    assert (answer.text, answer.calls) == ('{"name": "note"}', [])
    assert not accepts(prepared, "Hello")


def test_stop_strings_and_bans_leave_arguments_alone():
    prepared = chat("bytes", kit.QWEN25).prepare(ask(tools=TOOLS, stop=("now",), banned=("name",)))
    assert say(prepared, CALL).calls == [("note_now", {})]


def test_gpt_oss_reasons_remarks_and_calls():
    script = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.note_now <|constrain|>json<|message|>{}"
    )
    answer = say(chat("bytes", kit.OSS).prepare(ask(tools=TOOLS)), script)
    assert (answer.reasoning, answer.text, answer.calls) == ("Hm.", "Wait.", [("note_now", {})])


def test_mistral_gets_ids_that_its_template_takes_back():
    answer = say(chat("bytes", kit.SMALL).prepare(ask(tools=TOOLS)), "[TOOL_CALLS]note_now[ARGS]{}")
    (start,) = [piece for piece in answer.pieces if isinstance(piece, CallStart)]
    assert len(start.id) == 9 and start.id.isalnum()


ODD = [
    obj(a={"type": "array", "items": TEXT, "uniqueItems": True}),
    obj(a={"type": "string", "pattern": "(?=x)"}),
    obj(a={"$ref": "#/nowhere"}),
    obj(a={"type": "text"}),
    obj(a=7),
    {"properties": ["a"], "required": True},
]


@pytest.mark.parametrize("template", [kit.QWEN25, kit.CODER, kit.GEMMA, kit.OSS])
def test_only_the_schema_that_cannot_be_compiled_is_loosened(template, caplog):
    talk = chat("bytes", template)
    for schema in ODD:
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            prepared = talk.prepare(ask(tools=(Tool("odd", "", schema), NOTE), thinking=False))
        assert ["'odd'" in message for message in caplog.messages] == [True], schema
        assert prepared.spec.tools["note"]["required"] == ["body"]
        strict = ask(tools=(Tool("odd", "", schema, strict=True),))
        if schema in ODD[:2]:
            assert "odd" in talk.prepare(strict).spec.validators
        else:
            with pytest.raises(HearthError, match="strict tool odd"):
                talk.prepare(strict)


def random_schema(rng, depth=0):
    atoms = [
        None,
        True,
        False,
        0,
        3,
        -1,
        1.5,
        "",
        "string",
        "object",
        "array",
        "#",
        "#/$defs/a",
        [],
        ["a"],
        {},
    ]
    if depth > 2 or rng.random() < 0.25:
        return rng.choice([*atoms, TEXT, [TEXT, {"type": "null"}]])
    keys = (
        "type properties required items enum const anyOf oneOf allOf $ref $defs a minItems maxLength pattern"
    )
    keys = [*keys.split(), "additionalProperties", "format", "maxItems", "minimum"]
    return {rng.choice(keys): random_schema(rng, depth + 1) for _ in range(rng.randint(1, 3))}


@pytest.mark.parametrize("template", [kit.QWEN25, kit.CODER, kit.GEMMA])
def test_nonsense_schemas_still_give_calls(template):
    rng = random.Random(6)
    for _ in range(60):
        schema = rng.choice([obj(a=random_schema(rng)), {"a": 1, **obj(a=TEXT), "anyOf": random_schema(rng)}])
        request = ask(tools=(Tool("t", "", schema),), tool_name="t", thinking=False)
        answer = babble(chat("bytes", template).prepare(request), rng, steps=80)
        assert not answer.ended or isinstance(answer.calls[0][1], dict), json.dumps(schema)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": (Tool('a"b'),)}, "no name for a tool"),
        ({"tools": (NOW, Tool(NOW.name, "Another."))}, "Two different tools"),
        ({"tools": TOOLS, "tool_name": "other"}, "not in tools"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": (Tool("a", "x" * 3_000_000),)}, "larger than"),
    ],
)
def test_bad_tools_are_refused(options, cause):
    with pytest.raises(HearthError, match=cause):
        chat("bytes").prepare(ask(**options))


@pytest.mark.parametrize(
    "form", ["[A, B]", "A\nB", "A\n</tool_call>\n<tool_call>\nB\n</tool_call>", "A,B\n\nDone. A"]
)
@pytest.mark.parametrize("parallel", [True, False])
def test_no_call_is_lost_after_one_without_tags(form, parallel):
    prepared = chat("bytes", kit.QWEN25).prepare(ask(tools=TOOLS, parallel_tool_calls=parallel))
    script = form.replace("A", '{"name": "note", "arguments": {"body": "a"}}')
    script = script.replace("B", '{"name": "note", "arguments": {"body": "b"}}')
    answer = kit.decode(prepared, script, fallback="}")
    both = [("note", {"body": "a"}), ("note", {"body": "b"})]
    assert (answer.calls, answer.text) == (both if parallel else both[:1], "")


def test_a_comma_that_the_mask_chose_adds_no_call():
    prepared = chat("qwen2", kit.LFM).prepare(ask(tools=TOOLS))
    undeclared = '<|tool_call_start|>[note_now(body="a")]'
    answer = kit.decode(prepared, undeclared, fallback="), note_now()]<|tool_call_end|>")
    assert answer.calls == [("note_now", {})]


@pytest.mark.parametrize("gap", ["", "\n", "  "])
def test_white_space_between_calls_is_no_part_of_a_name(gap):
    prepared = chat("qwen2", kit.LFM).prepare(ask(tools=TOOLS))
    answer = say(prepared, f"<|tool_call_start|>[note_now(),{gap}note_now()]<|tool_call_end|>")
    assert answer.calls == [("note_now", {})] * 2
