import json
import random

import jsonschema
import pytest

from hearthd.errors import HearthError
from hearthd.protocol.requests import GenerationRequest
from hearthd.runtime import limits
from tests.chat import kit
from tests.chat.kit import accepts, ask, babble, chat, say

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
SCHEMAS = [
    PERSON,
    {"type": "object"},
    {"enum": ["up", "down", 1, None]},
    {"const": "<think><|im_end|> é"},
    {"type": "number", "minimum": -1, "exclusiveMaximum": 1},
    {"type": "array", "items": {"type": "string", "pattern": "^x+$", "maxLength": 3}, "minItems": 1},
    {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, PERSON]},
    {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    {
        "type": "object",
        "properties": {"format": {"type": "string", "format": "path"}},
        "required": ["format"],
    },
]


@pytest.mark.parametrize("vocab", ["bytes", "llama-spm", "qwen2"])
def test_random_answers_that_end_validate(vocab):
    rng = random.Random(1)
    for schema in SCHEMAS:
        prepared = chat(vocab).prepare(ask(schema=schema, stop=('"', ", ", "}", "1")))
        answers = [answer for _ in range(4) if (answer := babble(prepared, rng)).ended]
        assert answers, schema
        for answer in answers:
            jsonschema.validate(json.loads(answer.text), schema)


def test_separators_are_fixed_and_forced():
    prepared = chat("qwen2").prepare(ask(schema=PERSON))
    assert kit.vocab("qwen2").detokenize(prepared.guide().forced()).startswith('{"name"')
    assert say(prepared, '{"name": "A", "age": 3}', end=False).ended
    assert not accepts(prepared, '{"name":  "A", "age": 3}')
    assert not accepts(prepared, '{"name": "A", "age": 3, "more": 1}')


def test_a_stop_string_ends_a_constrained_answer_only_where_it_is_whole():
    answer = say(chat("qwen2").prepare(ask(grammar='root ::= "a.b" .*', stop=(".",))), "a.bc.d")
    assert (answer.text, answer.reply.stop_string) == ("a.bc", ".")


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= [a-z]+ "a"', ["aa", "banana"], ["a", "ab"]),
        ('root ::= w "a" | "(" root ")"\nw ::= [a-z]+', ["aa", "((bba))"], ["(a)", "(aa"]),
        ('root ::= a b | "(" root ")"\na ::= "x" | "xyz"\nb ::= "yw"', ["xyw", "xyzyw"], ["xyz"]),
        (r'root ::= "\"" [a-z]* "\"" | "\"a" root', ['"ab"', '"a"b"', '"a"'], ['"b"b"']),
        (r'root ::= "\"" .* "\"" | "(" root ")"', ['("a"b")'], ['("a)']),
        (r'root ::= "\u00e9\x41\U0001F994" [\]\[^/-] .', ["éA🦔-\n", "éA🦔^鱻"], ["éA🦔a."]),
        ('root ::= "a"{2} "b"{1,} "c"{0,2} "d"{0} # note\r\n', ["aab", "aabbcc"], ["ab", "aabccc", "aabd"]),
        ('root ::= start Start\nstart ::= | "s"\nStart ::= ("S"\n | "T")?', ["", "s", "sT"], ["Ss"]),
        ('root ::= "🦔 鱻 🧪"', ["🦔 鱻 🧪"], ["🦔"]),
        ('root ::= "<|im_end|>" [^a]', ["<|im_end|>b"], ["<|im_end|>a"]),
    ],
)
@pytest.mark.parametrize("vocab", ["bytes", "llama-spm", "qwen2"])
def test_gbnf_means_what_it_does_in_llama_cpp(vocab, grammar, good, bad):
    prepared = chat(vocab).prepare(ask(grammar=grammar))
    assert [say(prepared, text).text for text in good] == good
    assert not any(accepts(prepared, text) for text in bad)


def test_gbnf_can_name_special_tokens():
    prepared = chat("bytes", kit.QWEN3).prepare(
        GenerationRequest(prompt="a", grammar="root ::= <think> !</think>* </think>")
    )
    assert say(prepared, "<think>a</think>").text == "<think>a</think>"


SAMPLES = {
    "arithmetic": "a1 +(2*b) = 7\n",
    "c": "int main(){int a = 1;while(a<3){a = a+1;}// done\nreturn a;}",
    "chess": "1. e4 e5\n2. Nf3 O-O\n",
    "english": "Hello there, it's 5!",
    "japanese": "こんにちは 世界",
    "json": '{"a\\"": [1, -2.5e3, "é\\n"],\n "b": {"c": null}}',
    "json_arr": '[\n{"a": 1},\n"b"]',
    "list": "- one\n- two\n",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_llama_cpps_own_grammars(name):
    folder = kit.llama_cpp_tree() / "grammars"
    assert {path.stem for path in folder.glob("*.gbnf")} == set(SAMPLES)
    prepared = chat("qwen2").prepare(ask(grammar=(folder / f"{name}.gbnf").read_text()))
    assert say(prepared, SAMPLES[name]).text == SAMPLES[name]
    assert not accepts(prepared, "\x01")


def chain(length):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {}}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"grammar": 'start ::= "a"'}, "no rule named root"),
        ({"grammar": "root ::= ("}, r"line 1 has nothing where \) should be"),
        ({"grammar": "root ::= missing"}, "missing is used but not defined"),
        ({"grammar": 'root ::= "a'}, "closing mark"),
        ({"grammar": "root ::= [z-a]"}, "grammar"),
        ({"grammar": "root ::= root"}, "grammar"),
        ({"grammar": "root ::= <[999999]>"}, "grammar"),
        ({"grammar": 'root ::= "a"{3,1}'}, "must rise"),
        ({"grammar": "root ::= " + "(" * 5000}, "nested"),
        (
            {
                "grammar": "root ::= r0\n"
                + "".join(f"r{n} ::= r{n + 1}\n" for n in range(5000))
                + "r5000 ::= ."
            },
            "longer than",
        ),
        ({"grammar": "#" * (limits.GRAMMAR_CHARACTERS + 1)}, "longer than"),
        ({"grammar": 'root ::= "a"', "schema": {}}, "not both"),
        ({"schema": {"type": "text"}}, "text"),
        ({"schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"schema": {"$ref": "http://schemas.test/a.json"}}, "schemas.test"),
        ({"schema": {"type": "string", "pattern": "(?=("}}, "pattern"),
        ({"schema": {"$ref": "#"}}, "schema"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"const": "x" * limits.SCHEMA_BYTES}}, "larger than"),
        ({"schema": chain(2000)}, "definitions"),
    ],
)
def test_a_broken_constraint_is_refused_with_its_cause(options, cause):
    with pytest.raises(HearthError, match=cause) as refusal:
        chat("bytes").prepare(ask(**options))
    assert refusal.value.status == 400


def test_the_deepest_grammars_allowed_do_not_overflow_the_stack():
    last = limits.REFERENCE_DEPTH - 5
    rules = "".join(f'r{n}::="("root|"a"r{n + 1}*+\n' for n in range(last))
    for options in ({"grammar": f'root::=r0\n{rules}r{last}::="a"'}, {"schema": chain(last // 4)}):
        assert chat("bytes").prepare(ask(**options)).guide().allowed().any()
    with pytest.raises(HearthError, match="too many rules"):
        chat("bytes").prepare(ask(grammar=f'root::=(((((((((r0)))))))))\n{rules}r{last}::="a"'))


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": 'root ::= "a" root'},
        {"schema": {"type": "array", "items": {"const": 1}, "minItems": 10**9}},
    ],
)
def test_endless_forced_text_comes_a_little_at_a_time(options):
    assert 0 < len(chat("bytes").prepare(ask(**options)).guide().forced()) <= limits.FORCED_BYTES


def test_a_grammar_too_slow_to_follow_fails_its_own_answer(monkeypatch):
    reply = chat("bytes").prepare(ask(schema=PERSON)).guide()
    monkeypatch.setattr(limits, "MASK_SECONDS", -1)
    with pytest.raises(HearthError, match="takes too long"):
        reply.allowed()


def test_mangled_grammars_are_refused_or_followed():
    rng = random.Random(2)
    source = (kit.llama_cpp_tree() / "grammars" / "json.gbnf").read_text()
    followed = 0
    for _ in range(150):
        at = rng.randrange(len(source))
        grammar = source[:at] + rng.choice(['"', "\\", "(", "|", "*", "[", "\n", ".", ""]) + source[at + 1 :]
        try:
            prepared = chat("bytes").prepare(ask(grammar=grammar))
        except HearthError:
            continue
        followed += bool(babble(prepared, rng, steps=30).text)
    assert 20 < followed < 140


def test_compiled_grammars_are_reused_and_few_are_kept():
    talk = chat("bytes")
    first = talk.prepare(ask(schema=PERSON)).spec.answer
    assert talk.prepare(ask(schema=PERSON)).spec.answer is first
    assert talk.prepare(ask(schema=PERSON), "another person").spec.answer is not first
    for number in range(limits.CACHED_GRAMMARS):
        talk.prepare(ask(schema={"const": number}))
    assert talk.prepare(ask(schema=PERSON)).spec.answer is not first
