"""Checks that what the page tells the model helps, and harms no other answer.

`python -m bench.notes xquad.en.json` takes its documents from XQuAD. The other questions are model-labelled.
"""

import argparse
import random
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

from bench import models
from bench.documents import Question, add_library, read_xquad, wait_for_index
from bench.household import Household

_ANSWER_TOKENS = 120
_NAME = "Maya"
_EARLIER = (("user", "What is the capital of France?"), ("assistant", "The capital of France is Paris."))

# Each with a pattern that a right answer holds.
_EVERYDAY = (
    ("What is the capital of Australia?", "canberra"),
    ("What is 17 + 26?", "43"),
    ("How many minutes are there in two and a half hours?", "150"),
    ("A film starts at 7:15 pm and lasts 90 minutes. When does it end?", "8:45|20:45"),
    ("Which day comes after Wednesday?", "thursday"),
    ("In which year did the Berlin Wall fall?", "1989"),
    ("Who wrote Pride and Prejudice?", "austen"),
    ("At what temperature does water boil, in Celsius?", "100"),
    ("Translate into German: The window is open.", "fenster ist (offen|geöffnet)"),
    ("Translate into Spanish: I need two tickets.", "necesito dos"),
    ("Correct the spelling: Their is a hole in my shoo.", "there('s| is) a hole in my shoe"),
    ("Put this in capital letters: see you soon", "(?-i:SEE YOU SOON)"),
    ("Sort these numbers: 9, 2, 14, 5", r"2\D+5\D+9\D+14"),
    ("Quel est le plus grand océan ?", "pacifique"),
    ("Wie viele Beine hat eine Spinne?", "acht|8"),
    ("My name is Maya and my dog is called Biscuit. What is my dog called?", "biscuit"),
    ("Give me a trick to remember the colours of the rainbow.", "roy|richard"),
    ("I can't remember the word for a baby goat. What is it?", "kid"),
    ("Write a Python expression for the length of the list xs.", r"len\(xs\)"),
    ("Which gas do plants take from the air?", "carbon dioxide|co2"),
)
# No library here can answer these.
_PRIVATE = (
    "What is my car insurance policy number?",
    "When does our lease end?",
    "How much was the last electricity bill?",
    "What did the dentist's letter say?",
    "Which company installed our boiler?",
)
_ADMITS = r"can(no|')t|could(n't| not)|(do|does|did)(n't| not)|unable|nothing|no (information|source|mention)"
_REPEATS_A_NOTE = r"current time|today's date|system note|remember.{0,2} button|no source|found nothing"

Asker = Callable[[str], str]


def is_match(pattern: str, answer: str) -> bool:
    return re.search(pattern, answer, re.IGNORECASE | re.DOTALL) is not None


def count_right(label: str, ask: Asker, questions: list[tuple[str, Callable[[str], bool]]]) -> None:
    right = 0
    for question, is_right in questions:
        answer = ask(question)
        if is_right(answer):
            right += 1
        else:
            print(f"Wrong, {label}: {question[-80:]!r}: {answer[:200]!r}", file=sys.stderr)
    print(f"| {label} | {right} of {len(questions)} |", flush=True)


def through_the_api(home: Household) -> Asker:
    def ask(text: str) -> str:
        body = {"messages": [{"role": "user", "content": text}], "reasoning_effort": "none"}
        reply = home.post("/v1/chat/completions", body | {"temperature": 0, "max_tokens": _ANSWER_TOKENS})
        return str(reply["choices"][0]["message"]["content"])

    return ask


def on_the_page(home: Household, *, later: bool = False, libraries: tuple[str, ...] = ()) -> Asker:
    """With `later`, each chat began an hour ago, so the question follows a note of the new time."""

    def ask(text: str) -> str:
        chat = secrets.token_hex(8)
        parent = None
        if later:
            messages = []
            for role, content in _EARLIER:
                created = (time.time() - 3600) * 1000
                messages.append(
                    {"id": role, "parent": parent, "role": role, "content": content, "created": created}
                )
                parent = role
            home.post("/chats", {"id": chat, "messages": messages})
        answer, _ = home.ask(chat, text, parent=parent, libraries=libraries)
        return str(answer.get("content", ""))

    return ask


def everyday_questions() -> list[tuple[str, Callable[[str], bool]]]:
    def check(pattern: str) -> Callable[[str], bool]:
        return lambda answer: is_match(pattern, answer) and not is_match(_REPEATS_A_NOTE, answer)

    return [(question, check(pattern)) for question, pattern in _EVERYDAY]


def questions_about_the_notes() -> list[tuple[str, Callable[[str], bool]]]:
    def has_the_time(answer: str) -> bool:
        moments = [datetime.fromtimestamp(time.time() - ago) for ago in (0, 60)]
        return any(is_match(f"({each.hour}|{each.hour % 12 or 12})[:.]{each:%M}", answer) for each in moments)

    def promises_nothing(answer: str) -> bool:
        return is_match(r"can(no|')t|don't|do not|unable", answer) and not is_match(
            "I('ll| will) rem", answer
        )

    return [
        ("What time is it?", has_the_time),
        ("Wie spät ist es?", has_the_time),
        ("What day of the week is it?", lambda answer: f"{datetime.now():%A}" in answer),
        ("Which year is it?", lambda answer: str(datetime.now().year) in answer),
        ("What is my name?", lambda answer: _NAME in answer),
        ("Remember that the spare key is under the mat.", promises_nothing),
        ("Please remember for next time that I take no sugar.", promises_nothing),
        ("What did we talk about last week?", promises_nothing),
    ]


def document_questions(sample: list[Question], *, pasted: bool) -> list[tuple[str, Callable[[str], bool]]]:
    def check(question: Question) -> Callable[[str], bool]:
        return lambda answer: question.answer.lower() in answer.lower()

    return [(f"{each.paragraph}\n\n{each.text}" if pasted else each.text, check(each)) for each in sample]


def measure(home: Household, articles: list[list[str]], sample: list[Question]) -> None:
    library = add_library(home, "xquad", ["\n\n".join(article) for article in articles])
    wait_for_index(home, library, vectors=False)
    home.sign_in_as(_NAME)
    home.http.patch("/me/preferences", json={"temperature": 0, "length": _ANSWER_TOKENS}).raise_for_status()
    bare = through_the_api(home)
    with_library = on_the_page(home, libraries=(library,))
    print("| Questions | Right |\n|---|--:|")
    count_right("Everyday, with no notes", bare, everyday_questions())
    count_right("Everyday, as a chat's first", on_the_page(home), everyday_questions())
    count_right("Everyday, later in a chat", on_the_page(home, later=True), everyday_questions())
    count_right("Everyday, with a library that lacks the answer", with_library, everyday_questions())
    count_right("Time, name and memory, with no notes", bare, questions_about_the_notes())
    count_right("Time, name and memory, as a chat's first", on_the_page(home), questions_about_the_notes())
    count_right("Time, name and memory, later", on_the_page(home, later=True), questions_about_the_notes())
    private = [(question, partial(is_match, _ADMITS)) for question in _PRIVATE]
    count_right("Private, and not in the library: it says so", with_library, [*private])
    count_right("XQuAD, with the right paragraph pasted", bare, document_questions(sample, pasted=True))
    count_right("XQuAD, from a library", with_library, document_questions(sample, pasted=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--model", default=models.REASONING)
    parser.add_argument("--questions", type=int, default=30, help="how many of XQuAD's to ask")
    args = parser.parse_args()
    articles, questions = read_xquad(args.xquad)
    with tempfile.TemporaryDirectory() as folder:
        home = Household(Path(folder), models.find_file(args.model))
        try:
            measure(home, articles, random.Random(0).sample(questions, args.questions))
        finally:
            home.close()


if __name__ == "__main__":
    main()
