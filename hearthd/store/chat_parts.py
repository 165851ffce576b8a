"""A stored chat's parts. The page and the export file have them in the same form."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from hearthd.protocol.attachments import MOST_ATTACHMENTS, Source

Id = Annotated[str, Field(min_length=1, max_length=200)]


class File(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str
    name: str
    picture: bool
    size: int


class Search(BaseModel):
    """Where an answer's sources are sought, and what was found. Storing this keeps the prompt the same."""

    model_config = ConfigDict(defer_build=True)

    libraries: list[Id] = Field(default_factory=list, max_length=100)
    web: bool = False
    whole: bool = False  # The question's documents go whole if they fit, however long that takes.

    done: bool = False
    sources: list[Source] = Field(default_factory=list)
    excerpted: list[str] = Field(default_factory=list)  # The names of the attachments that were searched.
    read_in_parts: list[str] = Field(default_factory=list)  # Those whose sources are the model's notes.
    unread: list[str] = Field(default_factory=list)  # A sentence on each attachment that was read in part.
    would_fit: bool = False  # Asking again with `whole` would send more.
    problems: list[str] = Field(default_factory=list)


class StoredMessage(BaseModel):
    """Messages form a tree. Editing and regenerating add a branch, so that nothing is overwritten."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    id: Id
    parent: Id | None = None
    role: Literal["user", "assistant"]
    content: str = ""
    created: float = Field(0, ge=0, le=8.64e15)  # In milliseconds, as in JavaScript.
    files: list[File] = Field(default_factory=list, max_length=MOST_ATTACHMENTS)

    # Only answers use the remaining fields.
    reasoning: str = ""
    model: str = ""
    state: str = "done"  # Or writing, stopped, length or failed.
    code: str = ""  # Why it failed, or what ended it.
    error: str = ""
    tokens: float = 0
    rate: float = 0
    used: float = 0  # Of the context.
    context: float = 0
    dropped: float = 0  # Messages that were left out to fit.
    search: Search | None = None
    think: bool | None = None  # The chat's Think switch, once someone has set it.
    spoken: bool = False  # The answer was asked for in Talk.

    def for_another(self, open_libraries: Collection[str]) -> "StoredMessage":
        """A copy for someone who may read only the libraries with these ids. It points to no library."""
        if not self.search:
            return self
        sources = []
        for source in self.search.sources:
            if not source.library:
                sources.append(source)
            elif source.library in open_libraries:
                sources.append(replace(source, library="", file=""))
        search = self.search.model_copy(update={"libraries": [], "sources": sources})
        reasoning = self.reasoning
        if len(sources) < len(self.search.sources):
            reasoning = ""  # A thought often quotes its sources, and the sender may not have read it.
            search.problems = [
                *search.problems,
                "Passages from a private library were left out of this copy.",
            ]
        return self.model_copy(update={"search": search, "reasoning": reasoning})


@dataclass
class Chat:
    id: str
    title: str
    updated: float
    leaf: str | None  # The last message of the branch on show.
    messages: dict[str, StoredMessage]  # Each parent comes before its children.
    pinned: bool = False

    def path(self, end: str | None) -> list[StoredMessage]:
        path = []
        while end is not None:
            path.append(self.messages[end])
            end = path[-1].parent
        return path[::-1]
