"""Who may reuse a cached prompt: one person's API calls, or one of their chats on the page.

A chat has a scope of its own so that deleting it can find all that was cached for it.
"""

import hashlib

TAG_BYTES = 16
_TEMPORARY = "temporary"


def scope_of(person: str, chat: str = "", *, temporary: bool = False) -> str:
    return f"{person}\n{chat}\n{_TEMPORARY * temporary}" if chat else person


def tag_of(scope: str) -> bytes:
    """Begins the address, and so the file name, of everything that is cached in the scope."""
    person, _, chat = scope.partition("\n")
    return _hash(person, 8) + _hash(chat, 7) + bytes([chat.endswith(f"\n{_TEMPORARY}")])


def prefix_of(scope: str) -> bytes:
    """Matches a chat's tag, or the tags of all that is a person's."""
    return tag_of(scope)[: TAG_BYTES if "\n" in scope else 8]


def is_temporary(tag: bytes) -> bool:
    return bool(tag[TAG_BYTES - 1])


def _hash(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=size).digest()
