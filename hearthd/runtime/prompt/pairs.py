"""Joins a query and a document in the way that a reranker was trained on."""

from array import array

from hearthd.errors import HearthError
from hearthd.runtime.llama import embedder
from hearthd.runtime.llama.model import LlamaModel
from hearthd.runtime.llama.vocab import Vocab


class PairBuilder:
    def __init__(self, model: LlamaModel, vocab: Vocab, limit: int) -> None:
        self._vocab = vocab
        self._limit = limit
        self._offset = int(model.metadata("bert.second_segment_offset") or 0)  # See the importer.
        self._frame = vocab.opening, vocab.closing + embedder.separator(model), vocab.closing
        if template := model.metadata("tokenizer.chat_template.rerank"):
            before, _, rest = template.partition("{query}")
            between, _, after = rest.partition("{document}")
            opening, middle, closing = (
                vocab.tokenize(text, special=True) for text in (before, between, after)
            )
            self._frame = opening, middle, closing

    def pairs(self, query: str, documents: list[str], truncate: bool) -> "list[array[int]]":
        """Where a pair is too long, its longer text is cut, as sentence-transformers does."""
        opening, middle, closing = self._frame
        budget = self._limit - sum(map(len, self._frame))
        query_tokens = self._vocab.tokenize(query, special=False)
        pairs = []
        for index, document in enumerate(documents):
            document_tokens = self._vocab.tokenize(document, special=False)
            if len(query_tokens) + len(document_tokens) > budget and not truncate:
                message = f"The query and document {index} are over {self._limit} tokens. Shorten them."
                raise HearthError(message, code="context_length_exceeded", param="documents")
            first = query_tokens[: max(budget - len(document_tokens), budget // 2)]
            second = [token + self._offset for token in document_tokens[: budget - len(first)] + closing]
            pairs.append(array("i", opening + first + middle + second))
        return pairs
