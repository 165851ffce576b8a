"""The full-text index of chats. A row's id holds its chat's number, so a search needs no join."""

import re
import sqlite3
import unicodedata

_BITS = 20
MOST_MESSAGES = (1 << _BITS) - 1  # In one chat. Row 0 is its title.
_MOST_WORDS = 16
# Accents, Hebrew and Arabic vowel points, apostrophes and the emoji selector. Other marks are letters' parts.
_IGNORED = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u065f'‘’ʼ\ufe0f]")
# Scripts without spaces, and emoji. Each character is indexed as a word, and a query is a phrase of them.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3040-\u9fff\U0001f000-\U0003ffff]"
)


def fold(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", _IGNORED.sub("", unicodedata.normalize("NFKD", text.casefold())))


def index(db: sqlite3.Connection, chat: int, number: int, text: str) -> None:
    db.execute("REPLACE INTO search (rowid, text) VALUES (?, ?)", (chat << _BITS | number, fold(text)))


def erase(db: sqlite3.Connection, chats: list[int]) -> None:
    spans = [(chat << _BITS, chat << _BITS | MOST_MESSAGES) for chat in chats]
    if db.executemany("DELETE FROM search WHERE rowid BETWEEN ? AND ?", spans).rowcount:
        # Until its segments are merged, FTS5 keeps the words of deleted rows.
        db.execute("INSERT INTO search (search) VALUES ('optimize')")


def matching(db: sqlite3.Connection, query: str) -> set[int]:
    """The chats, anyone's, that have a word beginning with each word of the query."""
    phrases = [
        '"' + fold(word).replace('"', " ").replace("\0", " ") + '"*' for word in query.split()[:_MOST_WORDS]
    ]
    select = f"SELECT DISTINCT rowid >> {_BITS} FROM search WHERE search MATCH ?"
    # Punctuation is not indexed, so beside a word it is left out.
    phrases = [
        phrase
        for phrase in phrases
        if any(unicodedata.category(each)[0] in "LN" or unicodedata.category(each) == "So" for each in phrase)
    ]
    return (
        {chat for (chat,) in db.execute(" INTERSECT ".join([select] * len(phrases)), phrases)}
        if phrases
        else set()
    )
