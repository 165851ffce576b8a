"""Finds chats by their words. Each chat has one row, which lists its distinct words.

A search scans one person's rows. An inverted index would scatter a chat's words among everyone else's, so
deleting them for good would mean rewriting all of it.
"""

import json
import re
import sqlite3
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_MOST_WORDS = 16
# Accents, Hebrew and Arabic vowel points, apostrophes and the emoji selector. Other marks are letters' parts.
_IGNORED = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u065f'‘’ʼ\ufe0f]")
_STROKED = str.maketrans("łøđħŧı", "lodhti")  # Unicode does not split these into a letter and a mark.
# Scripts without spaces, and emoji. A run of these is one word, and a query may match anywhere in it.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3040-\u9fff\U0001f000-\U0003ffff]+"
)


def words_of(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", text.casefold()).translate(_STROKED)
    folded = UNSPACED.sub(r" \g<0> ", _IGNORED.sub("", plain))
    categories = {ord(char): unicodedata.category(char) for char in set(folded)}
    breaks = {
        code: " " for code, category in categories.items() if category[0] not in "LNM" and category != "So"
    }
    return folded.translate(breaks).split()


def index(db: sqlite3.Connection, chat: int, messages: Iterable[dict[str, Any]]) -> None:
    """Takes in the chat's present title, and the words of these messages."""
    title, earlier = db.execute(
        "SELECT chats.title, words.text FROM chats LEFT JOIN words ON chat = number WHERE number = ?", (chat,)
    ).fetchone()
    texts = []
    for message in messages:
        texts.append(message.get("content", ""))
        texts.extend(file["name"] for file in message.get("files", ()))
    words = dict.fromkeys([*(earlier or "").split(), *words_of(" ".join(texts))])
    # Every word follows a space, so that `matching` can look for the start of a word.
    db.execute(
        "REPLACE INTO words VALUES (?, ?, ?)",
        (chat, " ".join(["", *words_of(title)]), " ".join(["", *words])),
    )


def rebuild(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM words")
    for (chat,) in db.execute("SELECT number FROM chats").fetchall():
        rows = db.execute("SELECT json FROM messages WHERE chat = ?", (chat,)).fetchall()
        with suppress(ValueError):  # `repair` drops a message that cannot be read, and then comes here again.
            index(db, chat, [json.loads(text) for (text,) in rows])


def matching(db: sqlite3.Connection, person: str, query: str) -> set[int]:
    """The person's chats that have a word beginning with each word of the query."""
    parts = [word if UNSPACED.match(word) else f" {word}" for word in words_of(query)[:_MOST_WORDS]]
    placeholders = [f"?{number}" for number in range(2, len(parts) + 2)]  # ?1 is the person.
    tests = " AND ".join(f"(instr(words.title, {word}) OR instr(text, {word}))" for word in placeholders)
    select = f"SELECT chat FROM chats JOIN words ON chat = number WHERE person = ?1 AND {tests or 0}"
    return {chat for (chat,) in db.execute(select, (person, *parts))}
