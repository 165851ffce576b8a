"""A stored chat's parts. The page and the export file have them in the same form."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from hearthd.protocol.attachments import MOST_ATTACHMENTS

Id = Annotated[str, Field(min_length=1, max_length=200)]


class File(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str
    name: str
    picture: bool
    size: int


class StoredMessage(BaseModel):
    """Messages form a tree. Editing and regenerating add a branch, so that nothing is overwritten."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    id: Id
    parent: Id | None = None
    role: Literal["user", "assistant"]
    content: str = ""
    created: float = Field(0, ge=0, le=8.64e15)  # In milliseconds, as in JavaScript.
    files: list[File] = Field(default_factory=list, max_length=MOST_ATTACHMENTS)

    # The rest are an answer's.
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
