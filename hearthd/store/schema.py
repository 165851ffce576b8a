"""The database's tables, as the steps from each format version to the next."""

import sqlite3

from hearthd.store import search

# Append; never edit a step that is released.
MIGRATIONS = (
    (
        """CREATE TABLE keys (
            name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, created REAL NOT NULL, expires REAL,
            requests_per_minute INTEGER, tokens_per_day INTEGER, max_parallel INTEGER,
            background INTEGER NOT NULL, revoked INTEGER NOT NULL)""",
        """CREATE TABLE usage (
            name TEXT NOT NULL, day TEXT NOT NULL, requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, PRIMARY KEY (day, name))""",
    ),
    (
        """CREATE TABLE people (
            id TEXT PRIMARY KEY, name TEXT NOT NULL UNIQUE, created REAL NOT NULL,
            rules TEXT NOT NULL DEFAULT '{}', preferences TEXT NOT NULL DEFAULT '{}')""",
        "ALTER TABLE keys ADD COLUMN admin INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE keys ADD COLUMN person TEXT NOT NULL DEFAULT ''",
        # Each key becomes a person of its own, so that nothing becomes shared.
        "UPDATE keys SET person = lower(hex(randomblob(8)))",
        "INSERT INTO people (id, name, created) SELECT person, name, created FROM keys WHERE NOT revoked",
        "ALTER TABLE usage RENAME TO usage_1",
        """CREATE TABLE usage (
            name TEXT NOT NULL, day TEXT NOT NULL, requests INTEGER NOT NULL, prompt_tokens INTEGER NOT NULL,
            cached_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, person TEXT NOT NULL,
            PRIMARY KEY (day, name, person))""",
        """INSERT INTO usage SELECT usage_1.*, coalesce(person, name)
            FROM usage_1 LEFT JOIN keys USING (name)""",
        "DROP TABLE usage_1",
        """CREATE TABLE chats (
            number INTEGER PRIMARY KEY, person TEXT NOT NULL REFERENCES people (id), id TEXT NOT NULL,
            title TEXT NOT NULL, updated INTEGER NOT NULL, leaf TEXT, bytes INTEGER NOT NULL,
            UNIQUE (person, id))""",
        """CREATE TABLE messages (
            chat INTEGER NOT NULL, number INTEGER NOT NULL, id TEXT NOT NULL, json TEXT NOT NULL,
            PRIMARY KEY (chat, id))""",
        """CREATE TABLE files (
            chat INTEGER NOT NULL, id TEXT NOT NULL, name TEXT NOT NULL, picture INTEGER NOT NULL,
            added REAL NOT NULL, data BLOB NOT NULL, PRIMARY KEY (chat, id))""",
        # Files that no message holds yet. A column in `files` would rewrite the whole file when it changed.
        "CREATE TABLE unsent (chat INTEGER NOT NULL, id TEXT NOT NULL, PRIMARY KEY (chat, id))",
        """CREATE VIRTUAL TABLE search USING fts5 (
            text, tokenize = "unicode61 remove_diacritics 0 categories 'L* N* M* So'")""",
    ),
    (
        "ALTER TABLE keys ADD COLUMN maker TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE keys ADD COLUMN api_key TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE keys ADD COLUMN browser TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE people ADD COLUMN pin TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE chats ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0",
        "CREATE TABLE catalog (id INTEGER PRIMARY KEY, json TEXT NOT NULL)",  # It has one row.
        # Usage outlasts a person, and needs a name to be shown under. Format 2 kept only their keys' names.
        "CREATE TABLE former_people (id TEXT PRIMARY KEY, name TEXT NOT NULL)",
        """CREATE TRIGGER keep_name AFTER DELETE ON people
            BEGIN REPLACE INTO former_people VALUES (old.id, old.name); END""",
        """INSERT INTO former_people SELECT person, min(name) FROM keys
            WHERE person NOT IN (SELECT id FROM people) GROUP BY person""",
        # Daily backups are named for it, so that a new, empty database never pushes out a lost one's.
        "CREATE TABLE identity (id INTEGER PRIMARY KEY, value TEXT NOT NULL)",
        "INSERT INTO identity VALUES (1, lower(hex(randomblob(4))))",
        "DROP TABLE search",
        "CREATE TABLE words (chat INTEGER PRIMARY KEY, title TEXT NOT NULL, text TEXT NOT NULL)",
        # The pages of an attached document, once it has been read.
        """CREATE TABLE texts (
            chat INTEGER NOT NULL, id TEXT NOT NULL, json BLOB NOT NULL, PRIMARY KEY (chat, id))""",
        # A library with no folder holds uploads. A library with no person is the household's.
        """CREATE TABLE libraries (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, person TEXT REFERENCES people (id),
            shared INTEGER NOT NULL, folder BLOB NOT NULL, created REAL NOT NULL)""",
        """CREATE TABLE uploads (
            library TEXT NOT NULL, name TEXT NOT NULL, added REAL NOT NULL, data BLOB NOT NULL,
            PRIMARY KEY (library, name))""",
    ),
    (
        # A row that expires is an invitation. store/sign_ins.py explains the columns.
        """CREATE TABLE sign_ins (
            hash TEXT PRIMARY KEY, key TEXT NOT NULL, browser TEXT NOT NULL, expires REAL)""",
    ),
)
VERSION = len(MIGRATIONS)
HOUSEHOLD_TABLES = (
    "people",
    "former_people",
    "keys",
    "sign_ins",
    "usage",
    "catalog",
    "identity",
    "libraries",
)
CHAT_PARTS = ("messages", "files", "texts", "unsent", "words")  # Their `chat` is a number in `chats`.


def version_of(db: sqlite3.Connection) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    return version


def migrate(db: sqlite3.Connection, to: int = VERSION) -> None:
    """Runs within the caller's transaction, so that a crash leaves the old format whole."""
    before = version_of(db)
    for step in MIGRATIONS[before:to]:
        for statement in step:
            db.execute(statement)
    if before < 3 <= to:
        search.rebuild(db)
    db.execute(f"PRAGMA user_version = {to}")
