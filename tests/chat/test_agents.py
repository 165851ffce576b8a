"""Tools as agents really send and use them."""

import random

import jsonschema
import pytest

from hearthd.protocol.requests import Message, Tool, ToolCall
from tests.chat import kit
from tests.chat.kit import accepts, ask, assistant, babble, chat, prompt_text, say, system, user

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}

# As pydantic and zod write them, with a parameter that is named like a keyword.
TASK = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "What to do."},
        "level": {"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}], "default": None},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}, "maxItems": 2},
        "undo": {"type": "array", "items": {"$ref": "#/properties/steps/items"}, "maxItems": 1},
        "wait": {"type": ["integer", "null"], "minimum": 0, "maximum": 9007199254740991},
        "where": {"anyOf": [{"const": "here"}, {"type": "array", "items": NUMBER}]},
    },
    "required": ["description"],
    "additionalProperties": False,
    "$defs": {
        "Level": {"title": "Level", "type": "string", "enum": ["low", "high"]},
        "Step": {
            "type": "object",
            "properties": {"type": {"const": "run"}, "then": {"$ref": "#/$defs/Step"}},
            "required": ["type"],
        },
    },
}
TOOLS = (Tool("task", "Plan.", TASK),)


def as_json(pairs):
    return "{" + ", ".join(f'"{key}": {value}' for key, value in pairs) + "}"


def as_xml(pairs):
    return "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)


WRITERS = {
    kit.QWEN25: lambda pairs: f'<tool_call>\n{{"name": "t", "arguments": {as_json(pairs)}}}\n</tool_call>',
    kit.SMALL: lambda pairs: f"[TOOL_CALLS]t[ARGS]{as_json(pairs)}",
    kit.OSS: lambda pairs: f" to=functions.t<|channel|>commentary json<|message|>{as_json(pairs)}",
    kit.CODER: lambda pairs: f"<tool_call>\n<function=t>\n{as_xml(pairs)}</function>\n</tool_call>",
    kit.GEMMA: lambda pairs: f"<|tool_call>call:t{{{','.join(f'{k}:{v}' for k, v in pairs)}}}<tool_call|>",
}


def talk(template):
    return chat("gemma-4" if template == kit.GEMMA else "bytes", template)


@pytest.mark.parametrize("template", WRITERS)
@pytest.mark.parametrize("names", ["abcd", "abcdefghijkl"])
def test_no_argument_is_lost_for_coming_out_of_order(template, names):
    schema = {"type": "object", "properties": dict.fromkeys(names, NUMBER), "required": ["b"]}
    prepared = talk(template).prepare(ask(tools=(Tool("t", "", schema),), tool_name="t", thinking=False))
    for order in ("b", "dcba", "cab", "bda"):
        pairs = [(name, 10 + at) for at, name in enumerate(order)]
        assert say(prepared, WRITERS[template](pairs)).calls == [("t", dict(pairs))]
    for order in ("", "da", "bb", "bz"):
        assert not accepts(prepared, WRITERS[template]([(name, 1) for name in order])), order


@pytest.mark.parametrize("template", WRITERS)
def test_generated_schemas_are_enforced_in_full(template):
    for arguments in calls_of(template, TASK, strict=True):
        jsonschema.validate(arguments, TASK)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def calls_of(template, schema, *, strict):
    request = ask(tools=(Tool("t", "", schema, strict),), tool_name="t", thinking=False)
    prepared, rng = chat("bytes", template).prepare(request), random.Random(7)
    answers = [babble(prepared, rng) for _ in range(12)]
    calls = [answer.calls[0][1] for answer in answers if answer.ended]
    assert calls
    return calls


@pytest.mark.parametrize("template", [kit.QWEN25, kit.CODER, kit.GEMMA])
def test_tagged_unions_and_keywords_that_restrict_nothing_can_be_strict(template):
    schema = record(
        a={"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n=NUMBER)]},
        b={"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER},
        c={"type": "array", "items": NUMBER, "uniqueItems": False},
        d={"anyOf": [{"not": {}}, NUMBER]},
    )
    for arguments in calls_of(template, schema, strict=True):
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("template", [kit.QWEN25, kit.CODER, kit.GEMMA])
def test_one_odd_keyword_does_not_cost_a_tool_its_bounds(template):
    kept = {
        "level": {"type": "integer", "minimum": 1, "maximum": 3},
        "mode": {"allOf": [{"enum": ["x"]}]},
        "counts": {"type": "object", "additionalProperties": NUMBER},
    }
    schema = record(**kept, ids={"type": "array", "items": NUMBER, "uniqueItems": True})
    for arguments in calls_of(template, schema, strict=False):
        jsonschema.validate(arguments, record(**kept))


@pytest.mark.parametrize(
    "bound", [{"maxLength": 64}, {"maxLength": 256}, {"maxLength": 65536}, {"pattern": "^.{1,2000}$"}]
)
def test_a_long_bare_string_does_not_fail_in_the_middle_of_a_call(bound):
    prepared = chat("qwen2", kit.CODER).prepare(ask(tools=(Tool("t", "", record(a={**TEXT, **bound})),)))
    assert say(prepared, WRITERS[kit.CODER]([("a", "é <b> c")])).calls == [("t", {"a": "é <b> c"})]


@pytest.mark.slow
def test_hundreds_of_tools_with_optional_parameters_fit_one_grammar():
    schema = {"type": "object", "properties": dict.fromkeys("abcdef", NUMBER)}
    tools = tuple(Tool("t" + str(n or ""), "", schema) for n in range(600, -1, -1))
    prepared = chat("gemma-4", kit.GEMMA, 65536).prepare(ask(tools=tools))
    assert say(prepared, WRITERS[kit.GEMMA]([("f", 1), ("a", 2)])).calls == [("t", {"f": 1, "a": 2})]


def test_gemmas_thoughts_stay_out_of_the_content_wherever_they_come():
    script = "<|channel>thought\nA<channel|><|channel>thought\nB<channel|>Hi<|channel>thought\nC<channel|>"
    for tools in ((), TOOLS):
        answer = say(talk(kit.GEMMA).prepare(ask(tools=tools, thinking=True)), script + " you<channel|>.")
        assert (answer.reasoning, answer.text) == ("ABC", "Hi you.")


def test_gemma_is_shown_every_parameter_with_its_type():
    text = prompt_text(talk(kit.GEMMA), ask(tools=TOOLS)).replace('<|"|>', "'")
    assert "description:{description:'What to do.',type:'STRING'}" in text
    assert "level:{enum:['low','high'],nullable:true,type:'STRING'}" in text
    assert "wait:{nullable:true,type:'INTEGER'}" in text
    assert text.count("type:{enum:['run'],type:'STRING'}") == 2
    assert "here" in text.partition("where:")[2] and "type:''" not in text and "$ref" not in text


def test_references_and_choices_cannot_blow_up_gemmas_prompt():
    for combine in (lambda ref: {"properties": {"a": ref, "b": ref}}, lambda ref: {"anyOf": [ref, ref]}):
        levels = {f"d{n}": {"type": "object", **combine({"$ref": f"#/$defs/d{n + 1}"})} for n in range(40)}
        schema = {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": {**levels, "d40": TEXT}}
        assert talk(kit.GEMMA).count(ask(tools=(Tool("t", "", schema),))) < 20_000


def step(text, reasoning=""):
    call = ToolCall("", "task", {"description": "x"})
    return assistant(text, call, reasoning=reasoning), Message("tool", "done")


def test_gemmas_tool_loop_only_ever_adds_to_its_prompt():
    messages = [user("go")]
    for text in ("First this.", "", "Now <|tool_call> that."):
        before = prompt_text(talk(kit.GEMMA), ask(*messages, tools=TOOLS, thinking=True))
        messages += step(text, "Hm.")
        written = f'<|channel>thought\nHm.\n<channel|>{text}<|tool_call>call:task{{description:<|"|>x<|"|>}}'
        result = '<tool_call|><|tool_response>response:task{value:<|"|>done<|"|>}<tool_response|>'
        after = prompt_text(talk(kit.GEMMA), ask(*messages, tools=TOOLS, thinking=True))
        assert after == before + written + result


def test_gemmas_turns_open_and_close_in_pairs_and_leave_it_the_word():
    rng = random.Random(8)
    parts = [[user("u")], [system("s")], [assistant("a")], step("t"), step(""), step("t")[:1]]
    for _ in range(80):
        messages = [user("go"), *(message for part in rng.choices(parts, k=4) for message in part)]
        *closed, last = prompt_text(talk(kit.GEMMA), ask(*messages, tools=TOOLS)).split("<turn|>\n")
        assert all(turn.count("<|turn>") == 1 for turn in [*closed, last]), messages
        assert last.startswith("<|turn>model\n") and not last.endswith("<|tool_response>"), messages
