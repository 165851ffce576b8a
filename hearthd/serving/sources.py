"""From a question to the sources in its turn, for the page and for apps.

Sources come from libraries, from long attachments and from the web.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, ParamSpec, TypeVar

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
from hearthd.serving.questions import leans_on_the_last
from hearthd.serving.work import Work
from hearthd.store.chat_parts import Search
from hearthd.store.libraries import Library

if TYPE_CHECKING:
    from hearthd.documents.search import Match

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger("hearthd.libraries")

_SOURCE_TOKENS = 1000  # For one turn. A processor reads them in a few seconds.
_BYTES_A_TOKEN = 4
_CANDIDATES = 10
_QUESTION_CHARACTERS = 1000
_WEB_CHARACTERS = 600
_LABEL_BYTES = 30  # What a source's label takes in the prompt, besides the source's name.
_EARLIER_QUESTION_CHARACTERS = 300
_LEAST_RERANKED = 0.002
_SHARE_OF_BEST = 0.5
# Texts on many subjects. They show how alike an embedder finds things that are unrelated.
_UNRELATED = (
    "The second movement opens with a slow theme for horns.",
    "Whisk two eggs into the flour.",
    "Glaciers carve valleys that are wide and flat at the bottom.",
    "The goalkeeper saved a penalty in the last minute.",
    "A prime number has exactly two divisors.",
    "The treaty was signed after three years of war.",
    "Restart the program, and the new setting takes effect.",
    "Bees tell each other the way to flowers by dancing.",
    "The museum has a room of portraits from the old masters.",
    "Shares fell sharply when the bank raised its rates.",
    "Turn left at the lights, and follow the river for a mile.",
    "She knitted a scarf of blue and grey wool.",
    "The comet will next be visible in seventy years.",
    "A verb agrees with its subject in number.",
    "The judge put the hearing off until the spring.",
    "He plays the villain in the new film.",
)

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
        if source.last_page > source.page:
            page = f"pages {source.page} to {source.last_page}"
        where = ", ".join(filter(None, (source.name, page, source.heading)))
        lacking = f"\n[Not read in that file: {source.unread}.]" if source.unread else ""
        parts.append(f"[Source {number}: {where}]\n{source.text}{lacking}")
    return "\n\n".join([*parts, _ENDING])


class SourceFinder:
    """The search modules are imported only when they are used."""

    def __init__(self, libraries: Libraries, host: ModelHost) -> None:
        self._libraries = libraries
        self._host = host
        self._web = Helper("hearthd.documents.web", seconds=30, idle_seconds=60)
        self._unrelated: dict[str, tuple[bytes, ...]] = {}  # Their vectors, by the embedder's fingerprint.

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
        *,
        follows_web_search: bool = False,
    ) -> Search | None:
        """`asked`, with as many sources as a turn has room for. None if there is nowhere to search.

        `questions` ends with the newest. `documents` are attachments to search, by id and with their names.
        `tokens_taken` counts the attachments that go whole in the same turn.
        With `follows_web_search`, the question before has left the house already, and may go again.
        """
        libraries, problems = self._libraries.for_turn(work.caller, model, asked.libraries)
        if not (libraries or problems or documents or asked.web):
            return None
        queries = _queries(questions)
        searches = []
        if documents:
            searches.append(self._in_documents(work, documents, queries, has_other_text=bool(tokens_taken)))
        if libraries:
            searches.append(self._in_libraries(work, libraries, queries, problems))
        if asked.web and questions[-1].strip():
            online = queries[-1] if follows_web_search else questions[-1]
            searches.append(self._on_the_web(work.caller, online, problems))
        rankings = list(chain.from_iterable(await asyncio.gather(*searches)))
        tokens = min(_SOURCE_TOKENS, (model.context - tokens_taken) // 4)
        sources = await _fit_to_tokens(work, model, _interleaved(rankings), tokens)
        return asked.model_copy(update={"sources": sources, "problems": problems, "done": True})

    async def search_libraries(
        self, work: Work, libraries: Sequence[Library], queries: Sequence[str], count: int, *, rerank: bool
    ) -> list[list[Source]]:
        """The best passages for each query, however weak."""
        found = await self._candidates(work, libraries, queries, max(count, _CANDIDATES))
        rankings = [[match.source for match in matches] for matches in found]
        if rerank:
            rankings = [
                await self._reranked(work, query, passages) or passages
                for query, passages in zip(queries, rankings, strict=True)
            ]
        return [passages[:count] for passages in rankings]

    async def _in_libraries(
        self, work: Work, libraries: Sequence[Library], queries: Sequence[str], problems: list[str]
    ) -> list[list[Source]]:
        from hearthd.documents.index import files_to_read

        for library in libraries:
            waiting = await asyncio.to_thread(files_to_read, self._libraries.store.index_of(library))
            if self._libraries.is_behind(library):
                problems.append(
                    f"{library.name} may be out of date, since the server's disk is full or failing."
                )
            elif waiting != 0:
                problems.append(f"{library.name} is still being read, so not all of it was searched.")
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
        candidates = await self._run(search.in_documents, documents, by_words, _CANDIDATES)
        rankings = await self._relevant(work, queries, candidates)
        if any(rankings) or has_other_text:
            return rankings
        # When nothing matches, samples from all over the documents are better than no text at all.
        return await self._run(search.spread_over, dict(reversed(list(documents.items()))))

    async def _on_the_web(self, caller: Caller, question: str, problems: list[str]) -> list[list[Source]]:
        from hearthd.documents import web

        rules = caller.person.rules
        is_looked_after = bool(rules.hours or rules.models or rules.system_prompt or rules.tokens_per_day)
        address = self._host.settings.search_url or ""
        try:
            results = await self._web.run(web.search_web, address, question, strict=is_looked_after)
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
    ) -> list[list["Match"]]:
        """Searches by words and by vectors, or by words alone if the embedder is missing or fails."""
        from hearthd.documents import search

        texts = [text[:_QUESTION_CHARACTERS] for text in texts]
        queries = [search.Query(text) for text in texts]
        if embedder := self._host.defaults.get("embedding"):
            prefix, _ = prefixes_of(embedder)
            inputs = BatchTexts([prefix + text for text in texts], truncate=True)
            try:
                unrelated = await self._unrelated_vectors(work, embedder)
                vectors = await embed_for_search(work, embedder, inputs)
            except HearthError as error:
                log.debug("Searching by words alone: %s", error)
            else:
                queries = [
                    search.Query(text, embedder.entry.file.fingerprint, vector, unrelated)
                    for text, vector in zip(texts, vectors, strict=True)
                ]
        paths = {library.id: self._libraries.store.index_of(library) for library in libraries}
        return await self._run(search.in_libraries, paths, queries, count)

    async def _unrelated_vectors(self, work: Work, embedder: Model) -> tuple[bytes, ...]:
        fingerprint = embedder.entry.file.fingerprint
        if fingerprint not in self._unrelated:
            _, prefix = prefixes_of(embedder)
            inputs = BatchTexts([prefix + text for text in _UNRELATED], truncate=True)
            self._unrelated = {fingerprint: tuple(await embed_for_search(work, embedder, inputs))}
        return self._unrelated[fingerprint]

    async def _relevant(
        self, work: Work, queries: Sequence[str], rankings: Sequence[list["Match"]]
    ) -> list[list[Source]]:
        relevant = []
        for query, matches in zip(queries, rankings, strict=True):
            reranked = await self._reranked(work, query, [match.source for match in matches])
            relevant.append(worth_giving(matches, reranked))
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

    async def _run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs `function` in the search process."""
        try:
            return await self._libraries.searcher.run(function, *args, **kwargs)
        except (HelperEndedError, sqlite3.Error) as error:
            log.warning("A search failed: %s", error)
            self._libraries.check_indexes()
            raise unavailable("The search failed. Try again shortly.", "server_busy") from error


def worth_giving(matches: Sequence["Match"], reranked: Sequence[Source] | None = None) -> list[Source]:
    """Drops passages that do not fit, or lie so far below the best that they would only distract."""
    fitting = [match.source for match in matches if match.fits]
    if reranked:
        least = max(_LEAST_RERANKED, reranked[0].score / 100)
        # A reranker knows one language and few synonyms, so it does not veto the best match.
        return [passage for passage in reranked if passage.score >= least] or fitting[:1]
    return [passage for passage in fitting if passage.score >= _SHARE_OF_BEST * fitting[0].score]


def _queries(questions: Sequence[str]) -> list[str]:
    """The newest question alone, and with the one before it if it may lean on that.

    "And when does it end?" means nothing alone, but a new subject must not be buried under the old one.
    """
    newest = questions[-1]
    if len(questions) == 1 or not leans_on_the_last(newest):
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
