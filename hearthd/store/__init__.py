"""SQLite: keys and their usage. `auth.py` enforces them."""
