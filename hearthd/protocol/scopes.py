"""Who may reuse a cached prompt: one person's API calls, or one of their chats on the page.

A chat has a scope of its own so that deleting it can find all that was cached for it. Its unsent files have
another, for when one is removed. The two reuse each other's work, and each saves only to itself.
"""

import hashlib

TAG_BYTES = 16
_PERSON_BYTES = 8
_TEMPORARY, _UNSENT = "temporary", "\nunsent"


def scope_of(person: str, chat: str = "", *, temporary: bool = False) -> str:
    return f"{person}\n{chat}\n{_TEMPORARY * temporary}" if chat else person


def unsent_of(scope: str) -> str:
    return scope + _UNSENT


def is_unsent(scope: str) -> bool:
    return scope.endswith(_UNSENT)


def readable_from(scope: str) -> list[str]:
    """The scope itself comes first."""
    if "\n" not in scope:
        return [scope]
    return [scope, scope.removesuffix(_UNSENT) if is_unsent(scope) else unsent_of(scope)]


def tag_of(scope: str) -> bytes:
    """Begins the address, and so the file name, of everything that is cached in the scope."""
    person, _, chat = scope.removesuffix(_UNSENT).partition("\n")
    return (
        _hash(person, _PERSON_BYTES)
        + _hash(chat, 7)
        + bytes([chat.endswith(f"\n{_TEMPORARY}") + 2 * is_unsent(scope)])
    )


def prefix_of(scope: str) -> bytes:
    """Matches the tag of a chat's unsent files, both tags of a chat, or all of a person's."""
    return tag_of(scope)[
        : TAG_BYTES if is_unsent(scope) else TAG_BYTES - 1 if "\n" in scope else _PERSON_BYTES
    ]


def person_prefix(tag: bytes) -> bytes:
    return tag[:_PERSON_BYTES]


def is_stored_chat(scope: str) -> bool:
    return "\n" in scope and not is_unsent(scope) and not is_temporary(tag_of(scope))


def is_temporary(tag: bytes) -> bool:
    return bool(tag[TAG_BYTES - 1] & 1)


def _hash(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=size).digest()
