"""Who may reuse a cached prompt: one person's API calls, or one of their chats on the page.

A chat has a scope of its own so that deleting it can find all that was cached for it. So has its draft, while
that holds files which have not been sent. The two reuse each other's work, and each saves only to itself.
"""

import hashlib

TAG_BYTES = 16
_TEMPORARY, _DRAFT = "temporary", "\ndraft"


def scope_of(person: str, chat: str = "", *, temporary: bool = False) -> str:
    return f"{person}\n{chat}\n{_TEMPORARY * temporary}" if chat else person


def draft_of(scope: str) -> str:
    return scope + _DRAFT


def is_draft(scope: str) -> bool:
    return scope.endswith(_DRAFT)


def readable_from(scope: str) -> list[str]:
    """The scope itself comes first."""
    if "\n" not in scope:
        return [scope]
    return [scope, scope.removesuffix(_DRAFT) if is_draft(scope) else draft_of(scope)]


def tag_of(scope: str) -> bytes:
    """Begins the address, and so the file name, of everything that is cached in the scope."""
    person, _, chat = scope.removesuffix(_DRAFT).partition("\n")
    return _hash(person, 8) + _hash(chat, 7) + bytes([chat.endswith(f"\n{_TEMPORARY}") + 2 * is_draft(scope)])


def prefix_of(scope: str) -> bytes:
    """Matches a draft's tag, a chat's and its draft's, or the tags of all that is a person's."""
    return tag_of(scope)[: TAG_BYTES if is_draft(scope) else TAG_BYTES - 1 if "\n" in scope else 8]


def is_temporary(tag: bytes) -> bool:
    return bool(tag[TAG_BYTES - 1] & 1)


def _hash(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=size).digest()
