"""What embedding models and rerankers were trained to be given and to return. Their files do not say."""

import math
import re

from hearthd.hosting.model import Model

_INSTRUCTED = "Instruct: Given a question, retrieve passages that answer it\nQuery: "
# What some models were trained to see before a question and before a passage, by their names.
_PREFIXES = (
    (r"qwen3|e5.*instruct", _INSTRUCTED, ""),
    (r"\be5\b", "query: ", "passage: "),
    (r"nomic", "search_query: ", "search_document: "),
    (r"gemma", "task: search result | query: ", "title: none | text: "),
    (r"arctic.*(2|v2)", "query: ", ""),
    (r"bge.*\ben\b|mxbai|arctic", "Represent this sentence for searching relevant passages: ", ""),
)


def prefixes_of(model: Model) -> tuple[str, str]:
    """For a question, and for a passage."""
    name = f"{model.entry.source} {model.entry.file.path.name}".lower().replace("_", "-")
    return next(((one, other) for pattern, one, other in _PREFIXES if re.search(pattern, name)), ("", ""))


def from_0_to_1(model: Model, score: float) -> float:
    """A reranker's score. Qwen's is a probability already, and the others' are logits."""
    if str(model.info.metadata.get("general.architecture")).startswith("qwen"):
        return score
    return (1 + math.tanh(score / 2)) / 2
