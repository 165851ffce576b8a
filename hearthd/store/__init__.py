"""SQLite: people, their keys, usage and chats."""
