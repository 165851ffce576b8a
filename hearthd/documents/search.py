"""The helper process that ranks passages, by their words and by their vectors.

A score is a share of a perfect match, not a rank. So scores compare across libraries, and all may be low.
"""

import base64
import heapq
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from hearthd.child import Channel
from hearthd.documents.index import Index, reading
from hearthd.documents.passages import passages_of
from hearthd.documents.terms import QuestionWord, question_words
from hearthd.helper import run_calls
from hearthd.protocol.attachments import Document, Source

_MOST_WORDS = 32
_POSTINGS = 80_000  # Rare terms are scored first. Those that no longer fit are too common to matter.
_CANDIDATES = 100  # From the words, and from the vectors.
_CHUNK_ROWS = 2048  # Vectors are widened to floats a cache's worth at a time.
_TYPICAL_PASSAGES = 8  # Of fewer, half may well bear on the question.
_COMMON_WEIGHT = 0.1
_ABSENT_WEIGHT = 0.5  # A word that no passage has may only be the asker's own word for the thing.
_WORDS_WEIGHT = 0.5
# A passage fits its question if it passes either of these. Missing words do not veto a match in meaning.
_FITTING_WORDS = 0.25
_FITTING_NEARNESS = 0.22

_Place = tuple[str, int]  # A library, and a passage's number in its index.


@dataclass(frozen=True)
class Query:
    text: str
    embedder: str = ""  # The embedder's fingerprint, if there are vectors.
    vector: bytes = b""  # As base64 of float32.
    unrelated: tuple[bytes, ...] = ()  # Vectors of texts on many subjects, to tell what chance would give.


@dataclass(frozen=True)
class Match:
    source: Source
    fits: bool  # It is likely to bear on the question, and is not merely the least bad.


@dataclass
class _Evidence:
    words: float = 0.0  # From 0 to about 1.
    nearness: float | None = None  # From 0, for an unrelated text, to 1.

    @property
    def score(self) -> float:
        if self.nearness is None:
            return min(1.0, self.words)
        return min(1.0, _WORDS_WEIGHT * self.words + (1 - _WORDS_WEIGHT) * self.nearness)

    @property
    def fits(self) -> bool:
        return self.words >= _FITTING_WORDS or (self.nearness or 0) >= _FITTING_NEARNESS


@dataclass(frozen=True)
class _Term:
    text: str
    matching: Mapping[str, int] = field(default_factory=dict)  # Passages, by library.
    weight: float = 0.0


def serve(channel: Channel) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    run_calls(channel)


def in_libraries(paths: Mapping[str, Path], queries: Sequence[Query], count: int) -> list[list[Match]]:
    """The best passages for each query."""
    with ExitStack() as stack:
        opened = {library: stack.enter_context(reading(path)) for library, path in paths.items()}
        indexes = {library: index for library, index in opened.items() if not index.is_closed}
        return [_best(indexes, paths, query, count) for query in queries]


def in_documents(
    documents: Mapping[str, tuple[str, Document]], queries: Sequence[Query], count: int
) -> list[list[Match]]:
    """Searches a chat's attachments, which are given by id and with their names."""
    with reading(None) as index:
        for file, (_, document) in documents.items():
            index.put(file.encode(), "", document, named=False)
        rankings = [_best({"": index}, {}, query, count) for query in queries]

    def named(source: Source) -> Source:
        """In the index, a passage's name is its attachment's id."""
        return replace(source, file=source.name, name=documents[source.name][0], unread="")

    return [[replace(match, source=named(match.source)) for match in ranking] for ranking in rankings]


def spread_over(documents: Mapping[str, tuple[str, Document]]) -> list[list[Source]]:
    """For each attachment, passages from all over it: its start, its middle, its quarters and its eighths."""
    samples = []
    for file, (name, document) in documents.items():
        passages = list(passages_of(document))
        chosen = [passages[len(passages) * eighth // 8] for eighth in (0, 4, 2, 6, 1, 5, 3, 7) if passages]
        samples.append([replace(passage, file=file, name=name) for passage in chosen])
    return samples


def _best(indexes: Mapping[str, Index], paths: Mapping[str, Path], query: Query, count: int) -> list[Match]:
    by_words = _by_words(indexes, query.text)
    leading = heapq.nlargest(_CANDIDATES, by_words, by_words.__getitem__)
    found = {place: _Evidence(by_words[place]) for place in leading}
    for library, index in indexes.items():
        embedder, revision = index.db.execute("SELECT embedder, revision FROM state").fetchone()
        if not query.vector or embedder != query.embedder:
            continue
        matching = [number for its_library, number in leading if its_library == library]
        for number, nearness in _by_vector(paths[library], revision, query, matching).items():
            found[library, number] = _Evidence(by_words[library, number], nearness)
    matches = []
    for library, number in heapq.nlargest(count, found, lambda place: found[place].score):
        evidence = found[library, number]
        if source := indexes[library].passage(number):
            matches.append(Match(replace(source, library=library, score=evidence.score), evidence.fits))
    return matches


def _by_words(indexes: Mapping[str, Index], text: str) -> Mapping[_Place, float]:
    """BM25, as a share of what a passage with each term once would get.

    FTS5's own weights are for one table, and are zero for a term in half of a small one. So they are undone.
    """
    sizes = {library: _count(index, "passages") for library, index in indexes.items()}
    terms = _weighed(indexes, question_words(text), sum(sizes.values()))
    perfect = sum(term.weight for term in terms)
    scores: dict[_Place, float] = defaultdict(float)
    postings = 0
    for term in sorted(terms, key=lambda term: sum(term.matching.values())):
        postings += sum(term.matching.values())
        if postings > _POSTINGS and scores:
            break
        for library, index in indexes.items():
            fts_weight = max(math.log(_odds(sizes[library], term.matching[library])), 1e-6)
            scale = -term.weight / fts_weight / perfect
            select = "SELECT rowid, bm25(words) FROM words WHERE words MATCH ? ORDER BY rowid DESC LIMIT ?"
            for number, score in index.db.execute(select, (f'"{term.text}"', _POSTINGS)):
                scores[library, number] += score * scale
    return scores


def _weighed(indexes: Mapping[str, Index], words: list[QuestionWord], passages: int) -> list[_Term]:
    """A rare word weighs more. A word's forms share its weight."""
    has_subject = not all(word.is_common for word in words)
    terms = []
    for word in sorted(words, key=lambda word: word.is_common)[:_MOST_WORDS]:
        share = (_COMMON_WEIGHT if word.is_common and has_subject else 1) / len(word.terms)
        for text in word.terms:
            where = "words WHERE words MATCH ?"
            matching = {library: _count(index, where, f'"{text}"') for library, index in indexes.items()}
            total = sum(matching.values())
            rarity = math.log(1 + _odds(passages, max(1, total)))
            terms.append(_Term(text, matching, share * rarity * (1 if total else _ABSENT_WEIGHT)))
    return terms


def _count(index: Index, rows: str, *values: str) -> int:
    return int(index.db.execute(f"SELECT count(*) FROM {rows}", values).fetchone()[0])


def _odds(passages: int, matching: int) -> float:
    return (max(0, passages - matching) + 0.5) / (matching + 0.5)


def _by_vector(path: Path, revision: bytes, query: Query, also: list[int]) -> dict[int, float]:
    """The nearness of the nearest passages, and of those of `also` that have a vector.

    Each embedder has a range of its own, so a passage is judged against unrelated texts.
    """
    import numpy as np

    numbers, rows, lengths = _vectors(path, revision)
    vector = np.frombuffer(base64.b64decode(query.vector), "<f4")
    if not len(numbers) or rows.shape[1] != len(vector):
        return {}
    starts = range(0, len(rows), _CHUNK_ROWS)
    products = [rows[start : start + _CHUNK_ROWS].astype("f4") @ vector for start in starts]
    cosines = np.concatenate(products) / lengths
    unrelated = np.array([np.frombuffer(base64.b64decode(encoded), "<f4") for encoded in query.unrelated])
    baseline = float(np.median(unrelated @ vector))
    if len(cosines) >= _TYPICAL_PASSAGES:
        # Most of a library is unrelated too, and it is in the household's own language and style.
        baseline = max(baseline, float(np.median(cosines)))
    nearest = np.argpartition(-cosines, min(_CANDIDATES, len(rows) - 1))[:_CANDIDATES]
    found = {}
    for row in [*nearest, *np.flatnonzero(np.isin(numbers, also))]:
        above = max(0.0, float(cosines[row]) - baseline)
        found[int(numbers[row])] = above / (1.001 - baseline)
    return found


@lru_cache(maxsize=4)
def _vectors(path: Path, revision: bytes) -> tuple[Any, Any, Any]:
    """The passages' numbers, vectors and vectors' lengths. `revision` only keys the cache."""
    import numpy as np

    numbers = []
    data = bytearray()
    with reading(path) as index:
        for number, vector in index.db.execute("SELECT * FROM vectors"):
            numbers.append(number)
            data += vector
    rows = np.frombuffer(data, np.int8).reshape(len(numbers), len(data) // max(1, len(numbers)))
    return np.array(numbers), rows, np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype="f4")).clip(min=1)
