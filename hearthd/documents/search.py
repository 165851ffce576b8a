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
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from hearthd.child import Channel
from hearthd.documents.index import Index, name_of, reading
from hearthd.documents.passages import passages_of, terms_of
from hearthd.helper import run_calls
from hearthd.protocol.attachments import Document, Source

_MOST_TERMS = 32
_POSTINGS = 40_000  # Rare terms are scored first. Those that no longer fit are too common to matter.
_CANDIDATES = 100  # From the words, and from the vectors.
_WORDS_WEIGHT = 0.5
_CHUNK_ROWS = 2048  # Vectors are widened to floats a cache's worth at a time.
# These are common in questions and rare in manuals, so their rarity would pass for meaning.
_ASKING_WORDS = """
a about an and any are as at be been by can could did do does for from had has have how i if in is it its
many me much my of on or our please say says should tell that the their there they this to us was we were
what whats when where which who whom whose why will with would you your
"""
_ASKING = frozenset(_ASKING_WORDS.split())

_Place = tuple[str, int]  # A library, and a passage's number in its index.


@dataclass(frozen=True)
class Query:
    text: str
    embedder: str = ""  # The embedder's fingerprint, if there are vectors.
    vector: bytes = b""  # As base64 of float32.
    unrelated: tuple[bytes, ...] = ()  # Vectors of unrelated texts, for this embedder's baseline similarity.


def serve(channel: Channel) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    run_calls(channel)


def in_libraries(paths: Mapping[str, Path], queries: Sequence[Query], count: int) -> list[list[Source]]:
    """The best passages for each query."""
    with ExitStack() as stack:
        indexes = {library: stack.enter_context(reading(path)) for library, path in paths.items()}
        return [_best(indexes, paths, query, count) for query in queries]


def in_documents(
    documents: Mapping[str, tuple[str, Document]], queries: Sequence[Query], count: int
) -> list[list[Source]]:
    """Searches a chat's attachments, which are given by id and with their names.

    After the list for each query comes one more, of passages that are spread over the newest document.
    """
    with reading(None) as index:
        for file, (_, document) in documents.items():
            index.put(file.encode(), "", document)
        results = [_best({"": index}, {}, query, count) for query in queries]
    newest_id, (_, newest) = list(documents.items())[-1]
    passages = list(passages_of(newest))
    spread = []
    if passages:
        spread = [passages[len(passages) * eighth // 8] for eighth in (0, 4, 2, 6, 1, 5, 3, 7)]
    results.append([replace(passage, name=newest_id) for passage in spread])
    # Up to here, a passage's name is its attachment's id.
    return [
        [replace(passage, file=passage.name, name=documents[passage.name][0]) for passage in result]
        for result in results
    ]


def _best(indexes: Mapping[str, Index], paths: Mapping[str, Path], query: Query, count: int) -> list[Source]:
    by_words = _by_words(indexes, query.text)
    scores = {place: by_words[place] for place in heapq.nlargest(_CANDIDATES, by_words, by_words.__getitem__)}
    if query.vector:
        for library, index in indexes.items():
            embedder, revision = index.db.execute("SELECT * FROM state").fetchone()
            if embedder != query.embedder:
                continue
            matching = [number for its_library, number in scores if its_library == library]
            for number, nearness in _by_vector(paths[library], revision, query, matching).items():
                words = by_words[library, number]
                scores[library, number] = _WORDS_WEIGHT * words + (1 - _WORDS_WEIGHT) * nearness
    passages = []
    for library, number in heapq.nlargest(count, scores, scores.__getitem__):
        select = "SELECT text, page, heading, path, file FROM passages p JOIN files ON file = files.id"
        for text, page, heading, path, file in indexes[library].db.execute(
            f"{select} WHERE p.id = ?", (number,)
        ):
            score = min(1.0, scores[library, number])
            passages.append(Source(text, name_of(path), page, heading, library, file, score=score))
    return passages


def _by_words(indexes: Mapping[str, Index], text: str) -> Mapping[_Place, float]:
    """BM25, as a share of what a passage with each term once would get.

    FTS5's own weights are for one table, and are zero for a term in half of a small one. So they are undone.
    """

    def count(index: Index, sql: str, *values: str) -> int:
        return int(index.db.execute(f"SELECT count(*) FROM {sql}", values).fetchone()[0])

    all_terms = list(dict.fromkeys(terms_of(text)))
    meaningful = [term for term in all_terms if term not in _ASKING] or all_terms
    terms = [f'"{term}"' for term in meaningful[:_MOST_TERMS]]
    sizes = {library: count(index, "passages") for library, index in indexes.items()}
    counts = {
        term: {library: count(index, "words WHERE words MATCH ?", term) for library, index in indexes.items()}
        for term in terms
    }
    totals = {term: sum(counts[term].values()) for term in terms}
    weights = {term: math.log(1 + _odds(sum(sizes.values()), max(1, totals[term]))) for term in terms}
    scores: dict[_Place, float] = defaultdict(float)
    postings = 0
    for term in sorted(terms, key=totals.__getitem__):
        postings += totals[term]
        if postings > _POSTINGS and scores:
            break
        for library, index in indexes.items():
            fts_weight = max(math.log(_odds(sizes[library], counts[term][library])), 1e-6)
            scale = -weights[term] / fts_weight / sum(weights.values())
            select = "SELECT rowid, bm25(words) FROM words WHERE words MATCH ? ORDER BY rowid DESC LIMIT ?"
            for number, score in index.db.execute(select, (term, _POSTINGS)):
                scores[library, number] += score * scale
    return scores


def _odds(passages: int, matching: int) -> float:
    return (max(0, passages - matching) + 0.5) / (matching + 0.5)


def _by_vector(path: Path, revision: bytes, query: Query, also: list[int]) -> dict[int, float]:
    """From 0 to 1, for the nearest passages and for those of `also` that have a vector."""
    import numpy as np

    numbers, rows, lengths = _vectors(path, revision)
    vector = np.frombuffer(base64.b64decode(query.vector), "<f4")
    unrelated = [np.frombuffer(base64.b64decode(encoded), "<f4") for encoded in query.unrelated]
    if not len(numbers) or rows.shape[1] != len(vector):
        return {}
    starts = range(0, len(rows), _CHUNK_ROWS)
    products = [rows[start : start + _CHUNK_ROWS].astype("f4") @ vector for start in starts]
    cosines = np.concatenate(products) / lengths
    baseline = min(max(0.0, float(vector @ other)) for other in unrelated)
    nearest = np.argpartition(-cosines, min(_CANDIDATES, len(rows) - 1))[:_CANDIDATES]
    chosen = [*nearest, *np.flatnonzero(np.isin(numbers, also))]
    return {
        int(numbers[row]): max(0.0, float(cosines[row] - baseline) / (1.001 - baseline)) for row in chosen
    }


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
