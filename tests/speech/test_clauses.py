import pytest

from hearthd.serving.speech.clauses import ClauseSplitter


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("text", "clauses"),
    [
        ("Well, Dr. Watson paid 3.50 for it. Why?", ["Well,", "Dr. Watson paid 3.50 for it.", "Why?"]),
        ("# Tea\n1. Boil **water** 🫖\n- [x] Pour", ["Tea.", "1. Boil water.", "Pour."]),
        ("Run:\n```sh\nrm a. b\n```\nDone [1].", ["Run:", "Done ."]),
        ("1. ```sh\n   ls\n   ```\n2. Look", ["2. Look."]),
        ("See [one, two](http://a.example/b.c) now", ["See one, two now."]),
        ("| a | b |\n|---|---|\n| 1 | 2 |", ["a, b.", "1, 2."]),
        ("On March 3, 2025, add 1 tsp. of it", ["On March 3, 2025,", "add 1 tsp. of it."]),
        ("Wait 5 min. Then 👍🏽 go 👨‍👩‍👧 ❤️ home", ["Wait 5 min.", "Then go home."]),
        ("你好。再见。", ["你好。", "再见。"]),
    ],
)
def test_what_is_said_does_not_depend_on_how_the_text_arrives(text, clauses, size):
    splitter = ClauseSplitter("en")
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert [clause for piece in [*pieces, "\n"] for clause in splitter.add(piece)] == clauses


@pytest.mark.parametrize(
    ("language", "text", "phrase"),
    [
        ("en", "You could make pasta with some", "You could make pasta,"),
        ("en", "You could make pasta wit", ""),
        ("en", "It takes 10 to 15 min", ""),
        ("en", "You could make pasta with rice.", ""),
        ("en", "See [the best recipe for rice and ", ""),
        ("en", "```\nwait here now and then ", ""),
        (
            "de",
            "Du könntest heute Abend einfach frische Nudeln mit ",
            "Du könntest heute Abend einfach frische Nudeln,",
        ),
    ],
)
def test_a_waiting_listener_gets_a_phrase_of_an_unfinished_clause(language, text, phrase):
    splitter = ClauseSplitter(language)
    assert not list(splitter.add(text))
    assert splitter.take_phrase() == phrase


def test_a_german_ordinal_ends_no_sentence():
    assert list(ClauseSplitter("de").add("Am 3. Mai. Gut.\n")) == ["Am 3. Mai.", "Gut."]


def test_text_without_marks_is_still_cut():
    clauses = list(ClauseSplitter("en").add("word " * 500 + "\n"))
    assert max(map(len, clauses)) <= 301 and " ".join(clauses).count("word") == 500
