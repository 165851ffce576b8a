"""Pictures and documents in a message. It imports nothing heavy, because their decoder starts often."""

from dataclasses import dataclass, field

# Stands in a message's text for its next attachment. It is a lone surrogate, which no request can hold.
PLACEHOLDER = "\udbf8"
UNSEEN = "[A picture was here, which the model cannot see.]"
MOST_ATTACHMENTS = 64  # In one request. Each page of a scan counts as one.


@dataclass(frozen=True)
class Attachment:
    data: bytes = field(repr=False)
    is_picture: bool
    name: str = ""
    problem: str = ""  # Why it cannot be read, if that is known already. It then has no data.
    optional: bool = False  # It is from an earlier turn. If it cannot be read, a note takes its place.


def unreadable(problem: str) -> Attachment:
    """In the newest turn it is refused. In an earlier one it becomes a note, so that the chat can go on."""
    return Attachment(b"", False, problem=problem)
