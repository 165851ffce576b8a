"""From a question to the sources in its turn, for the page and for apps.

Sources come from libraries, from long attachments and from the web.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import orjson

from hearthd.errors import HearthError, unavailable
from hearthd.helper import Helper, HelperEndedError
from hearthd.hosting.host import ModelHost
from hearthd.hosting.model import Model
from hearthd.protocol.attachments import PLACEHOLDER, Document, Source
from hearthd.protocol.messages import BatchTexts, Tokenize
from hearthd.protocol.requests import GenerationRequest
from hearthd.serving.caller import Caller
from hearthd.serving.embedding import embed_for_search, from_0_to_1, prefixes_of
from hearthd.serving.libraries import Libraries
from hearthd.serving.work import Work
from hearthd.store.chat_parts import Search
from hearthd.store.libraries import Library

log = logging.getLogger("hearthd.libraries")

_SOURCE_TOKENS = 1000  # For one turn. A processor reads them in a few seconds.
_BYTES_A_TOKEN = 4
_CANDIDATES = 10
_QUESTION_CHARACTERS = 1000
_WEB_CHARACTERS = 600
_LABEL_BYTES = 30  # What a source's label takes in the prompt, besides the source's name.
_EARLIER_QUESTION_CHARACTERS = 300
_LEAST_SCORE = 0.25
_LEAST_RERANKED = 0.002
_SHARE_OF_BEST = 0.6
# Unrelated texts give an embedder's baseline similarity.
_UNRELATED = ("The second movement opens with a slow theme for horns.", "Whisk two eggs into the flour.")

# Told only to admit what the sources lack, a model refuses questions that need none.
_OWN_KNOWLEDGE = "answer a general question from your own knowledge"
_NO_GUESSING = "If it asks about the user's own papers or affairs, say that you found nothing"
_NOTHING = f"[A search found no source for this, so {_OWN_KNOWLEDGE}. {_NO_GUESSING}.]\n"
_ENDING = (
    "[End of sources. Use them to answer what follows. "
    f"If they do not hold the answer, {_OWN_KNOWLEDGE}. {_NO_GUESSING}.]\n"
)


def as_prompt(sources: Sequence[Source]) -> str:
    """The text goes in the question's own turn, so that earlier turns stay in the prompt cache."""
    if not sources:
        return _NOTHING
    parts = []
    for number, source in enumerate(sources, 1):
        page = f"page {source.page}" if source.page else ""
        where = ", ".join(filter(None, (source.name, page, source.heading)))
        parts.append(f"[Source {number}: {where}]\n{source.text}")
    return "\n\n".join([*parts, _ENDING])


class SourceFinder:
    """The search modules are imported only when they are used."""

    def __init__(self, libraries: Libraries, host: ModelHost) -> None:
        self._libraries = libraries
        self._host = host
        self._web = Helper("hearthd.documents.web", seconds=30, idle_seconds=60)

    async def close(self) -> None:
        await self._web.close()

    def may_search_web(self, caller: Caller) -> bool:
        return bool(self._host.settings.search_url) and caller.person.rules.web_search

    async def add_to_last_turn(
        self, work: Work, model: Model, request: GenerationRequest
    ) -> GenerationRequest:
        """For an app's request, which can have only its assistant's sources."""
        turns = [index for index, message in enumerate(request.messages) if message.role == "user"]
        questions = [request.messages[index].content.replace(PLACEHOLDER, "") for index in turns[-2:]]
        search = await self.find(work, model, questions, Search()) if questions else None
        if not search:
            return request
        messages = list(request.messages)
        last = messages[turns[-1]]
        messages[turns[-1]] = replace(last, content=f"{as_prompt(search.sources)}\n{last.content}")
        return replace(request, messages=tuple(messages))

    async def find(
        self,
        work: Work,
        model: Model,
        questions: Sequence[str],
        asked: Search,
        documents: Mapping[str, tuple[str, Document]] | None = None,
        tokens_taken: int = 0,
    ) -> Search | None:
        """`asked`, with as many sources as a turn has room for. None if there is nowhere to search.

        `questions` ends with the newest. `documents` are attachments to search, by id and with their names.
        `tokens_taken` counts the attachments that go whole in the same turn.
        """
        libraries, problems = self._libraries.for_turn(work.caller, model, asked.libraries)
        if not (libraries or problems or documents or asked.web):
            return None
        queries = _queries(questions)
        searches = []
        if documents:
            searches.append(self._in_documents(work, documents, queries, has_other_text=bool(tokens_taken)))
        if libraries:
            searches.append(self._in_libraries(work, libraries, queries))
        if asked.web and questions[-1].strip():
            searches.append(self._on_the_web(questions[-1], problems))
        rankings = list(chain.from_iterable(await asyncio.gather(*searches)))
        tokens = min(_SOURCE_TOKENS, (model.context - tokens_taken) // 4)
        sources = await _fit_to_tokens(work, model, _interleaved(rankings), tokens)
        return asked.model_copy(update={"sources": sources, "problems": problems, "done": True})

    async def search_libraries(
        self, work: Work, libraries: Sequence[Library], queries: Sequence[str], count: int, *, rerank: bool
    ) -> list[list[Source]]:
        """The best passages for each query, however weak."""
        rankings = await self._candidates(work, libraries, queries, max(count, _CANDIDATES))
        if rerank:
            rankings = [
                await self._reranked(work, query, passages) or passages
                for query, passages in zip(queries, rankings, strict=True)
            ]
        return [passages[:count] for passages in rankings]

    async def _in_libraries(
        self, work: Work, libraries: Sequence[Library], queries: Sequence[str]
    ) -> list[list[Source]]:
        candidates = await self._candidates(work, libraries, queries, _CANDIDATES)
        return await self._relevant(work, queries, candidates)

    async def _in_documents(
        self,
        work: Work,
        documents: Mapping[str, tuple[str, Document]],
        queries: Sequence[str],
        *,
        has_other_text: bool,
    ) -> list[list[Source]]:
        from hearthd.documents import search

        by_words = [search.Query(query[:_QUESTION_CHARACTERS]) for query in queries]
        *candidates, samples = await self._run(search.in_documents, documents, by_words, _CANDIDATES)
        rankings = await self._relevant(work, queries, candidates)
        # When nothing matches, samples from all over the document are better than no text at all.
        return rankings if any(rankings) or has_other_text else [samples]

    async def _on_the_web(self, question: str, problems: list[str]) -> list[list[Source]]:
        from hearthd.documents import web

        try:
            results = await self._web.run(web.search_web, self._host.settings.search_url or "", question)
        except (HearthError, HelperEndedError) as error:
            log.warning("The web was not searched, because %s.", error)
            problems.append(f"The web was not searched, because {str(error).rstrip('.')}.")
            return []
        sources = [
            Source(text[:_WEB_CHARACTERS], name=(title or url)[:200], url=url[:2000])
            for title, url, text in results
            if text
        ]
        return [sources]

    async def _candidates(
        self, work: Work, libraries: Sequence[Library], texts: Sequence[str], count: int
    ) -> list[list[Source]]:
        """Searches by words and by vectors, or by words alone if the embedder is missing or fails."""
        from hearthd.documents import search

        queries = [search.Query(text[:_QUESTION_CHARACTERS]) for text in texts]
        if embedder := self._host.defaults.get("embedding"):
            query_prefix, passage_prefix = prefixes_of(embedder)
            inputs = [passage_prefix + text for text in _UNRELATED]
            inputs += [query_prefix + query.text for query in queries]
            try:
                vectors = await embed_for_search(work, embedder, BatchTexts(inputs, truncate=True))
            except HearthError as error:
                log.debug("Searching by words alone: %s", error)
            else:
                unrelated = tuple(vectors[: len(_UNRELATED)])
                queries = [
                    search.Query(query.text, embedder.entry.file.fingerprint, vector, unrelated)
                    for query, vector in zip(queries, vectors[len(_UNRELATED) :], strict=True)
                ]
        paths = {library.id: self._libraries.store.index_of(library) for library in libraries}
        return await self._run(search.in_libraries, paths, queries, count)

    async def _relevant(
        self, work: Work, queries: Sequence[str], rankings: Sequence[list[Source]]
    ) -> list[list[Source]]:
        """Drops passages that score too low, or so far below the best that they would only distract."""
        relevant = []
        for query, candidates in zip(queries, rankings, strict=True):
            reranked = await self._reranked(work, query, candidates)
            passages = reranked or candidates
            best = passages[0].score if passages else 0.0
            floor = _LEAST_RERANKED if reranked else _LEAST_SCORE
            near_best = best / 100 if reranked else best * _SHARE_OF_BEST
            least = max(floor, near_best)
            relevant.append([passage for passage in passages if passage.score >= least])
        return relevant

    async def _reranked(self, work: Work, query: str, passages: list[Source]) -> list[Source] | None:
        """None if there is no reranker, or it fails."""
        reranker = self._host.defaults.get("rerank")
        if not (reranker and passages):
            return None
        texts = [f"{passage.name}\n{passage.text}" for passage in passages]
        inputs = BatchTexts(texts, truncate=True, query=query[:_QUESTION_CHARACTERS])
        try:
            rows = await embed_for_search(work, reranker, inputs)
        except HearthError as error:
            log.debug("Searching without the reranker: %s", error)
            return None
        scored = [
            replace(passage, score=from_0_to_1(reranker, orjson.loads(row)[0]))
            for passage, row in zip(passages, rows, strict=True)
        ]
        return sorted(scored, key=lambda passage: -passage.score)

    async def _run(
        self, function: Callable[..., list[list[Source]]], *arguments: object
    ) -> list[list[Source]]:
        """Runs `function` in the search process."""
        try:
            return await self._libraries.searcher.run(function, *arguments)
        except (HelperEndedError, sqlite3.Error) as error:
            log.warning("A search failed: %s", error)
            self._libraries.check_indexes()
            raise unavailable("The search failed. Try again shortly.", "server_busy") from error


def _queries(questions: Sequence[str]) -> list[str]:
    """The newest question alone, and with the one before it.

    "And when does it end?" means nothing alone, but a new subject must not be buried under the old one.
    """
    newest = questions[-1]
    if len(questions) == 1:
        return [newest]
    earlier = questions[-2][-_EARLIER_QUESTION_CHARACTERS:]
    return [newest, f"{earlier} {newest}"]


def _interleaved(rankings: Sequence[list[Source]]) -> list[Source]:
    """The best of each ranking, then the second best of each, and so on. Each source comes once."""
    in_turns = chain.from_iterable(zip_longest(*rankings))
    return list(dict.fromkeys(replace(source, score=0.0) for source in in_turns if source))


async def _fit_to_tokens(work: Work, model: Model, sources: list[Source], tokens: int) -> list[Source]:
    likely = _within(sources, tokens * _BYTES_A_TOKEN)
    text = "\n".join(source.text for source in likely)
    if not text:
        return []
    # A table of numbers, or a script that the model knows little of, takes several times as many tokens.
    counted = await work.call(model, Tokenize(text, special=False, framed=False))
    bytes_a_token = min(_BYTES_A_TOKEN, len(text.encode()) / len(counted))
    return _within(sources, int(tokens * bytes_a_token))


def _within(sources: list[Source], budget: int) -> list[Source]:
    """The sources that fit `budget` bytes. The first is always kept, cut if need be. Repeats are dropped."""
    kept: dict[str, Source] = {}
    for source in sources:
        size = len(source.text.encode()) + len(source.name) + _LABEL_BYTES
        if not kept and size > budget:
            return [replace(source, text=source.text.encode()[:budget].decode(errors="ignore"))]
        if size <= budget and source.text not in kept:
            kept[source.text] = source
            budget -= size
    return list(kept.values())
