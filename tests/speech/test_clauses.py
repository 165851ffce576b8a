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
        ("你好。再见。", ["你好。", "再见。"]),
    ],
)
def test_what_is_said_does_not_depend_on_how_the_text_arrives(text, clauses, size):
    splitter = ClauseSplitter(markdown=True)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert [clause for piece in [*pieces, "\n"] for clause in splitter.add(piece)] == clauses


def test_text_without_marks_is_still_cut():
    clauses = list(ClauseSplitter(markdown=False).add("word " * 500 + "\n"))
    assert max(map(len, clauses)) <= 301 and " ".join(clauses).count("word") == 500
