"""Measure how well and how fast hearthd answers from documents. Its argument is XQuAD's xquad.en.json."""

import argparse
import contextlib
import html
import json
import random
import re
import secrets
import statistics
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import models, page
from bench.__main__ import hardware, say
from bench.household import Household
from hearthd.documents import index
from hearthd.documents.passages import PASSAGE_BYTES
from hearthd.models import recommended

EMBEDDER = recommended.ENGLISH_EMBEDDER.source
MULTILINGUAL_EMBEDDER = recommended.MULTILINGUAL_EMBEDDER.source
RERANKER = recommended.RERANKER.source
_PASSAGES = 100_000


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    article: int
    paragraph: str

    def is_answered_by(self, passage: str) -> bool:
        """The answer must be there, beside a good part of the paragraph that it was asked about."""
        shared = (passage[at : at + 40] in self.paragraph for at in range(0, len(passage), 20))
        return self.answer in passage and any(shared)


def read_xquad(path: Path) -> tuple[list[list[str]], list[Question]]:
    articles = [each["paragraphs"] for each in json.loads(path.read_bytes())["data"]]
    questions = [
        Question(asked["question"], asked["answers"][0]["text"], number, paragraph["context"])
        for number, article in enumerate(articles)
        for paragraph in article
        for asked in paragraph["qas"]
    ]
    return [[paragraph["context"] for paragraph in article] for article in articles], questions


def add_library(home: Household, name: str, texts: list[str]) -> str:
    """The files' names say nothing of what they hold."""
    (folder := home.folder.with_name(name)).mkdir()
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_text(text)
    home.command("library", "add", name, str(folder))
    while not (found := [each for each in home.get("/libraries")["libraries"] if each["name"] == name]):
        time.sleep(0.2)
    return str(found[0]["id"])


def wait_for_index(home: Household, library: str, *, vectors: bool) -> None:
    while True:
        [now] = [each for each in home.get("/libraries")["libraries"] if each["id"] == library]
        if now["listed"] and not now["waiting"] and not (vectors and now["embedded"] < now["passages"]):
            return
        time.sleep(0.5)


def search(home: Household, library: str, question: Question, ranker: str = "auto") -> list[dict[str, Any]]:
    body = {"query": question.text, "max_num_results": 3, "ranking_options": {"ranker": ranker}}
    return list(home.post(f"/v1/vector_stores/{library}/search", body)["data"])


def retrieval(home: Household, articles: list[list[str]], questions: list[Question], asked: int) -> None:
    """Eight documents of six articles each."""
    texts = ["\n\n".join(text for article in articles[at::8] for text in article) for at in range(8)]
    library = add_library(home, "xquad", texts)
    for label, model in (("Words", ""), ("Words and vectors", EMBEDDER), ("With the reranker", RERANKER)):
        if model:
            home.command("model", "add", model)
        wait_for_index(home, library, vectors=bool(model))
        began = time.perf_counter()
        hits = [
            any(q.is_answered_by(each["content"][0]["text"]) for each in search(home, library, q))
            for q in questions
        ]
        seconds = (time.perf_counter() - began) / len(questions)
        print(
            f"{label}: {statistics.mean(hits):.1%} in the top three, {1000 * seconds:.0f} ms a search",
            flush=True,
        )
    sample = random.Random(0).sample(questions, asked)
    for label, libraries in (("without", []), ("with", [library])):
        answers = [home.ask(secrets.token_hex(8), each.text, libraries=libraries)[0] for each in sample]
        right = [
            _plain(q.answer) in _plain(a.get("content", "")) for q, a in zip(sample, answers, strict=True)
        ]
        print(f"Right answers {label} sources: {sum(right)} of {asked}", flush=True)


def _sources(home: Household, library: str, question: str) -> list[str]:
    """What the model is given, after every cut-off. The answer is stopped as soon as that is known."""
    chat = secrets.token_hex(8)
    body = {"id": chat, "question": secrets.token_hex(8), "content": question, "libraries": [library]}
    home.post(f"/chats/{chat}/answers", body)
    while not (search := home.get(f"/chats/{chat}")["messages"][-1]["search"]).get("done"):
        time.sleep(0.005)
    home.post(f"/chats/{chat}/stop", {})
    return [source["text"] for source in search.get("sources", ())]


def given(home: Household, articles: list[list[str]], questions: list[Question], _: int) -> None:
    """By words alone, with a file for each article."""
    library = add_library(home, "xquad", ["\n\n".join(article) for article in articles])
    wait_for_index(home, library, vectors=False)
    hits = [any(map(asked.is_answered_by, _sources(home, library, asked.text))) for asked in questions]
    print(f"The answer is in the prompt for {statistics.mean(hits):.1%} of {len(hits)} questions")


def reworded(home: Household, *_: object) -> None:
    """Questions that share few words with their notes, and questions that no note bears on."""
    sets = tomllib.loads(Path(__file__).with_name("reworded.toml").read_text())
    libraries = {name: add_library(home, name, [note for note, _ in sets[name]["notes"]]) for name in sets}
    for embedder, names in ((EMBEDDER, ("tuning", "english")), (MULTILINGUAL_EMBEDDER, tuple(sets))):
        home.command("model", "add", embedder)
        home.command("model", "default", embedder.partition("/")[2].removesuffix(":Q8_0"))
        time.sleep(5)  # Until the former embedder's vectors have gone.
        for name in names:
            library = libraries[name]
            wait_for_index(home, library, vectors=True)
            ranked_first = [
                (note, question)
                for note, question in sets[name]["notes"]
                if search(home, library, Question(question, "", 0, ""))[0]["content"][0]["text"] == note
            ]
            hits = sum(note in _sources(home, library, question) for note, question in ranked_first)
            unrelated = [bool(_sources(home, library, question)) for question in sets[name]["unrelated"]]
            print(
                f"{embedder}, {name}: {hits} given of {len(ranked_first)} ranked first; "
                f"{sum(unrelated)} of {len(unrelated)} unrelated questions got a source"
            )


def _plain(text: str) -> str:
    return " ".join(word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the"))


def manual(home: Household, articles: list[list[str]], questions: list[Question], _: int) -> None:
    """60 pages of two paragraphs, which Chromium prints. The model's context could not hold them whole."""
    paragraphs = [text for article in articles for text in article][:120]
    pages = (
        "".join(f"<p>{html.escape(text)}" for text in paragraphs[at : at + 2]) for at in range(0, 120, 2)
    )
    (source := home.folder / "manual.html").write_text(
        "".join(f"<div style='break-after:page'>{each}</div>" for each in pages), "utf-8-sig"
    )
    command = [
        page.find_chromium(),
        "--headless",
        "--no-sandbox",
        *page.FLAGS,
        f"--print-to-pdf={source}.pdf",
        str(source),
    ]
    subprocess.run(command, check=True, capture_output=True)
    home.command("model", "add", RERANKER)
    chat, (first, second) = (
        secrets.token_hex(8),
        [each for each in questions if each.paragraph == paragraphs[80]][:2],
    )
    sent = home.http.post(f"/chats/{chat}/files?name=manual.pdf", content=Path(f"{source}.pdf").read_bytes())
    answer, seconds = home.ask(chat, first.text, files=[sent.json()["id"]])
    cached = home.cached_tokens()
    later = home.ask(chat, second.text, parent=answer["id"])[1]
    tokens = len(home.post("/tokenize", {"content": "\n".join(paragraphs)})["tokens"])
    rate = home.prompt_rate("\n".join(paragraphs[:36]))
    print(
        f"A manual of {tokens:,} tokens: the first token after {seconds:.1f} s. Reading it whole would take"
    )
    whole, reused = tokens / rate, home.cached_tokens() - cached
    print(f"  {whole:.0f} s at the {rate:.0f} tokens/s of its start: {whole / seconds:.1f} times as long")
    print(f"  A follow-up: {later:.1f} s, reusing {reused:.0f} of the {answer['used']:.0f} tokens before it")


def _shuffled(articles: list[list[str]], count: int) -> Iterator[str]:
    """Passages of XQuAD's own sentences, so that a question's words are as common as in real text or more."""
    sentences = [each for article in articles for text in article for each in re.split(r"(?<=\.) ", text)]
    generator = random.Random(0)
    for _ in range(count):
        yield " ".join(generator.sample(sentences, 8)).encode()[: PASSAGE_BYTES - 100].decode(errors="ignore")


def scale(home: Household, articles: list[list[str]], questions: list[Question], _: int) -> None:
    """Embedding 100,000 passages takes an hour, so most get copies of the first ones' vectors."""
    story = "Write a long story about a lighthouse."
    home.answer_rate(story)
    before = [home.answer_rate(story) for _ in range(3)]
    passages, began = list(_shuffled(articles, _PASSAGES)), time.perf_counter()
    library = add_library(
        home, "large", ["\n\n".join(passages[at : at + 500]) for at in range(0, _PASSAGES, 500)]
    )
    reading = [home.answer_rate(story) for _ in range(3)]
    wait_for_index(home, library, vectors=False)
    print(f"Read {_PASSAGES:,} passages in {time.perf_counter() - began:.0f} s, with three answers meanwhile")
    home.command("model", "add", EMBEDDER)
    time.sleep(5)
    embedding = [home.answer_rate(story) for _ in range(3)]
    path = home.folder / "state/index" / f"{library}.db"
    with index.writing(path) as large:
        large.db.execute(
            "INSERT OR IGNORE INTO vectors "
            "SELECT id, (SELECT data FROM vectors WHERE passage = 1 + id % 16) FROM passages"
        )
        large.db.execute("UPDATE state SET revision = randomblob(8)")
    wait_for_index(home, library, vectors=True)
    time.sleep(3)
    quiet = statistics.median([*before, *(home.answer_rate(story) for _ in range(3))])
    shares = (f"{statistics.median(each) / quiet:.0%}" for each in (reading, embedding))
    print("A chat keeps {} of its speed while files are read, and {} while they are embedded".format(*shares))
    times = []
    for question in random.Random(0).sample(questions, 101):
        began = time.perf_counter()
        search(home, library, question, "none")
        times.append(1000 * (time.perf_counter() - began))
    fifty = 50_000 / home.prompt_rate("\n".join(articles[0]))
    median, slow = statistics.median(times), sorted(times)[95]
    print(f"A search: {median:.0f} ms, {slow:.0f} at the 95th percentile, and {times[0]:.0f} for the first")
    print(f"  50 prompt tokens: {fifty:.0f} ms. The index: {path.stat().st_size / 1e6:.0f} MB")


def main() -> None:
    measures: list[Callable[[Household, list[list[str]], list[Question], int], None]]
    measures = [retrieval, given, reworded, manual, scale]
    parts = {measure.__name__: measure for measure in measures}
    parser = argparse.ArgumentParser("python -m bench.documents", description=__doc__)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--answers", type=int, default=100, help="how many questions the model answers")
    parser.add_argument("--model", default=models.LARGE, help="whose tokens the sources are counted in")
    args = parser.parse_args()
    articles, questions = read_xquad(args.xquad)
    say(hardware())
    model = models.find_file(args.model)
    for name in [args.only] if args.only else parts:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Household(Path(folder), model)) as home,
        ):
            home.http.patch("/me/preferences", json={"temperature": 0, "length": 48})
            parts[name](home, articles, questions, args.answers)


if __name__ == "__main__":
    main()
