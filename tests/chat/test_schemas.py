"""Schemas as apps generate them: what a grammar can hold is held, and the rest is checked afterwards."""

import json
import random

import jsonschema
import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import Tool
from tests.chat import kit
from tests.chat.kit import accepts, ask, babble, chat, say

NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
ROOMS = {"type": "array", "items": {"enum": ["hall", "attic"]}, "uniqueItems": True}
PAIR = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}}


def prepared(schema):
    return chat("bytes").prepare(ask(schema=schema))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (ROOMS, ['["attic", "hall"]', "[]"], ['["hall", "hall"]']),
        (ROOMS | {"minItems": 2}, ['["hall", "attic"]'], ['["hall"]']),
        (
            TEXT | {"format": "time"},
            ['"07:00:00"', '"23:59:59.5+01:00"'],
            ['"24:00:00"', '"07:00:00.0000000"'],
        ),
        (
            TEXT | {"format": "date-time"},
            ['"2030-01-31T07:00:00Z"'],
            ['"2030-04-31T07:00:00Z"', '"2030-01-31T07:00:00.0000000Z"'],
        ),
        (TEXT | {"format": "duration"}, ['"P1DT2H"', '"PT5M"'], ['"P"', f'"P{"1" * 20}D"']),
        (TEXT | {"format": "email"}, ['"a@b.org"'], ['"a"', f'"{"a" * 260}@b.org"']),
        (
            PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a": 1}', '{"b": 1}'],
            ["{}", '{"a": 1, "b": 1}'],
        ),
        (PAIR | {"not": {"required": ["b"]}}, ['{"a": 1}'], ['{"b": 1}']),
        ({"properties": {"a": NUMBER | {"required": True}}, "type": "object"}, ['{"a": 1}'], ["{}"]),
    ],
)
def test_the_grammar_holds_it(schema, good, bad):
    assert [say(prepared(schema), text).text for text in good] == good
    assert not any(accepts(prepared(schema), text) for text in bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (PAIR | {"dependencies": {"a": ["b"]}}, '{"a": 1, "b": 2}', '{"a": 1}'),
        (PAIR | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, '{"b": 2}', '{"a": 1}'),
        ({"oneOf": [NUMBER, {"type": "number"}]}, "1.5", "1"),
        (NUMBER | {"maximum": 100, "exclusiveMaximum": False, "not": {"enum": [7]}}, "50", "7"),
        (TEXT | {"not": {"const": "no"}}, '"yes"', '"no"'),
        (TEXT | {"pattern": "^(?!\\.)(?<rest>.+)$"}, '"a.b"', '".ab"'),
        ({"type": "array", "items": NUMBER, "contains": {"const": 3}}, "[1, 3]", "[1]"),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}'),
    ],
)
def test_the_rest_is_checked_and_an_answer_that_does_not_fit_never_ends_well(schema, good, bad):
    assert say(prepared(schema), good).text == good
    assert not accepts(prepared(schema), "true")
    with pytest.raises(HearthError, match="breaks the schema"):
        say(prepared(schema), bad)


def test_a_long_or_open_list_loses_its_repeats():
    many = {"type": "array", "items": {"enum": list("abcdefgh")}, "uniqueItems": True}
    schema = {
        "type": "object",
        "properties": {"x": many, "y": {"anyOf": [many | {"items": TEXT}, {"type": "null"}]}},
    }
    answer = say(prepared(schema), '{"x": ["b", "a", "b"], "y": ["é", "é"]}')
    assert answer.text == '{"x": ["b", "a"], "y": ["é"]}'
    assert not accepts(prepared(many), json.dumps(["a"] * 9))
    assert say(prepared(many), '["a", "a"', end=False).text == '["a", "a"'


def test_a_pattern_that_would_not_end_fails_only_its_answer():
    with pytest.raises(HearthError, match="takes too long"):
        say(prepared(TEXT | {"pattern": "^(?=(a+)+b)"}), json.dumps("a" * 60))


LEVEL = {
    "type": "object",
    "properties": {"level": NUMBER, "mode": {"enum": ["on", "off"]}},
    "required": ["level", "mode"],
}
POINTER = {"$ref": "#/$defs/Level", "$defs": {"Level": LEVEL}}


@pytest.mark.parametrize("template", [kit.QWEN25, kit.CODER, kit.GEMMA])
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (POINTER, LEVEL),
        (
            LEVEL | {"properties": LEVEL["properties"] | {"more": POINTER}},
            LEVEL | {"properties": LEVEL["properties"] | {"more": LEVEL}},
        ),
        (LEVEL | {"properties": LEVEL["properties"] | {"lost": {"$ref": "#/$defs/Gone"}}}, LEVEL),
        ({"properties": {"rooms": ROOMS}, "required": ["rooms"]},) * 2,
    ],
)
def test_a_tools_sound_parameters_keep_their_types(template, sent, meant):
    request = ask(
        tools=(Tool("set", "", sent),) * 2, tool_choice="required", parallel_tool_calls=False, thinking=False
    )
    call, rng = chat("bytes", template).prepare(request), random.Random(1)
    answers = [answer for _ in range(8) if (answer := babble(call, rng)).ended]
    assert answers
    for answer in answers:
        jsonschema.validate(answer.calls[0][1], meant)


def test_a_strict_tools_call_is_checked():
    tool = Tool("set", "", PAIR | {"dependencies": {"a": ["b"]}}, strict=True)
    call = chat("bytes", kit.QWEN25).prepare(ask(tools=(tool,)))
    with pytest.raises(HearthError, match="call of set"):
        say(call, '<tool_call>\n{"name": "set", "arguments": {"a": 1}}\n</tool_call>')


def test_a_multi_select_cannot_fall_short_once_its_repeats_are_gone():
    many = {"type": "array", "items": {"enum": list("abcdef")}, "uniqueItems": True, "minItems": 2}
    assert not accepts(prepared(many), '["a", "a"]')
    assert say(prepared(many), '["f", "b", "f", "c"]').text == '["f", "b", "c"]'


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [(TEXT | {"maxLength": 2.0}, '"ab"', '"abc"'), ({"type": "array", "minItems": 1.0}, "[1]", "[]")],
)
def test_a_whole_number_is_one_however_it_is_spelt(schema, good, bad):
    assert accepts(prepared(schema), good) and not accepts(prepared(schema), bad)
