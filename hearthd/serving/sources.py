"""Finds the passages that bear on a question: in libraries, in long attachments and on the web."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import orjson

from hearthd.documents import search, web
from hearthd.documents.passages import Passage
from hearthd.errors import HearthError, unavailable
from hearthd.helper import HelperEndedError
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import Document
from hearthd.protocol.messages import BatchTexts, Tokenize
from hearthd.serving.admission import Work
from hearthd.serving.calls import call_model
from hearthd.serving.embedding import embed_for_search
from hearthd.serving.retrieval_models import from_0_to_1, prefixes_of
from hearthd.store.chat_parts import Source
from hearthd.store.libraries import Library

log = logging.getLogger("hearthd.libraries")

_SOURCE_TOKENS = 1000  # For one turn. A processor reads them in a few seconds.
_BYTES_A_TOKEN = 4
_CANDIDATES = 10
_QUESTION_CHARACTERS = 1000
_WEB_CHARACTERS = 600
# A passage under the first does not fit. Nor does one far below the best, which would only distract.
_LEAST_SCORE, _LEAST_RERANKED, _SHARE_OF_BEST = 0.25, 0.002, 0.6
_UNRELATED = ("The second movement opens with a slow theme for horns.", "Whisk two eggs into the flour.")


async def search_libraries(
    work: Work, libraries: Sequence[Library], questions: Sequence[str], count: int, *, rerank: bool = True
) -> list[list[Passage]]:
    """The best passages for each question. It does without an embedder or a reranker that fails."""
    service, embedder = work.admission.libraries, work.admission.host.defaults.get("embedding")
    queries = [search.Query(question[:_QUESTION_CHARACTERS]) for question in questions]
    if embedder:
        asked, passage = prefixes_of(embedder)
        texts = [*(passage + text for text in _UNRELATED), *(asked + query.text for query in queries)]
        try:
            one, other, *own = await embed_for_search(work, embedder, BatchTexts(texts, truncate=True))
            fingerprint = embedder.entry.file.fingerprint
            queries = [
                search.Query(q.text, fingerprint, v, (one, other)) for q, v in zip(queries, own, strict=True)
            ]
        except HearthError as error:
            log.debug("Searching by words alone: %s", error)
    paths = {library.id: service.store.index_of(library) for library in libraries}
    found = await _search(work, search.in_libraries, paths, queries, max(count, _CANDIDATES))
    if rerank:
        found = [await _reranked(work, q.text, each) for q, each in zip(queries, found, strict=True)]
    return [each[:count] for each in found]


async def find_sources(
    work: Work,
    model: Model,
    questions: Sequence[str],
    libraries: Sequence[Library],
    documents: Mapping[str, tuple[str, Document]],
    *,
    on_the_web: bool = False,
    taken: int = 0,
) -> tuple[list[Source], list[str]]:
    """As many sources as a turn has room for, and what went wrong.

    `questions` ends with the newest. `taken` is the tokens of the documents that go whole in its turn.
    """
    # "And when does it end?" means nothing alone, but a new subject must not be buried under the old one.
    asked = [questions[-1], *(f"{each[-300:]} {questions[-1]}" for each in questions[-2:-1])]
    problems: list[str] = []

    async def attached() -> list[list[Source]]:
        queries = [search.Query(each[:_QUESTION_CHARACTERS]) for each in asked]
        *found, spread = await _search(work, search.in_documents, documents, queries, _CANDIDATES)
        ranked = [
            _fitting(await _reranked(work, q.text, each)) for q, each in zip(queries, found, strict=True)
        ]
        return ranked if any(ranked) or taken else [list(map(_source, spread))]

    async def shelved() -> list[list[Source]]:
        return [_fitting(each) for each in await search_libraries(work, libraries, asked, _CANDIDATES)]

    async def online() -> list[list[Source]]:
        try:
            found = await asyncio.to_thread(
                web.search_web, work.admission.host.settings.search_url or "", asked[0]
            )
        except HearthError as error:
            log.warning("The web was not searched, because %s.", error)
            problems.append(f"The web was not searched, because {error.message}.")
            return []
        return [
            [
                Source(name=title[:200] or url[:200], url=url[:2000], text=text[:_WEB_CHARACTERS])
                for title, url, text in found
                if text
            ]
        ]

    wanted = [(attached, documents), (shelved, libraries), (online, on_the_web and asked[0].strip())]
    lists = chain.from_iterable(await asyncio.gather(*(step() for step, needed in wanted if needed)))
    in_turns = list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*lists)))))
    tokens = min(_SOURCE_TOKENS, (model.context - taken) // 4)
    if not (text := "\n".join(each.text for each in _within(in_turns, tokens * _BYTES_A_TOKEN))):
        return [], problems
    # A table of numbers, or a script that the model knows little of, takes several times as many tokens.
    counted = await call_model(work, model, Tokenize(text, special=False, framed=False))
    return _within(in_turns, int(tokens * min(_BYTES_A_TOKEN, len(text.encode()) / len(counted)))), problems


async def _search(
    work: Work, function: Callable[..., list[list[Passage]]], *arguments: object
) -> list[list[Passage]]:
    try:
        return await work.admission.libraries.searcher.run(function, *arguments)
    except (HelperEndedError, sqlite3.Error) as error:
        log.warning("A search failed: %s", error)
        work.admission.libraries.check_indexes()
        raise unavailable("The search failed. Try again shortly.", "server_busy") from error


def _source(passage: Passage) -> Source:
    return Source.model_validate(vars(passage))


async def _reranked(work: Work, question: str, passages: list[Passage]) -> list[Passage]:
    if not (passages and (model := work.admission.host.defaults.get("rerank"))):
        return passages
    texts = [f"{each.name}\n{each.text}" for each in passages]
    try:
        rows = await embed_for_search(work, model, BatchTexts(texts, True, question))
    except HearthError as error:
        log.debug("Searching without the reranker: %s", error)
        return passages
    scores = [from_0_to_1(model, orjson.loads(row)[0]) for row in rows]
    ranked = [replace(each, score=score, reranked=True) for each, score in zip(passages, scores, strict=True)]
    return sorted(ranked, key=lambda each: -each.score)


def _fitting(passages: list[Passage]) -> list[Source]:
    if not passages:
        return []
    best = passages[0]
    least = (
        max(_LEAST_RERANKED, best.score / 100)
        if best.reranked
        else max(_LEAST_SCORE, best.score * _SHARE_OF_BEST)
    )
    return [_source(each) for each in passages if each.score >= least]


def _within(sources: list[Source], budget: int) -> list[Source]:
    """The first always goes, cut short if need be. A text that two files share goes once."""
    kept: dict[str, Source] = {}
    for source in sources:
        size = len(source.text.encode()) + len(source.name) + 30
        if not kept and size > budget:
            return [source.model_copy(update={"text": source.text.encode()[:budget].decode(errors="ignore")})]
        if size <= budget and source.text not in kept:
            kept[source.text], budget = source, budget - size
    return list(kept.values())
