"""One person's chats. Every statement here is limited to that person. These methods block."""

import hashlib
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import orjson

from hearthd.errors import HearthError, not_found
from hearthd.protocol.attachments import Document, Page
from hearthd.store import schema, search
from hearthd.store.chat_parts import Chat, File, StoredMessage
from hearthd.store.database import Database
from hearthd.store.libraries import read_libraries
from hearthd.store.quota import ROW_BYTES, over_quota, used_by
from hearthd.store.temporary import MemoryDatabase

_TITLE_CHARACTERS = 80
_UNSENT_SECONDS = 86400
_CHAT_CHARACTERS = 64 << 20  # A chat is read whole.


def erase(db: sqlite3.Connection, number: int) -> None:
    for table in schema.CHAT_PARTS:
        db.execute(f"DELETE FROM {table} WHERE chat = ?", (number,))
    db.execute("DELETE FROM chats WHERE number = ?", (number,))


def first_words_of(question: StoredMessage) -> str:
    """A chat's title until it has a better one."""
    text = " ".join(question.content.split()) or ", ".join(file.name for file in question.files)
    if len(text) <= _TITLE_CHARACTERS:
        return text
    whole_words = text[:_TITLE_CHARACTERS].rpartition(" ")[0]
    is_unspaced = len(whole_words) < _TITLE_CHARACTERS // 2
    return (text[: _TITLE_CHARACTERS - 1] if is_unspaced else whole_words) + "…"


class ChatStore:
    def __init__(self, database: Database | MemoryDatabase, person: str, quota: int | None) -> None:
        self._database = database
        self._person = person
        self._quota = quota

    def listing(self, query: str = "") -> list[dict[str, Any]]:
        with self._database.reading() as db:
            matches = search.matching(db, self._person, query) if query.strip() else None
            rows = db.execute(
                "SELECT number, id, title, updated, pinned FROM chats WHERE person = ? AND leaf NOT NULL "
                "ORDER BY updated DESC",
                (self._person,),
            )
            return [
                {"id": chat, "title": title, "updated": updated, "pinned": bool(pinned)}
                for number, chat, title, updated, pinned in rows
                if matches is None or number in matches
            ]

    def used(self) -> int:
        with self._database.reading() as db:
            return used_by(db, self._person)

    def text_size(self, chat: str) -> int:
        with self._database.reading() as db:
            return self._text_size(db, self._number(db, chat))

    def read(self, chat: str) -> Chat | None:
        with self._database.reading() as db:
            stored = self._read(db, chat)
            return stored if stored.messages else None

    def add(self, chat: str, messages: Sequence[StoredMessage]) -> Chat:
        """Adds a branch, or makes one longer, and puts it on show. Returns the chat as it then is."""
        with self._changing(chat, answer_follows=True) as (db, number):
            stored = self._read(db, chat)
            for message in messages:
                if message.parent is not None and message.parent not in stored.messages:
                    raise not_found()
                latest = max((earlier.created for earlier in stored.messages.values()), default=0)
                # Later than the others, even if the clock was set back.
                stored.updated = max(round(time.time() * 1000), latest + 1)
                # An answer that is carried on keeps its time, which is a part of its prompt.
                is_new = stored.messages.setdefault(message.id, message) is message
                if is_new:
                    message.created = stored.updated
                    self._put(db, number, message)
            stored.title = stored.title or first_words_of(next(iter(stored.messages.values())))
            stored.leaf = messages[-1].id
            self._describe(db, number, stored, messages)
            return stored

    def save(self, chat: str, answer: StoredMessage) -> None:
        """An answer that has begun is saved even past the limit, unless a delete or restore took it."""
        with self._database.writing() as db:
            number = self._number(db, chat)
            begun = db.execute("SELECT 1 FROM messages WHERE chat = ? AND id = ?", (number, answer.id))
            if number and begun.fetchone():
                self._put(db, number, answer)
                search.index(db, number, [answer.model_dump()])

    def merge(self, incoming: Chat) -> bool:
        """Adds what is missing, and removes nothing. Returns whether the chat gained anything."""
        with self._changing(incoming.id) as (db, number):
            stored = self._read(db, incoming.id)
            gained = None
            for message in incoming.messages.values():
                old = stored.messages.get(message.id)
                longer = old and message.content != old.content and message.content.startswith(old.content)
                if not old or longer:
                    gained = message.model_copy(update={"parent": old.parent} if old else {})
                    stored.messages[message.id] = gained
                    self._put(db, number, gained)
            if gained:
                stored.pinned |= incoming.pinned
                stored.title = stored.title or incoming.title
                stored.updated = max(stored.updated, incoming.updated)
                if incoming.leaf in stored.messages and not stored.leaf:
                    stored.leaf = incoming.leaf
                elif gained not in stored.path(stored.leaf):  # Or the turns after it would go out of sight.
                    stored.leaf = gained.id
                self._describe(db, number, stored, stored.messages.values())
            return gained is not None

    def change(self, chat: str, title: str | None, leaf: str | None, pinned: bool | None) -> None:
        with self._database.writing() as db:
            stored = self._read(db, chat)
            number = self._number(db, chat)
            if not number or not stored.messages or (leaf and leaf not in stored.messages):
                raise not_found()
            stored.title = title or stored.title
            stored.leaf = leaf or stored.leaf
            if pinned is not None:
                stored.pinned = pinned
            self._describe(db, number, stored, ())

    def retitle(self, chat: str, old: str, new: str) -> None:
        """Does nothing if the title is no longer `old`, since the person has then given their own."""
        with self._database.writing() as db:
            stored = self._read(db, chat)
            number = self._number(db, chat)
            if number and stored.title == old:
                stored.title = new
                self._describe(db, number, stored, ())

    def copy_to(self, other: "ChatStore", chat: str, note: str) -> str:
        """Copies the branch on show, with its files. Returns the copy's id, which a repeat reuses."""
        original = self.read(chat)
        if not original:
            raise not_found()
        with other._database.reading() as db:
            open_libraries = {
                library.id for library in read_libraries(db) if library.is_open_to(other._person)
            }
        branch = [message.for_another(open_libraries) for message in original.path(original.leaf)]
        # An answer that has been carried on makes a new copy, since the other may have replied to the first.
        version = f"{self._person} {chat} {original.leaf} {len(branch[-1].content)}"
        copy = hashlib.sha256(version.encode()).hexdigest()[:32]
        title = f"{original.title[:120]} ({note})"
        files = [file for message in branch for file in message.files]
        messages = {message.id: message for message in branch}
        try:
            for file in files:
                other.add_file(copy, file.name, self.file_data(chat, file.id), picture=file.picture)
            other.merge(Chat(copy, title, round(time.time() * 1000), original.leaf, messages))
        except HearthError:
            for file in files:
                other.drop_unsent(copy, file.id)
            raise
        return copy

    def delete(self, chat: str) -> bool:
        with self._database.removing() as db:
            if number := self._number(db, chat):
                erase(db, number)
            return number is not None

    def add_file(self, chat: str, name: str, data: bytes, *, picture: bool) -> File:
        file = File(
            id=hashlib.sha256(name.encode() + b"\0" + data).hexdigest()[:32],
            name=name,
            picture=picture,
            size=len(data),
        )
        with self._changing(chat) as (db, number):
            row = (number, file.id, name, picture, time.time(), data)
            if db.execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?)", row).rowcount:
                db.execute("INSERT INTO unsent VALUES (?, ?)", (number, file.id))
                self._grow(db, number, len(data) + ROW_BYTES)
        return file

    def abandoned_files(self) -> list[tuple[str, str]]:
        """The chat's id and the file's id, for each file that was attached long ago and never sent."""
        with self._database.reading() as db:
            return db.execute(
                "SELECT chats.id, files.id FROM unsent JOIN files USING (chat, id) JOIN chats ON chat = "
                "number WHERE person = ? AND added < ?",
                (self._person, time.time() - _UNSENT_SECONDS),
            ).fetchall()

    def drop_unsent(self, chat: str, file: str) -> bool:
        with self._database.removing() as db:
            number = self._number(db, chat)
            row = (number, file)
            if not (number and db.execute("DELETE FROM unsent WHERE chat = ? AND id = ?", row).rowcount):
                return False
            self._grow(db, number, -self._files(db, number, [file])[0].size - ROW_BYTES)
            db.execute("DELETE FROM files WHERE chat = ? AND id = ?", row)
            for (size,) in db.execute("SELECT length(json) FROM texts WHERE chat = ? AND id = ?", row):
                self._grow(db, number, -size)
            db.execute("DELETE FROM texts WHERE chat = ? AND id = ?", row)
            return True

    def files(self, chat: str, ids: Sequence[str]) -> list[File]:
        with self._database.reading() as db:
            return self._files(db, self._number(db, chat), ids)

    def file_data(self, chat: str, file: str) -> bytes:
        with self._database.reading() as db:
            row = db.execute(
                "SELECT data FROM files WHERE chat = ? AND id = ?", (self._number(db, chat), file)
            ).fetchone()
        if not row:
            raise not_found("file")
        return bytes(row[0])

    def document(self, chat: str, file: str) -> Document | None:
        """The file's pages, if it has been read."""
        with self._database.reading() as db:
            row = db.execute(
                "SELECT json FROM texts WHERE chat = ? AND id = ?", (self._number(db, chat), file)
            ).fetchone()
        return Document(tuple(Page(**page) for page in orjson.loads(row[0]))) if row else None

    def keep_document(self, chat: str, file: str, document: Document) -> None:
        """The text counts as storage, but is never refused, because its file was accepted."""
        with self._database.writing() as db:
            data = orjson.dumps(document.pages)
            number = self._number(db, chat)
            row = (data, number, file)
            insert = "INSERT OR IGNORE INTO texts SELECT chat, id, ? FROM files WHERE chat = ? AND id = ?"
            if number and db.execute(insert, row).rowcount:
                self._grow(db, number, len(data))

    @contextmanager
    def _changing(
        self, chat: str, *, answer_follows: bool = False
    ) -> Iterator[tuple[sqlite3.Connection, int]]:
        """Makes the chat if it is new. A change that grows past the person's limit is undone."""
        with self._database.writing() as db:
            before = 0 if answer_follows else used_by(db, self._person)
            db.execute(
                "INSERT OR IGNORE INTO chats VALUES (NULL, ?, ?, '', 0, NULL, ?, 0)",
                (self._person, chat, ROW_BYTES),
            )
            number = self._number(db, chat)
            assert number
            yield db, number
            if self._text_size(db, number) > _CHAT_CHARACTERS:
                raise HearthError("This chat is full. Start a new one.")
            if self._quota is not None and used_by(db, self._person) > max(before, self._quota):
                raise over_quota(self._quota)

    def _text_size(self, db: sqlite3.Connection, chat: int | None) -> int:
        return int(
            db.execute("SELECT total(length(json)) FROM messages WHERE chat = ?", (chat,)).fetchone()[0]
        )

    def _number(self, db: sqlite3.Connection, chat: str) -> int | None:
        row = db.execute(
            "SELECT number FROM chats WHERE person = ? AND id = ?", (self._person, chat)
        ).fetchone()
        return int(row[0]) if row else None

    def _read(self, db: sqlite3.Connection, chat: str) -> Chat:
        number = self._number(db, chat)
        row = db.execute(
            "SELECT title, updated, leaf, pinned FROM chats WHERE number = ?", (number,)
        ).fetchone()
        title, updated, leaf, pinned = row or ("", 0, None, False)
        rows = db.execute("SELECT id, json FROM messages WHERE chat = ? ORDER BY number", (number,))
        messages = {message_id: StoredMessage.model_validate_json(text) for message_id, text in rows}
        return Chat(chat, title, updated, leaf, messages, bool(pinned))

    def _describe(
        self, db: sqlite3.Connection, number: int, chat: Chat, new: Iterable[StoredMessage]
    ) -> None:
        db.execute(
            "UPDATE chats SET title = ?, updated = ?, leaf = ?, pinned = ? WHERE number = ?",
            (chat.title, chat.updated, chat.leaf, chat.pinned, number),
        )
        search.index(db, number, (message.model_dump() for message in new))

    def _put(self, db: sqlite3.Connection, chat: int, message: StoredMessage) -> None:
        message.files = self._files(db, chat, [file.id for file in message.files])
        db.executemany(
            "DELETE FROM unsent WHERE chat = ? AND id = ?", [(chat, file.id) for file in message.files]
        )
        text = message.model_dump_json(exclude_defaults=True)
        existing = db.execute(
            "SELECT number, length(CAST(json AS BLOB)) FROM messages WHERE chat = ? AND id = ?",
            (chat, message.id),
        ).fetchone()
        if existing:
            number, old_size = existing
        else:
            (number,) = db.execute("SELECT count(*) + 1 FROM messages WHERE chat = ?", (chat,)).fetchone()
            old_size = -ROW_BYTES  # A new message is charged for its row as well as its text.
        db.execute("REPLACE INTO messages VALUES (?, ?, ?, ?)", (chat, number, message.id, text))
        self._grow(db, chat, len(text.encode()) - old_size)

    def _files(self, db: sqlite3.Connection, chat: int | None, ids: Sequence[str]) -> list[File]:
        select = "SELECT id, name, picture, length(data) FROM files WHERE chat = ? AND id = ?"
        rows = [db.execute(select, (chat, file_id)).fetchone() for file_id in ids]
        if not all(rows):
            raise HearthError(
                "An attachment is no longer on the server. Attach it again.", status=404, code="not_found"
            )
        return [File(**dict(zip(File.model_fields, row, strict=True))) for row in rows]

    def _grow(self, db: sqlite3.Connection, chat: int, size: int) -> None:
        db.execute("UPDATE chats SET bytes = bytes + ? WHERE number = ?", (size, chat))
