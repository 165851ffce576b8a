"""Reads documents that the model cannot hold at once: it takes notes on each part, and answers from those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from hearthd.hosting.model import Model
from hearthd.protocol.attachments import Document, Source
from hearthd.protocol.messages import Tokenize
from hearthd.protocol.requests import GenerationRequest, Message, Sampling
from hearthd.serving.chats.storage import ChatStorage
from hearthd.serving.generator import Generator

_PART_TOKENS = 3000  # A small model overlooks much of a longer text, and each token takes longer.
_NOTE_TOKENS = 160
_SHARE_OF_CONTEXT = 0.5
_TASK = (
    "[End of this part.]\n\nSomeone asks this about the whole document: {question}\n\n"
    "Write notes on this part alone that help to answer that. Cover every subject in it, briefly, with its "
    "key names and numbers. Use at most 100 words, in the language of the question."
)


class PartReader:
    def __init__(self, generator: Generator, storage: ChatStorage, model: Model, question: str) -> None:
        self._generator = generator
        self._storage = storage
        self._model = model
        self._task = _TASK.format(question=question.strip()[:500] or "What does it say?")
        self._room = int(model.context * _SHARE_OF_CONTEXT)

    async def notes_on(
        self,
        documents: Mapping[str, tuple[str, Document]],
        tokens_taken: int,
        on_part: Callable[[int, int], None],
    ) -> list[Source]:
        """`documents` are by id, with their names. If the notes are too many, notes are taken on them."""
        from hearthd.documents.passages import passages_of

        pieces = [
            replace(passage, file=file, name=name)
            for file, (name, document) in documents.items()
            for passage in passages_of(document)
        ]
        room = max(len(documents), (self._room - tokens_taken // 2) // _NOTE_TOKENS)
        done = 0
        while True:
            parts = list(_grouped(pieces, await self._part_bytes(pieces)))
            pieces = []
            for part in parts:
                on_part(done + len(pieces), done + len(parts))
                pieces.append(await self._note_on(part))
            done += len(parts)
            if len(pieces) <= room:
                return pieces

    async def _part_bytes(self, pieces: Sequence[Source]) -> int:
        """By the text that takes the most tokens, since a table of numbers may lie among prose."""
        sample = pieces[:: max(1, len(pieces) // 16)]
        densities = []
        for piece in sample:
            tokens = await self._storage.work.call(
                self._model, Tokenize(piece.text, special=False, framed=False)
            )
            densities.append((len(piece.text.encode()) + 50) / (len(tokens) + 12))
        return int(min(_PART_TOKENS, self._room) * min(densities, default=1))

    async def _note_on(self, part: Sequence[Source]) -> Source:
        first = part[0]
        text = "\n\n".join(piece.text for piece in part)
        request = GenerationRequest(
            (Message("user", f"[A part of {first.name}:]\n{text}\n{self._task}"),),
            sampling=Sampling(temperature=0.2),
            max_tokens=min(_NOTE_TOKENS, self._room // 3),
            thinking=False,
        )
        storage = self._storage
        async with self._generator.generate(
            storage.work, self._model, request, stream=False, scope=storage.scope
        ) as generation:
            await generation.collect()
        last_page = part[-1].last_page or part[-1].page
        return replace(first, text=generation.choices[0].text.strip(), heading="notes", last_page=last_page)


def _grouped(pieces: Sequence[Source], most_bytes: int) -> Iterator[list[Source]]:
    """A part is of one file. It has at least two pieces if there are two, so that each round ends shorter."""
    part: list[Source] = []
    size = 0
    for piece in pieces:
        piece_size = len(piece.text.encode())
        is_full = size + piece_size > most_bytes and (len(part) > 1 or piece.heading != "notes")
        if part and (piece.file != part[0].file or is_full):
            yield part
            part = []
            size = 0
        part.append(piece)
        size += piece_size
    if part:
        yield part
