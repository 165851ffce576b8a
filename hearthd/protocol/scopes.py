"""Who may reuse a cached prompt: one person's API calls, or one of their chats on the page.

A chat has a scope of its own so that deleting it can find all that was cached for it. Its unsent files have
another, for when a file is removed. The two reuse each other's work, and each saves only to itself.
"""

import hashlib

TAG_BYTES = 16
_PERSON_BYTES = 8
_CHAT_BYTES = 7
# A tag is the person's hash, the chat's hash, and one byte of these flags.
_TEMPORARY_FLAG = 1
_UNSENT_FLAG = 2
_TEMPORARY = "temporary"
_UNSENT = "\nunsent"


def scope_of(person: str, chat: str = "", *, temporary: bool = False) -> str:
    if not chat:
        return person
    marker = _TEMPORARY if temporary else ""
    return f"{person}\n{chat}\n{marker}"


def unsent_of(scope: str) -> str:
    return scope + _UNSENT


def is_unsent(scope: str) -> bool:
    return scope.endswith(_UNSENT)


def readable_from(scope: str) -> list[str]:
    """The scopes whose cache a job in `scope` may reuse. The scope itself comes first."""
    if "\n" not in scope:
        return [scope]
    if is_unsent(scope):
        return [scope, scope.removesuffix(_UNSENT)]
    return [scope, unsent_of(scope)]


def tag_of(scope: str) -> bytes:
    """Begins the address, and so the file name, of everything that is cached in the scope."""
    person, _, chat = scope.removesuffix(_UNSENT).partition("\n")
    flags = 0
    if chat.endswith(f"\n{_TEMPORARY}"):
        flags |= _TEMPORARY_FLAG
    if is_unsent(scope):
        flags |= _UNSENT_FLAG
    return _hash(person, _PERSON_BYTES) + _hash(chat, _CHAT_BYTES) + bytes([flags])


def prefix_of(scope: str) -> bytes:
    """Matches the tag of a chat's unsent files, both tags of a chat, or all of a person's."""
    tag = tag_of(scope)
    if is_unsent(scope):
        return tag
    if "\n" in scope:
        return tag[: _PERSON_BYTES + _CHAT_BYTES]
    return person_prefix(tag)


def person_prefix(tag: bytes) -> bytes:
    return tag[:_PERSON_BYTES]


def is_stored_chat(scope: str) -> bool:
    return "\n" in scope and not is_unsent(scope) and not is_temporary(tag_of(scope))


def is_temporary(tag: bytes) -> bool:
    return bool(tag[TAG_BYTES - 1] & _TEMPORARY_FLAG)


def _hash(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=size).digest()
